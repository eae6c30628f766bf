"""One small fine-tuning run, in transformers' Trainer and written by hand."""

from contextlib import ExitStack

import torch
from torch import nn

import probekit as pk
import tiny

ROWS = torch.randint(5, len(tiny.VOCABULARY), (12, 6), generator=torch.Generator().manual_seed(0))
STEPS, BATCH, RATE, DECAY, CLIP = 6, 4, 0.01, 0.5, 0.5
MLP, FROZEN = "model.layers.1.mlp", "model.layers.0"


class Mix(pk.Edit):
    """Adds a trained layer's output to its input."""

    def build(self, model, data, generator):
        return layer()

    def edit(self, x, context):
        return x + context.built(x)


class Halve(pk.Intervention):
    def attach(self, hooks):
        [weight] = hooks.model.find_parameters(f"{MLP}.up_proj").values()
        hooks.overwrite(weight, weight / 2)


def layer():
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return nn.Linear(tiny.WIDTH, tiny.WIDTH)


def scheduled():
    """What `by_hand` does."""
    return [
        pk.intervention("freeze", parameters=[FROZEN, "lm_head"], after_steps=2, until_steps=4),
        pk.intervention("scale", site=MLP, factor=3, positions=[1, -2], until_steps=3),
        Mix(site=MLP, after_steps=1),
        Halve(after_steps=2),
    ]


def batch(step):
    return ROWS.split(BATCH)[(step - 1) % (len(ROWS) // BATCH)]


def optimizer_for(parameters):
    groups = [[p for p in parameters if (p.ndim > 1) == decays] for decays in (True, False)]
    groups = [{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}]
    return torch.optim.AdamW(groups, RATE, eps=1e-4, weight_decay=DECAY)


def by_hand(steps=STEPS, autocast=False):
    """The weights after `scheduled`, and each step's loss on the first rows after its update."""
    net, mix, losses = tiny.module("llama"), layer(), []
    parameters = [*net.parameters(), *mix.parameters()]
    optimizer, mlp = optimizer_for(parameters), net.get_submodule(MLP)
    factors = torch.tensor([1, 3, 1, 1, 3, 1])[:, None]
    for step in range(1, steps + 1):
        for part in (net.get_submodule(FROZEN), net.lm_head):
            part.requires_grad_(step not in (3, 4))
        if step == 3:
            mlp.up_proj.weight.data /= 2
        with ExitStack() as hooks:
            if step <= 3:
                hooks.push(mlp.register_forward_hook(lambda _, args, x: x * factors))
            if step > 1:
                hooks.push(mlp.register_forward_hook(lambda _, args, x: x + mix(x)))
            with torch.autocast("cpu", enabled=autocast):
                loss = net(batch(step), labels=batch(step)).loss
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, CLIP)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(net(batch(1), labels=batch(1)).loss.item())
    return net.state_dict() | mix.state_dict(prefix="added.mix."), losses


SETTINGS = {
    "max_steps": STEPS,
    "per_device_train_batch_size": BATCH,
    "learning_rate": RATE,
    "weight_decay": DECAY,
    "adam_epsilon": 1e-4,
    "max_grad_norm": CLIP,
    "lr_scheduler_type": "constant",
    "optim": "adamw_torch",
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "disable_tqdm": True,
}


def trainer(model, items, folder, data=None, also=(), optimizers=(None, None), **settings):
    from transformers import Trainer, TrainingArguments

    rows = [{"input_ids": row, "labels": row} for row in ROWS]
    return Trainer(
        model.module,
        TrainingArguments(str(folder), **SETTINGS | settings),
        train_dataset=rows,
        eval_dataset=rows[:BATCH],
        callbacks=[pk.callback(model, *items, data=data), *also],
        optimizers=optimizers,
    )


def weights(model):
    """Whole, and as they are in memory."""
    named = dict(model.module.named_parameters()) | dict(model.added.named_parameters("added"))
    whole = {n: p.full_tensor() if hasattr(p, "full_tensor") else p for n, p in named.items()}
    return {name: p.detach().clone() for name, p in whole.items()}


def assert_same(found, expected, atol=2e-5):
    torch.testing.assert_close(dict(found), dict(expected), atol=atol, rtol=0)
