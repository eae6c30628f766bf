"""Tiny runs that draw every chart of the shipped plugins. Most have several seeds and a failed cell."""

from pathlib import Path

import torch

import planted
import probekit as pk
import tiny


class FailsAt(pk.Probe):
    seed: int

    def measure(self, cell):
        if cell.seed == self.seed:
            raise RuntimeError("It broke.")
        return ()


class Hurry(pk.Edit):
    """The harder the push, the more surely a text ends after its fourth token, and not before."""

    push: float
    breaks_at: float | None = None

    def edit(self, x, context):
        if self.push == self.breaks_at:
            raise RuntimeError("It broke.")
        late = (context.positions - 2.5)[..., None]
        return x + self.push * late * (torch.arange(x.shape[-1]) == tiny.VOCABULARY.index("</s>"))


PUSHES = [0, 0.25, 20, 30, 40, 50, 60]
PROMPTS = ["the cat sat", "a dog ran", "the bird flew"]


def sweep(out):
    hurry = {"use": Hurry, "id": "hurry", "site": "lm_head", "push": {"sweep": PUSHES}}
    stage = {"use": "generate", "max_new_tokens": 3, "temperature": 1, "probes": "decode_measures"}
    recipe = {
        "model": tiny.model(n_layer=1),
        "data": PROMPTS,
        "seeds": [0, 1],
        "interventions": [hurry],
        "stages": {"decode": stage},
        "arms": {"whole": {}, "constructor": {"set": {"interventions.hurry.breaks_at": 50}}},
        "analyses": [{"use": "zones", "knob": "push", "native": {"arm": "whole", "push": 30}}],
    }
    return pk.run(recipe, out, workers=1)


def swap(out):
    model, key = planted.keyed_model()
    torch.save(key, Path(out) / "key.pt")
    content = {"path": str(Path(out) / "key.pt")}
    sites = ["blocks.0.hook_resid_pre", "blocks.0.hook_resid_post"]
    probes = [
        {"use": "self_clustering", "permutations": 0},
        {"use": "decodability", "site": sites, "pool": "mean", "shuffles": 2, "folds": 3},
    ]
    noise = {"interventions.cache.content": "noise"}
    failing = {"stages.read.probes": [*probes, {"use": FailsAt, "seed": 0}]}
    recipe = {
        "model": model,
        "data": planted.keyed_prompts(5),
        "seeds": [0, 1, 2],
        "interventions": [
            {"use": "cache_swap", "id": "cache", "content": content, "match": content}
        ],
        "stages": {"read": {"probes": probes}},
        "arms": {"own": {}, "noise": {"set": noise}, "constructor": {"set": noise | failing}},
        "analyses": [{"use": "decision_matrix", "swaps": "noise"}, "clusters", "accuracy_by_layer"],
    }
    return pk.run(recipe, Path(out) / "run", workers=1)


def tokens(out):
    probes = [
        {"use": "top_tokens", "count": 4},
        {"use": "lens_tokens", "count": 2},
        {"use": "attention", "heads": ["a0.h1", "a1.h2"]},
        {"use": "attribution", "site": "blocks.*.hook_mlp_out", "source": "other", "verify": 2},
    ]
    pairs = zip(tiny.TEXTS[:2], tiny.PAIRED[:2], strict=True)
    data = [{"text": a, "other": b, "answer": " home", "distractor": " park"} for a, b in pairs]
    recipe = {"model": tiny.model(n_layer=2), "data": data, "stages": {"read": {"probes": probes}}}
    return pk.run(recipe, out, workers=1)


TEXT = {"use": "text", "path": torch.nn.functional.__file__, "length": 8, "vocabulary": 257}


def tables(out):
    by_count = {"use": "gap_by_frequency", "top": 0, "batches": 4}
    probes = [{"use": "gap", "batches": 2}, by_count]
    sized = {"model.rows": "$rows", "stages.fit.probes": probes}
    failing = {"stages.fit.probes": [*probes, {"use": FailsAt, "seed": 2}]}
    largest = {"arm": "both", "rows": 4096}
    recipe = {
        "model": {"use": "ngram_gpt", "width": 8, "layers": 1},
        "data": TEXT | {"train_tokens": 1024},
        "seeds": [0, 1, 2],
        "axes": {"rows": [256, 1024, 4096]},
        "stages": {"fit": {"use": "train", "passes": 5, "batch_size": 32, "probes": probes[:1]}},
        "arms": {
            "both": {"set": sized},
            "constructor": {"set": sized | failing | {"model.orders": [3]}},
            "no_table": {"set": {"model.orders": []}},
        },
        "analyses": [
            {"use": "frequency_profile", "where": {"rows": 4096}},
            {"use": "kernel_test", "least": 4, "split": 6, "where": largest},
            {"use": "rescaling", "first": 4, "below": 8, "where": largest},
            {"use": "table_size_fit", "window": [256, 1024]},
            {"use": "dilution", "below": 8},
            "net_gap",
            {"use": "recurrence", "windows": 4},
        ],
    }
    return pk.run(recipe, out, workers=1)


def audit(out):
    probe = {"use": "corpus_audit", "orders": [2, 3], "rows": [16, 1024, 1 << 20]}
    recipe = {
        "data": TEXT | {"train_tokens": 1024},
        "seeds": [0, 1],
        "stages": {"count": {"probes": [probe]}},
        "analyses": ["corpus_summary"],
    }
    return pk.run(recipe, out, workers=1)
