"""One of two processes that train together. It writes down, for each check, "ok" or what went wrong."""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import probekit as pk
import tiny
from fine_tuning import (
    CLIP,
    FROZEN,
    MLP,
    ROWS,
    STEPS,
    Mix,
    assert_same,
    batch,
    by_hand,
    optimizer_for,
    scheduled,
    trainer,
    weights,
)

FOLDER = Path(sys.argv[1])
HALVED = {"per_device_train_batch_size": 2, "ddp_backend": "gloo"}


class Alone(Mix):
    """As LoRA does, it leaves nothing else to train."""

    def attach(self, hooks):
        super().attach(hooks)
        hooks.freeze(hooks.model.module.parameters())


def sharded(net, **options):
    mesh = init_device_mesh("cpu", (2,))
    for part in (*net.model.layers, net):
        fully_shard(part, mesh=mesh, **options)
    return net


def require(model, expected):
    found, both = weights(model), [None, None]
    dist.all_gather_object(both, found)
    assert_same(*both, atol=0)
    assert_same(found, expected)


def clip(parameters):
    """torch's own takes no mix of sharded and whole gradients."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    whole = [g.full_tensor() if hasattr(g, "full_tensor") else g for g in gradients]
    factor = (CLIP / (torch.nn.utils.get_total_norm(whole) + 1e-6)).clamp(max=1).item()
    for gradient in gradients:
        gradient.mul_(factor)


def train(model, call, items, rows, **given):
    with model.intervene(*items, step=1, **given):
        parameters = list(model.parameters())
    optimizer = optimizer_for(parameters)
    for step in range(1, STEPS + 1):
        with model.intervene(*items, step=step, **given):
            for part in rows(batch(step)):
                (call(part, labels=part).loss / len(rows(batch(step)))).backward()
            for parameter in parameters:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.to_dense()
            clip(parameters)
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():  # FSDP keeps the outermost weights gathered after this
                call(batch(1))


def own_rows(rows):
    return rows.chunk(2)[dist.get_rank()].split(1)


def loop(spread):
    model = tiny.model("llama")
    train(model, spread(model.module), scheduled(), own_rows)
    require(model, by_hand()[0])


def loop_as_in_one_process(spread, items, **given):
    model, alone = tiny.model("llama"), tiny.model("llama")
    train(alone, alone.module, items, lambda rows: [rows], **given)
    train(model, spread(model.module), items, own_rows, **given)
    require(model, weights(alone))


def a_freeze_from_the_start_ends_in_mixed_precision():
    freeze = pk.intervention("freeze", parameters=FROZEN, until_steps=2)
    model, plain = tiny.model("llama"), tiny.model("llama")
    for items, one in (([freeze], model), ([], plain)):
        net = sharded(one.module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
        optimizer = optimizer_for(list(net.parameters()))
        for step in range(1, 5):
            ids = own_rows(batch(step))[0]
            with one.intervene(*items, step=step):
                net(ids, labels=ids).loss.backward()
            if not items and step <= 2:
                net.get_submodule(FROZEN).zero_grad()
            optimizer.step()
            optimizer.zero_grad()
    require(model, weights(plain))


def in_trainer(resumed=None, **settings):
    model, folder = tiny.model("llama"), FOLDER / "run"
    trainer(model, scheduled(), folder, **HALVED | settings).train(
        resumed and str(folder / resumed)
    )
    dist.barrier()
    require(model, by_hand()[0])


def only_the_added_module_is_trained_and_sent():
    model, alone, item = tiny.model("llama"), tiny.model("llama"), Alone(site=MLP)
    train(alone, alone.module, [item], lambda rows: [rows])
    computed = []
    model.module.lm_head.weight.register_hook(computed.append)
    trainer(model, [item], FOLDER, gradient_checkpointing=True, **HALVED).train()
    require(model, weights(alone))
    assert not computed and all(p.requires_grad for p in model.parameters())


def in_trainer_sharded_at_load():
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    if not dist.get_rank():
        tiny.module("llama").save_pretrained(FOLDER / "start", is_main_process=True)
    dist.barrier()
    config = DistributedConfig(fsdp_size=2)
    model = pk.wrap(
        AutoModelForCausalLM.from_pretrained(FOLDER / "start", distributed_config=config)
    )
    saving = {"save_strategy": "steps", "save_steps": 3, "save_only_model": True}
    evaluating = {"eval_strategy": "steps", "eval_steps": 1}
    trainer(model, scheduled(), FOLDER / "sharded", **HALVED | saving | evaluating).train()
    require(model, by_hand()[0])
    loaded = pk.wrap(AutoModelForCausalLM.from_pretrained(FOLDER / "sharded/checkpoint-6"))
    pk.load_added(loaded, Mix(site=MLP), FOLDER / "sharded/checkpoint-6/probekit/mix.safetensors")
    assert_same(weights(loaded), by_hand()[0])


TABLES = [pk.intervention("ngram_memory", rows=31), pk.intervention("hash_reseed", after_steps=2)]
LORA = [pk.intervention("lora", rank=2)]
FINDING = partial(DistributedDataParallel, find_unused_parameters=True)
CHECKS = {
    "a loop under DDP": partial(loop, DistributedDataParallel),
    "a loop under DDP that finds unused parameters": partial(loop, FINDING),
    "a loop under FSDP": partial(loop, sharded),
    "sparse tables under DDP": partial(
        loop_as_in_one_process, DistributedDataParallel, TABLES, data=ROWS
    ),
    "LoRA under DDP": partial(loop_as_in_one_process, DistributedDataParallel, LORA),
    "LoRA under FSDP": partial(loop_as_in_one_process, sharded, LORA),
    "a reseed under FSDP": partial(
        loop_as_in_one_process,
        sharded,
        [pk.intervention("hash_reseed", site="model.embed_tokens", after_steps=2, head_rows=25)],
    ),
    "a freeze that ends under FSDP in bfloat16": a_freeze_from_the_start_ends_in_mixed_precision,
    "Trainer under DDP": partial(in_trainer, save_strategy="steps", save_steps=3),
    "Trainer under DDP, resumed": partial(in_trainer, "checkpoint-3"),
    "Trainer under DDP, with accumulation and checkpointing": partial(
        in_trainer,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
    ),
    "Trainer under DDP, with all but an added module frozen": (
        only_the_added_module_is_trained_and_sent
    ),
    "Trainer under FSDP": in_trainer_sharded_at_load,
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    outcomes = {}
    for name, check in CHECKS.items():
        try:
            check()
            outcomes[name] = "ok"
        except Exception:
            outcomes[name] = traceback.format_exc()
    (FOLDER / f"{dist.get_rank()}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
