"""Edge attribution and circuits on GPT-2, counted in plain forward passes of the same batch.

    python benchmarks/circuits.py [--pairs FILE.jsonl] [--threads 1] [--rounds 5]

The jobs take turns with the plain pass, and medians of CPU time count. Peak memory is the resident
size of a process of its own, which loads the model and then does every job once.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import torch

import probekit as pk
from probekit_circuits import score_edges

SIZES = [32, 64, 162, 324, 649, 1624, 3249, 6498]


def read_pairs(path):
    """Sixteen with `clean`, `corrupt`, `answer` and `distractor`."""
    table = pd.read_json(path, lines=True) if path.suffix == ".jsonl" else pd.read_csv(path)
    return table.assign(text=table["clean"]).head(16).to_dict("records")


def jobs(model, pairs):
    scores = score_edges(model, pairs[:2], source="corrupt")

    def circuits(sizes):
        circuit = {"use": "circuit", "source": "corrupt", "scores": scores, "top": {"sweep": sizes}}
        stages = {"read": {"use": "forward", "probes": ["logit_diff"]}}
        recipe = {"model": model, "data": pairs, "stages": stages, "interventions": [circuit]}
        result = pk.run(recipe | {"threads": torch.get_num_threads()}, fresh=True)
        assert len(result.metrics) == len(sizes) * len(pairs)

    def one_circuit():
        with model.intervene(pk.intervention("circuit", source="corrupt", scores=scores, top=1000)):
            for batch in model.batches(pk.Examples(pairs), 256):
                pk.Metric(use="logit_diff")(model, batch)

    return {
        "EAP": (lambda: score_edges(model, pairs, source="corrupt"), 4.5),
        "EAP-IG, 5 steps": (lambda: score_edges(model, pairs, source="corrupt", steps=5), 13),
        "one circuit": (one_circuit, 2.5),
        f"a sweep of {len(SIZES)} sizes": (lambda: circuits(SIZES), 2.5 * len(SIZES)),
    }


def seconds(job):
    began = time.process_time()
    job()
    return time.process_time() - began


def main():
    shipped = Path(__file__).parents[1] / "recipes/data/ioi_three_names.csv"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=Path, default=shipped)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory-of", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    model, pairs = pk.wrap("openai-community/gpt2", bos=True), read_pairs(options.pairs)
    if options.memory_of:
        for job, _ in jobs(model, pairs * options.memory_of).values():
            job()
        unit = 1 if sys.platform == "darwin" else 1024
        return print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9)
    work, plain = jobs(model, pairs), []
    times = {name: [] for name in work}
    for _ in range(options.rounds):
        for name, (job, _) in work.items():
            plain.append(seconds(lambda: model(pairs)))
            times[name].append(seconds(job))
    print(f"a plain pass: {(one := statistics.median(plain)):.2f} s")
    for name, (_, target) in work.items():
        print(
            f"{name}: {statistics.median(times[name]) / one:.2f} passes (target: at most {target})"
        )
    for times_over in (1, 10):
        command = [sys.executable, *sys.argv, "--memory-of", str(times_over)]
        peak = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        print(f"peak memory, {times_over * len(pairs)} pairs: {peak:.2f} GB (target: at most 2.5)")


if __name__ == "__main__":
    main()
