"""The checks of `check_device.py` that concern `device_map`, TF32 and MPS's lack of float64."""

import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import probekit as pk
import tiny
from matrix.cases import cases, refusal
from matrix.subjects import Subject
from matrix.trials import Trial

BLOCK = "model.layers.1"
PLACES = {
    "<stream>": ("blocks.1.hook_resid_post", BLOCK),
    **dict.fromkeys(("<branch>", "<decoder>"), ("blocks.1.hook_mlp_out", f"{BLOCK}.mlp")),
    "<heads>": ("blocks.1.attn.hook_z",) * 2,
    "<embedding>": ("model.embed_tokens",) * 2,
    "<weights>": (BLOCK,) * 2,
}


def spread(first, second):
    """As accelerate's `dispatch_model` does, which takes the CPU for a place to offload to."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    net = tiny.module("llama")
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], first)
    places |= dict.fromkeys([BLOCK, "model.layers.2", "model.norm", "lm_head"], second)
    for path, device in places.items():
        add_hook_to_module(net.get_submodule(path).to(device), AlignDevicesHook(device))
    add_hook_to_module(net, AlignDevicesHook(io_same_device=True))
    net.hf_device_map = {path: int(device == second) for path, device in places.items()}
    return net


def block_on_a_second_device(device):
    """Every installed intervention and probe gives there what it gives on the CPU alone."""
    if not find_spec("accelerate"):
        return print('        It needs the extra ".[large]", so nothing was checked in:')
    first, second = ("cuda:0", "cuda:1") if torch.cuda.device_count() > 1 else (device, "cpu")
    plain = Subject("rotary", pk.wrap(tiny.module("llama"), tiny.tokenizer()), PLACES)
    placed = replace(plain, model=pk.wrap(spread(first, second), tiny.tokenizer()))
    data = {split: plain.rows(split) for split in ("train", "test")}
    for row in (*data["train"], *data["test"]):
        row |= {"likeliest": row["answer"], "reference": "home"}
    faults = []
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("interventions", "probes"):
            working = [c for c in cases(kind) if not refusal(c, plain) and is_installed(c)]
            there, here = (
                Trial(subject, data, Path(folder)).outcomes(kind, working)
                for subject in (placed, plain)
            )
            faults += [
                f"{name}: {d}" for name in here if (d := difference(there[name], here[name]))
            ]
    assert not faults, "\n".join(faults)


def is_installed(case):
    return "<autoencoder>" not in case.options.values() or find_spec("sae_lens")


def difference(there, here):
    """Counts and ranks may flip with rounding, so most values must agree."""
    if errors := [outcome for outcome in (there, here) if isinstance(outcome, str)]:
        return errors[0]
    values = [there.get(key, np.inf) for key in here], list(here.values())
    agreeing = np.isclose(*values, rtol=2e-2, atol=2e-3, equal_nan=True).mean()
    return None if agreeing > 0.9 else f"only {agreeing:.0%} of its values are those of the CPU"


def no_gradient_enters_float64(device):
    """On MPS such a step of the backward pass raises, or gives zeros."""
    model = pk.wrap(tiny.module("llama"), device=device)
    examples = [{"ids": [5, 6, 9], "answer": [7, 8], "distractor": [9, 10]}]
    waiting, seen = [pk.Metric(use="logit_diff")(model, examples).grad_fn], set()
    while waiting:
        node = waiting.pop()
        on_device = any(x.device.type != "cpu" for x in node._input_metadata)
        for earlier in {earlier for earlier, _ in node.next_functions} - {None}:
            is_double = any(x.dtype == torch.float64 for x in earlier._input_metadata)
            assert not (on_device and is_double), node.name()
            if earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)


def passes_of_decoding(device, precision):
    """The shapes that a model without a table is fed, once its trials are made."""
    before, shapes = torch.get_float32_matmul_precision(), []
    wide = {"hidden_size": 256, "word_embed_proj_dim": 256, "ffn_dim": 512, "init_std": 0.05}
    net = tiny.module("opt", **wide).to(device)
    model, prompts = pk.wrap(net), [[5, 6, 7, 8], [9, 10], [11, 12, 13]]
    torch.set_float32_matmul_precision(precision)
    try:
        model.generate_ids(prompts, 4, stop_at_eos=False)
        with net.get_input_embeddings().register_forward_pre_hook(
            lambda _, x: shapes.append(x[0].shape)
        ):
            model.generate_ids(prompts, 4, stop_at_eos=False)
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision(before)
    return shapes


def tf32(device):
    """Decoding still shares a batch and uses its cache."""
    assert passes_of_decoding(device, "high") == [(3, 4), (3, 1), (3, 1), (3, 1)]
