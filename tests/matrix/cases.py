"""Every installed intervention and probe, with the options under which the matrix runs it.

A plugin joins by itself if `REQUIRED` has a value for each option that it requires. Otherwise it
needs a row in `ROWS`, where further rows try its other ways of working. It must work on every
model, unless `REFUSED` says which refuse it, and in what words.
"""

import warnings
from dataclasses import dataclass, field
from functools import cache

import torch

import tiny
from matrix.subjects import KINDS
from probekit.components.registry import Registry, installed

VECTOR = torch.linspace(-1, 2, tiny.WIDTH).tolist()
REQUIRED = {
    "site": "<branch>",
    "source": "other",
    "factor": -2,
    "scale": -2,
    "direction": VECTOR,
    "rank": 4,
    "features": [1, 5],
    "toward": {"label": "self"},
    "away": {"label": "alien"},
}
"""By the option's name. What is in angle brackets stands for one of a subject's `places`."""


@dataclass(frozen=True, eq=False)
class Case:
    use: str
    options: dict = field(default_factory=dict)
    variant: str = ""
    needs: tuple = ()
    """Interventions that come before it."""
    trains: bool = False
    """It shows only after a step of training."""
    generates: bool = False
    """A probe for a `generate` stage."""
    random: bool = False
    """Its draws are seeded by the stage's name, which Python does not have."""
    pooled: bool = False
    """A probe whose value for a row depends on the other rows, by its definition."""
    coarse: bool = False
    """A probe that counts hits, which an edit need not change on every model."""
    blind: bool = False
    """A probe that no edit can change."""

    def places(self, subject):
        return [value for value in self.options.values() if value in list(subject.places)]

    @property
    def name(self):
        return f"{self.use}_{self.variant}" if self.variant else self.use


def autoencoder(site, architecture="standard", **config):
    """It was trained on centred weights, which matters on a model with LayerNorm."""
    from sae_lens.registry import get_sae_class
    from sae_lens.saes.sae import SAEMetadata

    cls, settings = get_sae_class(architecture)
    about = SAEMetadata(
        hook_name=site, model_from_pretrained_kwargs={"center_writing_weights": True}
    )
    with warnings.catch_warnings(action="ignore"):  # its advice on how to load the model
        sae = cls(settings(d_in=tiny.WIDTH, d_sae=40, metadata=about, **config))
    generator = torch.Generator().manual_seed(0)
    for parameter in sae.parameters():
        parameter.data.normal_(std=0.3, generator=generator)
    return sae


TABLES = ({"use": "ngram_memory", "site": "<branch>", "rows": 64, "sparse": False},)
MASKED = {"site": "<branch>", "order": 2}
ROWS = {
    "interventions": [
        Case("ablate", {"method": "mean", "positions": [1, -1]}, "mean"),
        Case("ablate", {"method": "resample"}, "resample", random=True),
        Case("ablate", {"site": "<heads>", "heads": 1}, "head"),
        Case("ablate", {"site": ["a0.h1", "a1.h2", "m0"], "method": "mean"}, "parts"),
        Case("patch", {"site": "a0.h0", "source": "other", "source_site": "a1.h1"}, "parts"),
        Case("add", {"toward": {"label": "self"}, "away": {"label": "alien"}, "strength": 3}),
        Case("add", {"site": "<decoder>", "vector": VECTOR, "positions": "generated"}, "generated"),
        Case("bypass", {"site": "<stream>"}),
        Case("cache_swap", {"content": {"texts": ["the cat sat"]}, "tokens": 2}),
        Case("cache_swap", {"content": {"texts": ["the cat sat"]}, "kind": "kv"}, "kv"),
        Case("circuit", {"source": "other", "edges": [["input", "m0"], ["m0", "logits"]]}),
        Case("hash_reseed", {"site": "<embedding>"}),
        Case("interchange", {"source": "other"}),
        Case("kup_bypass", {"site": "<branch>"}),
        Case("fold_scale", {"site": "<branch>"}),
        Case("lora", trains=True),
        Case("mask_high", MASKED | {"threshold": 1}),
        Case("mask_low", MASKED | {"threshold": 0}),
        Case("ngram_memory", {"rows": 64}),
        Case("ngram_memory", {"rows": 64, "site": "<branch>"}, "site"),
        Case("noise", {"site": "<decoder>", "deviations": 1}, random=True),
        Case("orthogonalise"),
        Case("patch", {"source": "other", "positions": [2, 3]}),
        Case("path_patch", {"sender": "m0"}),
        Case("sae", {"site": "<stream>", "sae": "<autoencoder>", "error": False}),
        Case(
            "sae",
            {"site": "<stream>", "sae": "<autoencoder>", "error": False, "centre": False},
            "raw",
        ),
        Case("freeze", {"parameters": "<weights>"}, trains=True),
        Case("backbone_freeze", needs=TABLES, trains=True),
        Case("table_freeze", needs=TABLES, trains=True),
        Case("table_reset", {"during": ["read"]}, needs=TABLES, trains=True),
    ],
    "probes": [
        Case("attention", {"heads": "a1.h1"}),
        Case("attribution", {"source": "other", "by": "position"}),
        Case("attribution", {"source": "other", "site": ["a1.h1", "m0"]}, "parts"),
        Case("edge_attribution", {"source": "other"}),
        Case("classification", {"label": "class"}),
        Case("collisions", needs=TABLES, blind=True),
        Case("corpus_audit", {"rows": [16]}, blind=True),
        Case(
            "decodability",
            {"site": "<stream>", "pool": "mean", "folds": 3, "shuffles": 0},
            pooled=True,
            coarse=True,
        ),
        Case("decode_measures", generates=True),
        Case("exact_match", generates=True, coarse=True),
        Case("interchange_accuracy", {"answer": "likeliest"}, coarse=True),
        Case("judge", {"function": len}, generates=True, coarse=True),
        Case("loss"),
        Case("loss", {"target": "said"}, "target"),
        Case("logit_diff"),
        Case("logit_lens", {"sites": "<decoder>", "answer": "answer"}),
        Case("lens_tokens", {"sites": "<decoder>", "count": 99}),
        Case("token_values", {"features": [1, 5]}),
        Case("minimal_pair", {"good": "other", "bad": "sentence"}),
        Case("logit_diff", {"answer": "said"}, "long"),
        Case("projection", {"site": "<stream>", "pool": "mean"}),
        Case("head_scores", {"length": 4, "count": 2}),
        Case("source_cut", blind=True),
        Case("self_clustering", {"site": "<stream>", "permutations": 9}, pooled=True),
    ],
}

ONE_STREAM = {"encoder_decoder": "need one stream", "time_first": "No blocks were found"}
NO_EDGES = ONE_STREAM | {"encoder": "has no edges", "lens": "which TransformerLens hides"}
NO_CACHE = {"encoder encoder_decoder plain plain_gpt time_first lens": "Use `kind: embedding`"}
NO_NEXT_TOKEN = {"encoder": "next tokens"}
NO_PATTERN = {"encoder_decoder plain time_first": "has no site"}
NOT_CAUSAL = {"encoder encoder_decoder": "needs a causal language model"}
EVERY = " ".join(KINDS)
REFUSED = {
    "ablate_head": {"plain time_first": "has no site"},
    **dict.fromkeys(("ablate_parts", "patch_parts", "attribution_parts"), NO_PATTERN),
    "add_generated": {"encoder": "no token was at the chosen positions"},
    "cache_swap_kv": NO_CACHE,
    "circuit": NO_EDGES,
    "ngram_memory": {"encoder_decoder plain plain_gpt time_first lens": "needs `site`"},
    "orthogonalise": ONE_STREAM
    | {"encoder plain": "no equal form", "encoder_decoder": "needs one stream"},
    "path_patch": ONE_STREAM,
    "sae": {"encoder_decoder": "Give sae `centre"},
    "attention": {"plain time_first": "has no site", "encoder_decoder": "an encoder and a decoder"},
    "classification": {EVERY: "A classifier gives logits"},
    "corpus_audit": {EVERY: "needs a corpus"},
    "decode_measures": NO_NEXT_TOKEN,
    "edge_attribution": NO_EDGES,
    "exact_match": NO_NEXT_TOKEN,
    "export": {
        "learned rotary encoder encoder_decoder peft": "scale has no form as weights",
        "plain plain_gpt time_first lens": "export writes models of transformers",
    },
    "gap": NOT_CAUSAL,
    "gap_by_frequency": NOT_CAUSAL,
    "head_scores": NO_PATTERN,
    "judge": NO_NEXT_TOKEN,
    "lens_tokens": {"encoder_decoder time_first": "does not know the final norm"},
    "logit_attribution": NO_EDGES,
    "logit_diff_long": {"encoder": "it must be one"},
    "logit_lens": {"encoder_decoder time_first": "does not know the final norm"},
    "loss": NO_NEXT_TOKEN | {"encoder_decoder": "needs `target`"},
    "loss_target": NO_NEXT_TOKEN,
    "minimal_pair": NO_NEXT_TOKEN | {"encoder_decoder": "without an encoder"},
    "native_scale": {EVERY: 'no site "encoder.scale"'},
    "node_accuracy": {EVERY: "need the model read_kernel"},
}
"""By case, the kinds of model that refuse it, with words from the refusal."""


@cache
def cases(kind):
    """For the kind `interventions` or `probes`."""
    found = []
    for use in sorted(installed()[kind]):
        fields = Registry().find(kind, use).model_fields
        required = {
            name: REQUIRED[name]
            for name, option in fields.items()
            if option.is_required() and name in REQUIRED
        }
        for row in [row for row in ROWS[kind] if row.use == use] or [Case(use)]:
            found.append(Case(**vars(row) | {"options": required | row.options}))
    return found


def refusal(case, subject):
    """None if it must work."""
    by_kinds = REFUSED.get(case.name, {})
    return next((words for kinds, words in by_kinds.items() if subject.kind in kinds.split()), None)


def written(case, subject, by_path=False):
    """As in a recipe."""
    options = {"use": case.use}
    for name, value in case.options.items():
        if value == "<autoencoder>":
            value = autoencoder(subject.name("<stream>"))
        elif isinstance(value, str) and value in subject.places:
            value = subject.path(value) if by_path else subject.name(value)
        options[name] = value
    return options


def needed(case, subject):
    return [written(Case(need["use"], need), subject) for need in case.needs]


def created(kind, options):
    return Registry().create(kind, options["use"], {k: v for k, v in options.items() if k != "use"})
