"""Which site names are found on a tiny random stand-in for every type of causal model in transformers.

    python benchmarks/architectures.py [TYPE ...]

On each one it also checks that the wrapper's logits and greedy tokens are the model's own, that a
padded batch gives each row's own loss, and that a shared sweep equals its cells run alone. Where
there are edges, their scores must add up to the attribution at their senders.
"""

import sys
import warnings
from collections import defaultdict

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as TYPES

import probekit as pk
from probekit.adapters.huggingface.stand_in import shrunken
from probekit.model import runner_of
from probekit_circuits import score_edges

ROWS = [[7, 20, 11, 42, 9, 63, 30, 17, 88], [51, 8, 23, 14], [12, 90, 33, 6, 71, 25]]
KINDS = {
    "blocks": ["hook_resid_pre", "hook_resid_post"],
    "branches": ["hook_attn_out", "hook_mlp_out"],
    "hook_resid_mid": ["hook_resid_mid"],
    "hook_mlp_in": ["hook_mlp_in"],
    "mlp.hook_post": ["mlp.hook_post"],
    "hook_pattern": ["attn.hook_pattern"],
    "hook_z, hook_result": ["attn.hook_z", "attn.hook_result"],
    "hook_q, hook_k, hook_v": ["attn.hook_q", "attn.hook_k", "attn.hook_v"],
    "per-head inputs": ["hook_q_input", "hook_k_input", "hook_v_input"],
}


def build(kind):
    cls, config = getattr(transformers, TYPES[kind]), transformers.AutoConfig.for_model(kind)
    if cls.config_class is not type(config):
        config = config.get_text_config()
    vars(config).update({"is_decoder": True} if "is_decoder" in vars(config) else {})
    torch.manual_seed(0)
    module = shrunken(cls, config, layers=4)
    assert own_logits(module, ROWS[0]).amax(1).isfinite().all()
    return module


@torch.no_grad()
def own_logits(module, ids):
    return module(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def offered(model):
    """A kind counts if some block has all its names. Those of the stream must be in every block."""
    names = {site.name for site in model.sites([ROWS[0]])}
    count = len({name.split(".")[1] for name in names if name.startswith("blocks.")})
    found = {
        kind: [all(f"blocks.{n}.{part}" in names for part in parts) for n in range(count)]
        for kind, parts in KINDS.items()
    }
    strict = ("blocks", "branches")
    return [k for k, has in found.items() if count and (all if k in strict else any)(has)]


def faults(model, module, named):
    def close(one, other):
        return torch.allclose(torch.as_tensor(one), torch.as_tensor(other), atol=2e-5, rtol=1e-4)

    with torch.no_grad():
        if not close(model.logits([ROWS[0]])[0], own_logits(module, ROWS[0])):
            yield "logits"
    for row, made in zip(ROWS, model.generate_ids(ROWS, 3, stop_at_eos=False), strict=True):
        steps = [own_logits(module, row + made.ids[:n])[-1] for n in range(3)]
        if not all(
            close(own[token], own.max()) for own, token in zip(steps, made.ids, strict=True)
        ):
            yield "greedy tokens"
    data = [{"ids": row, "answer": 9, "distractor": 10} for row in ROWS]
    recipe = {"model": model, "data": data, "analyses": []}
    own = [own_logits(module, row) for row in ROWS]
    losses = [
        torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(row[1:]))
        for logits, row in zip(own, ROWS, strict=True)
    ]
    for probe, expected in (("loss", losses), ("logit_diff", [x[-1, 9] - x[-1, 10] for x in own])):
        recipe["stages"] = {"read": {"use": "forward", "probes": [probe]}}
        if not close(pk.run(recipe).metrics["value"].tolist(), expected):
            yield probe
    if "blocks" in named:
        sites = [site.name for site in model.find_sites("blocks.*.hook_resid_post")]
        edit = {"use": "noise", "std": 0.5, "site": {"sweep": sites}, "positions": [2]}
        if next(s for s in model.sites([ROWS[0]]) if s.name == sites[0]).shape[1] != len(ROWS[0]):
            del edit["positions"]  # the model adds tokens of its own, so these are refused
        recipe["arms"] = {"plain": {}, "edited": {"interventions": [edit]}}
        shared, alone = (pk.run(recipe, share=s).metrics["value"].tolist() for s in (True, False))
        if len(shared) != len(ROWS) * (len(sites) + 1) or not close(shared, alone):
            yield "shared sweep"


def edge_faults(model):
    """None without edges. The scores of a sender's edges must add up to the attribution at its site."""
    pairs = [{"ids": row, "source": row[::-1], "answer": 9, "distractor": 10} for row in ROWS]
    try:
        found = score_edges(model, pairs, source="source")
    except pk.InputError:
        return None
    sums = dict(zip(found.about["senders"], found["scores"].sum(1), strict=True))
    sites = {"input": "blocks.0.hook_resid_pre"}
    sites |= {name: f"blocks.{name[1:]}.hook_mlp_out" for name in sums if name.startswith("m")}
    sites |= {
        name: f"blocks.{name[1:]}.hook_attn_out"
        for name in sums
        if name[1:].isdecimal() and name[0] == "a"
    }
    probe = {"use": "attribution", "source": "source", "site": list(sites.values())}
    recipe = {"model": model, "data": pairs, "stages": {"read": {"probes": [probe]}}}
    whole = pk.run(recipe).artifact("attribution")
    size = float(found["scores"].abs().max())
    wrong = []
    if any(abs(sums[name] - whole[site]) > 1e-3 * size for name, site in sites.items()):
        wrong.append("edge scores")
    for share, column in ((0, "source"), (1, "ids")):
        circuit = pk.intervention("circuit", source="source", share=share, random=0)
        with model.intervene(circuit), torch.no_grad():
            logits = model.logits(pairs[:1])[0]
        if not torch.allclose(logits, own_logits(model.module, pairs[0][column]), 1e-3, 1e-4):
            wrong.append("circuit")
    return wrong


def examine(kind):
    """What a type offers and what is wrong with it; None if it has no stand-in."""
    try:
        module = build(kind)
    except Exception:  # its default configuration is incomplete, or does not shrink
        return None
    model = pk.wrap(module)
    named = offered(model)
    shortcuts = runner_of(model).adapter.anatomy.shortcuts()
    if shortcuts.blocks:
        named.append("skips blocks")
    if shortcuts.tokenwise:
        named.append("skips tokens")
    try:
        edges = edge_faults(model)
        if edges is not None:
            named.append("edges")
        return named, list(dict.fromkeys([*faults(model, module, named), *(edges or ())]))
    except Exception as error:
        return named, [repr(error)[:200]]


def main(kinds):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    results = {kind: found for kind in kinds if (found := examine(kind))}
    having = defaultdict(set)
    for kind, (named, _) in results.items():
        for name in named:
            having[name].add(kind)
    print(f"{len(results)} of {len(kinds)} types have a stand-in.")
    for name in (*KINDS, "skips blocks", "skips tokens", "edges"):
        print(f"{name:24} {len(having[name]):4}  {len(having[name]) / len(results):4.0%}")
    for name in ("blocks", "branches"):
        print(f"Without {name}: {', '.join(sorted(results.keys() - having[name]))}")
    wrong = {kind: found for kind, (_, found) in results.items() if found}
    print(*(f"Wrong on {kind}: {', '.join(found)}" for kind, found in wrong.items()), sep="\n")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(TYPES)))
