"""Which shortcuts of shared work hold for a model, and how its last state becomes logits."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters.discovery.attention import projections
from probekit.adapters.discovery.blocks import Block
from probekit.adapters.discovery.trial import Trace, Trial
from probekit.adapters.shortcuts import Shortcuts, first_replaced, first_rows, passed_on
from probekit.adapters.taps import Output
from probekit.ground.changes import Hook, override


def find_shortcuts(trial: Trial, clean: Trace, blocks: Sequence[Block]) -> Shortcuts:
    """A library's linear layer treats each token alone, whatever model it is in."""
    tokenwise = [
        layer
        for block in blocks
        for layer in projections(block.inner(clean))
        if clean[layer].simple and first_replaced(layer.modules()) is None
        if not clean[layer].x.flat and block.x(clean, layer) is not None
        if len(clean[layer].returned) == 1
    ]
    members, skippable = clean[blocks[0].module].members, False
    if all(block.stream == "main" and "hook_resid_post" in block.sites for block in blocks):
        with suppress(Exception):  # whatever the model raises at being called so
            skippable = _can_be_skipped(trial, clean, blocks)
    if not skippable:
        return Shortcuts((), tokenwise)
    closing = _closing(trial, clean, blocks[-1], tokenwise)
    return Shortcuts([block.module for block in blocks], tokenwise, None, members, closing)


def _closing(
    trial: Trial, clean: Trace, last: Block, tokenwise: Sequence[nn.Module]
) -> list[nn.Module]:
    """The layers of the last MLP, and the projection before it, if noise at one token of theirs
    reaches no other token's logits."""

    def disturbed(y: Tensor) -> Tensor:
        return torch.cat([y[:, :1], trial.noise(y[:, 1:2], 3 * last.size), y[:, 2:]], 1)

    def elsewhere(trace: Trace) -> Tensor:
        logits = trial.subject.logits(trace.output)
        return torch.cat([logits[:, :1], logits[:, 2:]], 1)

    layers = [m for m in (*projections(last.attention)[-1:], *last.mlp) if m in tokenwise]
    if not layers or last.entering.shape[1] < 3 or elsewhere(clean).ndim != 3:
        return []
    noisy = trial.run([(Output(layer), disturbed) for layer in layers])
    return layers if trial.close(elsewhere(noisy), elsewhere(clean)) else []


def _can_be_skipped(trial: Trial, clean: Trace, blocks: Sequence[Block]) -> bool:
    """No block may need anything of an earlier one but the stream. For any two blocks, some pass
    here skips the one and runs the other. In a last one, a row joins at the last block."""
    skip = partial(passed_on, clean[blocks[0].module].members)
    for bit in range((len(blocks) - 1).bit_length()):
        for side in (0, 1):
            running = [block for n, block in enumerate(blocks) if n >> bit & 1 == side]
            with ExitStack() as stack:
                for block in set(blocks) - set(running):
                    stack.callback(override(block.module, "forward", skip))
                trace = trial.run([block.pinned() for block in running])
            if not all(trial.close(block.y(trace), block.y(clean)) for block in running):
                return False
            if blocks[-1] in running and not _same_logits(trial, trace.output, clean.output):
                return False

    def joined(block: Block, rows: int, _: nn.Module, args: Any, kwargs: Any) -> Any:
        assert block.clean is not None and args[0].shape[1:] == block.clean.shape[1:]
        cut = partial(first_rows, rows, len(block.clean))
        return (block.clean[:rows].clone(), *cut(args[1:])), {k: cut(v) for k, v in kwargs.items()}

    with ExitStack() as stack:
        for block in blocks:
            hook = Hook(partial(joined, block, 2 if block is blocks[-1] else 1))
            stack.enter_context(block.module.register_forward_pre_hook(hook, with_kwargs=True))
        return _same_logits(trial, trial.call(), clean.output)


def _same_logits(trial: Trial, one: Any, other: Any) -> bool:
    return trial.close(trial.subject.logits(one), trial.subject.logits(other))


@dataclass(frozen=True)
class Tail:
    """From the last block's output to logits."""

    modules: Sequence[nn.Module]
    factor: float = 1
    cap: float | None = None

    def __call__(self, hidden: Tensor) -> Tensor:
        x = hidden.reshape(1, -1, hidden.shape[-1])
        for module in self.modules:
            x = module(x)
        x = x.reshape(*hidden.shape[:-1], -1) * self.factor
        return x if self.cap is None else self.cap * torch.tanh(x / self.cap)


def find_tail(trial: Trial, last: Block, caps: Sequence[float]) -> Tail | None:
    """`caps` are those that the configuration names. Large random states show whether one acts."""
    states: list[Tensor] = []

    def random(y: Tensor) -> Tensor:
        states.append(trial.noise(y, last.size))
        return states[0].clone()

    trace = trial.run([(Output(last.module), random)])
    chain, latest = list[nn.Module](), last.module
    for module in trace.once(trial.paths):
        follows = trace[module].start > trace[latest].end and trace[module].simple
        if follows and trial.close(last.x(trace, module), last.y(trace, latest)):
            chain.append(module)
            latest = module
    logits = trial.subject.logits(trace.output).float()
    plain = Tail(chain)(states[0]).float()
    if not chain or plain.shape != logits.shape:
        return None
    tails = [Tail(chain, 1, cap) for cap in caps] or [Tail(chain)]
    for cap in (*caps, None):
        uncapped = logits if cap is None else cap * torch.atanh(logits / cap)
        tails.append(Tail(chain, float((uncapped / plain).nanmedian()), cap))
    return next((tail for tail in tails if trial.close(tail(states[0]), logits)), None)
