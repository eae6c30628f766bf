"""Reading a large CSV with `table`, beside `pandas.read_csv`. Each way runs in a process of its own.

python benchmarks/large_csv.py [MEGABYTES]
"""

import csv
import gc
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import psutil

from probekit_basics.data.tables import Table

WAYS = {
    "pandas": pd.read_csv,
    "table": lambda path: Table(path=path).load(None, None),
    "table, and its digest": lambda path: Table(path=path).load(None, None).digest,
    "table, with `limit`": lambda path: Table(path=path, limit=1000).load(None, None),
    "table, with `test`": lambda path: Table(path=path, test=0.1).load(None, None),
}


def write(path, megabytes):
    """Rows of about 100 bytes, as a spreadsheet saves them. Every fourth text needs quotes."""
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghij", k=draw.randint(2, 8))) for _ in range(4999)]
    texts = [" ".join(draw.choices(words, k=12)) + ("" if n % 4 else ", so") for n in range(5000)]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "answer", "label", "score"])
        for n in range(megabytes * 10_000):
            writer.writerow([f"Row {n} {texts[n % 5000]}", words[n % 4999], n % 2, n % 1000 / 10])


def measure(way, small, large):
    WAYS[way](small)  # imports what it needs
    gc.freeze()
    before, start, clock = psutil.Process().memory_info().rss, time.process_time(), time.time()
    WAYS[way](large)
    return {
        "CPU (s)": time.process_time() - start,
        "wall (s)": time.time() - clock,
        "peak (MB)": (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e6,
    }


def main(megabytes=200):
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.csv"), Path(folder, "large.csv")
        write(small, 1)
        write(large, int(megabytes))
        print(f"{large.stat().st_size / 1e6:.0f} MB, pandas {pd.__version__}")
        for way in WAYS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                rows[way] = pool.submit(measure, way, small, large).result()
    table = pd.DataFrame(rows).T
    ratios = (table / table.loc["pandas"]).add_suffix(" / pandas")
    print(table.join(ratios).round(2).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
