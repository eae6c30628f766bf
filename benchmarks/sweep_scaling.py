"""Ten times the prompts in a patching sweep: about ten times the time, and no more memory.

    python benchmarks/sweep_scaling.py [--threads 2] [--prompts 40]

Memory is the peak of all tensors allocated during the run, by torch's profiler, in a run of its own.
"""

import argparse
import csv
import time
from itertools import accumulate, cycle, islice
from pathlib import Path

import torch

import probekit as pk


def sweep(model, count):
    with (Path(__file__).parents[1] / "recipes/data/ioi.csv").open(encoding="utf-8") as file:
        pairs = [row | {"text": row["corrupt"]} for row in islice(csv.DictReader(file), 4)]
    patch = {"use": "patch", "source": "clean", "site": "blocks.$layer.hook_resid_pre"}
    recipe = {
        "version": 1,
        "threads": torch.get_num_threads(),
        "model": model,
        "data": list(islice(cycle(pairs), count)),
        "axes": {"layer": {"range": [0, 6]}},
        "stages": {"read": {"use": "forward", "probes": ["logit_diff"]}},
        "interventions": [patch | {"positions": {"sweep": [-5, -1]}}],
    }
    assert len(pk.run(recipe, fresh=True).metrics) == 12 * count


def measure(model, count, clock):
    began = clock()
    sweep(model, count)
    seconds = clock() - began
    with torch.profiler.profile(profile_memory=True) as profile:
        sweep(model, count)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    print(f"{count:5} prompts x 12 cells: {seconds:6.2f} s, {peak / 2**20:5.0f} MiB of tensors")
    return seconds, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--prompts", type=int, default=40)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    torch.set_num_threads(options.threads)
    model = pk.wrap("distilbert/distilgpt2", bos=True)
    sweep(model, 1)  # imports
    few, many = (measure(model, options.prompts * times, clock) for times in (1, 10))
    print(f"time x {many[0] / few[0]:.1f} (target: about 10)")
    print(f"memory x {many[1] / few[1]:.2f} (target: about 1)")


if __name__ == "__main__":
    main()
