"""Two processes train together on the CPU, in a loop and in Trainer, against one. It needs no network.

python tests/two_ranks_training.py [WORDS OF A CHECK ...]
"""

import os
import socket
import sys
import tempfile
import traceback
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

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

FOLDER = Path(os.environ.get("RANKS_FOLDER", ""))
HALVED = {"per_device_train_batch_size": 2, "ddp_backend": "gloo"}
SAVING = {"save_strategy": "steps", "save_steps": 3, "save_only_model": True}
CUT = pk.intervention("ablate", site=MLP, after_steps=1, until_steps=4)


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
            parts = rows(batch(step))
            for part in parts:
                waits = part is not parts[-1] and hasattr(call, "no_sync")
                with call.no_sync() if waits else nullcontext():
                    (call(part, labels=part).loss / len(parts)).backward()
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


def made_during_a_freeze():
    freeze = pk.intervention("freeze", parameters=FROZEN, until_steps=2)

    def spread(net):
        with pk.wrap(net).intervene(freeze, step=1):
            return DistributedDataParallel(net)

    loop_as_in_one_process(spread, [freeze])


def cut_off_on_one_rank():
    def cut(x, context):
        return torch.zeros_like(x) if dist.get_rank() else x

    model, plain = tiny.model("llama"), tiny.module("llama")
    net, parts = DistributedDataParallel(model.module), batch(1).chunk(2)
    with model.intervene(pk.intervention(cut, site=MLP)):
        net(parts[dist.get_rank()], labels=parts[dist.get_rank()]).loss.backward()
    (plain(parts[0], labels=parts[0]).loss / 2).backward()
    plain.get_submodule(MLP).register_forward_hook(lambda _, args, x: 0 * x)
    (plain(parts[1], labels=parts[1]).loss / 2).backward()
    assert_same(*({n: p.grad for n, p in m.named_parameters()} for m in (model.module, plain)))


def ablated_in_trainer(reentrant):
    model, alone = tiny.model("llama"), tiny.model("llama")
    train(alone, alone.module, [CUT], lambda rows: [rows])
    kind = {"gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    trainer(model, [CUT], FOLDER, gradient_checkpointing=True, **HALVED | kind).train()
    require(model, weights(alone))


def sharded_at_load():
    from transformers.distributed import DistributedConfig

    if not dist.get_rank():
        tiny.module("llama").save_pretrained(FOLDER / "start", is_main_process=True)
    dist.barrier()
    config = DistributedConfig(fsdp_size=2)
    return pk.wrap(
        AutoModelForCausalLM.from_pretrained(FOLDER / "start", distributed_config=config)
    )


def a_sharded_checkpoint_lacks_the_direction():
    model, folder = sharded_at_load(), FOLDER / "removed"
    item = pk.intervention("orthogonalise", direction=torch.linspace(-1, 2, tiny.WIDTH))
    run = trainer(model, [item], folder, **HALVED | SAVING | {"max_steps": 3})
    run.train()
    run.save_model()
    dist.barrier()
    with torch.no_grad(), model.intervene(item, step=3):
        expected = model.module(ROWS).logits
    for saved in (folder, folder / "checkpoint-3"):
        found = AutoModelForCausalLM.from_pretrained(saved)(ROWS).logits
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def in_trainer_sharded_at_load():
    model = sharded_at_load()
    evaluating = {"eval_strategy": "steps", "eval_steps": 1}
    trainer(model, scheduled(), FOLDER / "sharded", **HALVED | SAVING | evaluating).train()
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
    "Trainer under FSDP, with a direction removed": a_sharded_checkpoint_lacks_the_direction,
    "a DDP that is made during a freeze": made_during_a_freeze,
    "a LoRA that ends under DDP that finds unused parameters": partial(
        loop_as_in_one_process, FINDING, [pk.intervention("lora", rank=2, until_steps=2)]
    ),
    "an ablation under DDP": partial(loop_as_in_one_process, DistributedDataParallel, [CUT]),
    "an ablation of one rank's examples under DDP": cut_off_on_one_rank,
    "Trainer under DDP, with an ablation and checkpointing": partial(ablated_in_trainer, False),
    "Trainer under DDP, with an ablation and reentrant checkpointing": partial(
        ablated_in_trainer, True
    ),
}


def one_rank(rank, words):
    """The first failure ends both ranks, since they may be out of step after it."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for name, check in CHECKS.items():
        if words and not any(word in name for word in words):
            continue
        if ("Trainer" in name or "LoRA" in name) and not find_spec("peft"):
            print(f"skipped {name}: run `pip install peft`", flush=True)
            continue
        try:
            check()
        except Exception:
            print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
            sys.exit(1)
        if rank == 0:
            print(f"ok      {name}", flush=True)
    dist.destroy_process_group()


def main(*words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free.getsockname()[1]))
    os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        os.environ["RANKS_FOLDER"] = folder
        torch.multiprocessing.spawn(one_rank, (words,), 2)


if __name__ == "__main__":
    main(*sys.argv[1:])
