"""Finding a direction at every layer, and a layer-by-strength sweep, beside hand-written hooks.

    python benchmarks/directions.py [--threads 2] [--rounds 5]

On distilgpt2. probekit's time is the whole `pk.run` call. The two sides take turns, and medians count.
"""

import argparse
import csv
import statistics
import time
from functools import partial
from pathlib import Path

import torch

import probekit as pk

DATA, STRENGTHS = Path(__file__).parents[1] / "recipes/data", [-4, -2, -1, 1, 2, 4]


def rows(name):
    with (DATA / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def padded(model, examples):
    feed = model.feed([row["text"] for row in examples])
    return {"input_ids": feed.ids, "attention_mask": feed.mask}, feed.mask.sum(1) - 1


def finding(model):
    """The hooks ride on a plain pass, which here does not even unembed more than one token."""
    net, examples = model.module, rows("number.csv")[:512]
    sides = {"toward": {"label": "plural"}, "away": {"label": "singular"}}
    probe = {"use": "direction", "site": "blocks.*.hook_resid_post", **sides}
    recipe = {"model": model, "data": examples, "stages": {"find": {"probes": [probe]}}}

    def keep(kept, last, _, args, output):
        kept.append(output[torch.arange(len(last)), last])

    def by_hand():
        states = [[] for _ in net.transformer.h]
        for start in range(0, len(examples), 128):
            given, last = padded(model, examples[start : start + 128])
            pairs = zip(net.transformer.h, states, strict=True)
            hooks = [block.register_forward_hook(partial(keep, own, last)) for block, own in pairs]
            net(**given, use_cache=False, logits_to_keep=1)
            for hook in hooks:
                hook.remove()
        plural = torch.tensor([row["label"] == "plural" for row in examples])
        return torch.stack([x[plural].mean(0) - x[~plural].mean(0) for x in map(torch.cat, states)])

    return lambda: torch.stack([*pk.run(recipe).artifact("direction").values()]), by_hand


def sweeping(model, vectors):
    net, examples = model.module, rows("steering.csv")
    sites = [f"blocks.{layer}.hook_resid_post" for layer in range(len(vectors))]
    artifact = pk.Artifact("direction", dict(zip(sites, vectors, strict=True)))
    add = {
        "use": "add",
        "site": {"sweep": sites},
        "vector": artifact,
        "strength": {"sweep": STRENGTHS},
    }
    recipe = {"model": model, "data": examples, "interventions": [add]}
    recipe["stages"] = {"test": {"use": "forward", "probes": ["logit_diff"]}}

    def by_hand():
        (given, last), found = padded(model, examples), []
        words = [
            [model.tokenizer.encode(r[k])[0] for k in ("answer", "distractor")] for r in examples
        ]
        for block, vector in zip(net.transformer.h, vectors, strict=True):
            for strength in STRENGTHS:
                with block.register_forward_hook(lambda _, a, out, v=strength * vector: out + v):
                    logits = net(**given, use_cache=False).logits[torch.arange(len(last)), last]
                found.append(logits.gather(1, torch.tensor(words)) @ torch.tensor([1.0, -1.0]))
        return torch.cat(found)

    return lambda: torch.tensor(pk.run(recipe).metrics["value"].tolist()), by_hand


def race(ours, by_hand, rounds):
    times = {ours: [], by_hand: []}
    for _ in range(rounds):
        found = []
        for work, own in times.items():
            began = time.perf_counter()
            found.append(work())
            own.append(time.perf_counter() - began)
        torch.testing.assert_close(*found, atol=2e-3, rtol=1e-3)
    return *map(statistics.median, times.values()), found[0]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = pk.wrap("distilbert/distilgpt2")
    ours, plain, vectors = race(*finding(model), options.rounds)
    print(
        f"finding: {ours:.2f} s, a plain pass {plain:.2f} s: {ours / plain:.2f} passes (target: 1.1)"
    )
    ours, plain, _ = race(*sweeping(model, vectors), options.rounds)
    print(f"sweep: {ours:.2f} s, hooks {plain:.2f} s: {plain / ours:.2f} times as fast (target: 2)")


if __name__ == "__main__":
    main()
