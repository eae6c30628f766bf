"""Sweeps, decoding and training on a device, beside plain PyTorch. It needs no network.

    python benchmarks/gpu.py [--device cuda] [--layers 12] [--width 768]

The model is a GPT-2 with random weights. Each figure is the better of two runs.
"""

import argparse
import time
from functools import partial

import torch
import transformers

import probekit as pk

PROMPTS, LENGTH, STEPS = 8, 16, 32


def seconds(work, device):
    times = []
    for _ in range(2):
        began = time.perf_counter()
        found = work()
        torch.zeros(1, device=device).item()  # wait for what is queued
        times.append(time.perf_counter() - began)
    return min(times), found


def patching(model, ids):
    net, clean = model.module, ids.roll(1, 0)
    rows = zip(ids.tolist(), clean.tolist(), strict=True)
    patch = {"use": "patch", "source": "clean", "site": "blocks.$layer.hook_resid_pre"}
    recipe = {
        "model": model,
        "data": [{"ids": a, "clean": b, "answer": 1, "distractor": 2} for a, b in rows],
        "axes": {"layer": range(net.config.n_layer), "at": range(LENGTH)},
        "stages": {"read": {"use": "forward", "probes": ["logit_diff"], "batch_tokens": 32768}},
        "interventions": [patch | {"positions": "$at"}],
    }

    def put(at, states, _, args):
        return (
            torch.cat([args[0][:, :at], states[:, at : at + 1], args[0][:, at + 1 :]], 1),
            *args[1:],
        )

    @torch.no_grad()
    def by_hand():
        found, states = [], net(clean, output_hidden_states=True).hidden_states
        for block, state in zip(net.transformer.h, states, strict=False):
            for at in range(LENGTH):
                with block.register_forward_pre_hook(partial(put, at, state)):
                    logits = net(ids, logits_to_keep=1, use_cache=False).logits[:, -1]
                found.append(logits[:, 1] - logits[:, 2])
        return torch.cat(found).tolist()

    return lambda: pk.run(recipe).metrics["value"].tolist(), by_hand


def decoding(model, ids):
    def ours():
        return [each.ids for each in model.generate_ids(ids.tolist(), STEPS, stop_at_eos=False)]

    def by_hand():
        given = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0, "eos_token_id": -1}
        return model.module.generate(ids, max_new_tokens=STEPS, **given)[:, LENGTH:].tolist()

    return ours, by_hand


def training(model, ids):
    fit = {"use": "train", "steps": STEPS, "mode": "eval", "every": "end", "order": "file"}
    fit["optimizers"] = [{"use": "adamw", "lr": 1e-5}]
    recipe = {"model": model, "data": ids.tolist(), "stages": {"fit": fit}}
    recipe["threads"] = torch.get_num_threads()

    def by_hand():
        net, fork = model.module, model.fork()
        optimizer = torch.optim.AdamW(net.parameters(), 1e-5, fused=True)
        for _ in range(STEPS):
            optimizer.zero_grad()
            (loss := net(ids, labels=ids, use_cache=False).loss).backward()
            optimizer.step()
        fork.restore()
        return [loss.item()]

    return lambda: pk.run(recipe).metrics["value"].tolist(), by_hand


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768)
    options = parser.parse_args()
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=options.layers, n_embd=options.width, n_head=12)
    model = pk.wrap(transformers.GPT2LMHeadModel(config).eval(), device=options.device)
    ids = torch.randint(1000, (PROMPTS, LENGTH)).to(model.device)
    for study in (patching, decoding, training):
        (ours, found), (plain, expected) = (
            seconds(each, model.device) for each in study(model, ids)
        )
        agreeing = torch.tensor(found).isclose(torch.tensor(expected), 1e-3, 1e-3).float().mean()
        print(
            f"{study.__name__:9} probekit {ours:7.3f} s, plain PyTorch {plain:7.3f} s: "
            f"{plain / ours:5.2f} times as fast, and {agreeing:.0%} of the answers agree"
        )


if __name__ == "__main__":
    main()
