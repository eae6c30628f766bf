"""Time and memory of counting bigrams and trigrams with their continuations, beside a bare sort.

Run: python benchmarks/ngram_counts.py. Each figure comes from a fresh process. Tokens are drawn
independently, which gives more distinct contexts than text does; uniform ones are the worst case.
"""

import math
import multiprocessing
import resource
import time

import numpy as np

from probekit import kit

VOCABULARY, LENGTH = 8192, 2048


def draw(tokens, zipf):
    random = np.random.default_rng(0)
    chance = np.arange(1, VOCABULARY + 1) ** -float(zipf)
    urn = random.choice(VOCABULARY, 1 << 20, p=chance / chance.sum()).astype(np.uint16)
    rows = np.empty((tokens // LENGTH, LENGTH + 1), np.uint16)
    for row in rows:
        row[:] = urn[random.integers(len(urn), size=len(row))]
    return rows


def measure(way, tokens, zipf):
    from probekit_ngram.counts import ContextCounts

    rows = draw(tokens, zipf)
    start = time.perf_counter()
    if way == "probekit":
        counts = [ContextCounts(kit.TokenRows(rows), order) for order in (2, 3)]
        distinct = [int(each.spectrum.contexts.sum()) for each in counts]
    else:
        distinct = []
        for order in (2, 3):
            keys = np.zeros((len(rows), LENGTH + 1 - order), np.int64)
            for place in range(order + 1):
                keys *= VOCABULARY
                keys += rows[:, place : place + keys.shape[1]]
            keys.ravel().sort()
    seconds = time.perf_counter() - start
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, distinct


def main():
    seconds = {}
    cases = [("bare sort", 50, True), ("probekit", 5, True), ("probekit", 50, True)]
    for way, millions, zipf in [*cases, ("probekit", 50, False)]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            took, peak, distinct = pool.apply(measure, (way, millions * 10**6, zipf))
        seconds[way, millions, zipf] = took
        kind = "Zipf" if zipf else "uniform"
        print(f"{way:10} {millions:3}M {kind:8} {took:6.2f} s {peak:5.2f} GB peak", *distinct)
    sort, small, large = (seconds[case] for case in cases)
    print(f"against the bare sort: {large / sort:.2f}x (target: 15 s and 2 GB at 50M)")
    print(f"5M to 50M: {large / small:.1f}x (n log n: {10 * math.log(50e6) / math.log(5e6):.1f}x)")


if __name__ == "__main__":
    main()
