"""The faithfulness of circuits in GPT-2, beside the table of Hanna et al. (arXiv:2403.17806).

    python benchmarks/published_circuits.py FOLDER [--tasks ioi ...] [--only-baselines] [--out DIR]

FOLDER holds two files for each task, from github.com/hannamw/eap-ig-faithfulness: `data/TASK/gpt2.csv`
as `TASK.csv`, and `results/pareto/gpt2/csv/TASK.csv` as `TASK.published.csv`. The result folders are
kept, so a second run only does what is missing.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import pandas as pd

import probekit as pk
from probekit_circuits.edges import ranking
from probekit_circuits.graph import Graph
from probekit_circuits.growing import grown

MODEL, SIZES, STEPS = "openai-community/gpt2", [100, 300, 1000], 5
LOGITS = {"use": "logit_diff", "answers": "ids"}, "logit_diff"
PROBABILITIES = {"use": "probability", "distractor": "distractor"}, "prob_diff"
TASKS = {  # the probe and its metric, and expressions for the answer and the distractor
    "hypernymy-comma": (
        *PROBABILITIES,
        "[[int(n)] for n in answers_idx.strip('[]').split(',')]",
        "[[int(n)] for n in corrupted_answers_idx.strip('[]').split(',')]",
    ),
    "gender-bias": (*LOGITS, "int(clean_answer_idx)", "int(corrupted_answer_idx)"),
    "greater-than": (
        *PROBABILITIES,
        "[f'{year:02d}' for year in range(int(correct_idx) + 1, 100)]",
        "[f'{year:02d}' for year in range(int(correct_idx) + 1)]",
    ),
    "ioi": (*LOGITS, "int(correct_idx)", "int(incorrect_idx)"),
}
COLUMNS = {"EAP": "EAP", "EAP-IG": "EAP-IG", "EAP-IG as in the paper": "EAP-IG"}
"""For each of our methods, the published one that it is compared with."""


class Task:
    def __init__(self, name, options):
        self.probe, self.metric, answer, distractor = TASKS[name]
        derive = {"answer": {"expr": answer}, "distractor": {"expr": distractor}}
        self.table = {"use": "table", "path": str(options.folder / f"{name}.csv"), "derive": derive}
        self.published = pd.read_csv(options.folder / f"{name}.published.csv", index_col="edges")
        self.out, self.options = options.out / name, options

    def run(self, folder, stages, **rest):
        model = {"use": "hf", "name": MODEL, "bos": True, "device": self.options.device}
        recipe = {"model": model, "data": self.table | {"text": "clean"}, "stages": stages}
        return pk.run(recipe | {"threads": self.options.threads} | rest, out=self.out / folder)

    def reading(self, column, probe):
        return {"use": "forward", "data": self.table | {"text": column}, "probes": [probe]}

    def baselines(self):
        texts = {"baseline": "clean", "corrupted_baseline": "corrupted"}
        stages = {name: self.reading(column, self.probe) for name, column in texts.items()}
        result = self.run("baselines", stages)
        for name in texts:
            ours = result.rows(self.metric, stage=name)["value"].mean()
            yield name, ours, self.published[name].iloc[0]

    def scores(self):
        """By method, the artifact.

        The paper takes the gradient at k = 1 to m of the way from the source to the text, and
        `steps` at k = 0 to m - 1. The term of k = m is EAP's, and that of k = 0 is minus EAP's with the
        two prompts swapped. So the paper's scores follow from ours.
        """

        def scoring(text, source, steps):
            metric = self.probe | {"value": self.metric}
            probe = {"use": "edge_attribution", "source": source, "metric": metric, "steps": steps}
            return self.reading(text, probe)

        stages = {
            "eap": scoring("clean", "corrupted", 1),
            "swapped": scoring("corrupted", "clean", 1),
            "integrated": scoring("clean", "corrupted", STEPS),
        }
        result = self.run("scores", stages)
        eap, swapped, integrated = (result.artifact(f"{stage}.edges") for stage in stages)
        shifted = integrated["scores"] + (eap["scores"] + swapped["scores"]) / STEPS
        paper = replace(integrated, tensors={**integrated, "scores": shifted})
        return dict(zip(COLUMNS, (eap, integrated, paper), strict=True))

    def circuits(self, scores):
        arms = {}
        for number, artifact in enumerate(scores.values()):
            artifact.save(path := self.out / f"scores_{number}.safetensors")
            circuit = {"use": "circuit", "source": "corrupted", "scores": {"path": str(path)}}
            arms[f"method_{number}"] = {"interventions": [circuit | {"top": "$top", "grow": True}]}
        stages = {"read": {"use": "forward", "probes": [self.probe]}}
        result = self.run("circuits", stages, arms=arms, axes={"top": SIZES})
        for arm, method in zip(arms, scores, strict=True):
            for size in SIZES:
                ours = result.rows(self.metric, arm=arm, top=size)["value"].mean()
                theirs = self.published.loc[size, f"loss_{COLUMNS[method]}"]
                yield f"{method}, {size} edges", ours, theirs

    def equal_counts(self, graph, method, scores):
        """At how many of the published sizes as many edges are left after pruning as were there."""
        theirs = self.published[f"edges_{COLUMNS[method]}"]
        edges = grown(graph, ranking(scores, helpful=False), theirs.index.max()).tolist()
        return sum(connected(graph, edges[:size]) == count for size, count in theirs.items())


def connected(graph, edges):
    """How many of a grown circuit's edges the input reaches. The others carry the source's value
    whether they are kept or not, so pruning them changes no logit."""
    reached, count = {"input"}, 0
    for sender, receiver in sorted(edges):
        if graph.senders[sender] in reached:
            reached.add(graph.receivers[receiver].partition("<")[0])
            count += 1
    return count


def show(rows):
    for label, ours, theirs in rows:
        print(f"  {label:36}{ours:9.4f}{theirs:11.4f}{ours - theirs:+12.4f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--only-baselines", action="store_true")
    parser.add_argument("--out", type=Path, default=Path("runs/published_circuits"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    tasks = {name: Task(name, options) for name in options.tasks}
    graph = None if options.only_baselines else Graph.of(pk.wrap(MODEL))
    for name, task in tasks.items():
        print(f"{f'{name}: {task.metric}':38}{'ours':>9}{'published':>11}{'difference':>12}")
        show(task.baselines())
        if options.only_baselines:
            continue
        scores = task.scores()
        for method, artifact in scores.items():
            equal, sizes = task.equal_counts(graph, method, artifact), len(task.published)
            print(
                f"  {method}: as many edges after pruning at {equal} of {sizes} sizes", flush=True
            )
        show(task.circuits(scores))


if __name__ == "__main__":
    main()
