"""The gap, from the loss of each token in fixed samples of the training and the validation split."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple
from weakref import WeakSet

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_basics.readouts.logits import Loss
from probekit_basics.training import NextToken
from probekit_ngram.contexts import contexts
from probekit_ngram.gpt import GPT

_TOKENS_ON_A_CPU = 2048
"""Logits that fit its caches are faster."""
_PREDICTING: WeakSet[nn.Module] = WeakSet()
"""The models whose logits were shown to line up with their tokens."""


class Scored(NamedTuple):
    losses: Tensor
    """`[tokens]`, of the scored positions."""
    batches: list[tuple[Tensor, Tensor]]
    """For each batch: ids, and whether a position is scored."""

    def contexts(self, order: int) -> Tensor:
        """`[tokens, order]`"""
        return torch.cat([contexts(ids, order)[scored] for ids, scored in self.batches])


class SampleProbe(pk.Probe):
    batches: PositiveInt = 4
    """The batches in each sample. It is drawn once for a seed, so all steps and arms share it."""

    def check(self, cell: pk.Cell) -> None:
        traits = cell.model.traits
        if not traits.causal or traits.encoder_decoder:
            raise pk.InputError(f"{self.use} needs a causal language model.")
        if cell.examples is cell.data.split("train"):
            raise pk.InputError(
                f"{self.use} compares the training split with a held-out one, and is given the "
                "same split for both. Use a corpus, or data with `train` and `validation`."
            )

    def score(self, cell: pk.Cell) -> tuple[Scored, Scored]:
        """The training sample, then the validation sample."""
        self.check(cell)
        self._require_next_tokens(cell)
        generator = torch.Generator().manual_seed(cell.seed)
        # Validation is drawn first, so its sample does not depend on the size of the pool.
        validation = self._score(cell, cell.examples, generator)
        return self._score(cell, cell.data.split("train"), generator), validation

    def _require_next_tokens(self, cell: pk.Cell) -> None:
        """A token's loss is read at its position, so changing a token must first show just there."""
        model = cell.model
        if model.module in _PREDICTING or isinstance(model.module, GPT):
            return
        rows = model.prompt_ids(cell.examples.take(range(min(8, len(cell.examples))))) or [[]]
        row = max(rows, key=len)
        others = {token for other in rows for token in other} - set(row[1:2])
        if len(row) < 3 or not others:
            return
        changed = [row[0], max(others), *row[2:]]
        with model.unedited(), model.evaluating():
            one, other = (model.logits([first, row], **cell.inputs) for first in (row, changed))
        if one.ndim != 3 or one.shape[:2] != (2, len(row)):
            fault = f"its logits for 2 sequences of {len(row)} tokens are {list(one.shape)}"
        else:
            moved = (one.float() - other.float()).nan_to_num(0).abs().amax(-1)
            if not moved.any():  # its head may still be zero
                return
            noise = moved.max() * (0.1 if one.dtype.itemsize == 2 else 1e-3)
            if moved[0, 1] > 0 and max(moved[0, 0], moved[1].max()) <= noise:
                _PREDICTING.add(model.module)
                return
            fault = (
                "a change of one token does not first show at its position, in its sequence alone"
            )
        raise pk.InputError(
            f"{self.use} needs a model that reads [batch, position] ids and predicts the next token "
            f"at each position, and {fault}. Wrap it in a module that transposes or shifts them back."
        )

    def _score(self, cell: pk.Cell, split: pk.Split, generator: torch.Generator) -> Scored:
        order = torch.randperm(len(split), generator=generator)
        sample = split.take(order[: self.batches * cell.batch_size].tolist())
        size = cell.batch_size
        if isinstance(split, kit.TokenRows):
            size = (
                _TOKENS_ON_A_CPU // split.length if cell.model.device.type == "cpu" else len(sample)
            )
            longest = split.length
        else:
            longest = max(map(len, cell.model.prompt_ids(sample) or ()), default=1)
        parts, batches = [], []
        for batch in sample.batches(max(1, min(size, cell.model.batch_tokens // longest))):
            feed = cell.model.feed(batch)
            if feed.labels is None:
                raise pk.InputError(f"{self.use} needs a causal language model.")
            if cell.model.traits.unembedding is None:  # the model makes all its logits anyway
                logits = cell.model.logits(feed, **cell.inputs).flatten(0, 1).float()
                losses = F.cross_entropy(logits, feed.labels.flatten(), reduction="none")
                del logits
            else:
                losses = pk.Metric(probe=Loss()).token_scores(cell.model, batch, **cell.inputs)
            scored = feed.labels.cpu() >= 0
            parts.append(losses.cpu().flatten()[scored.flatten()].double())
            batches.append((feed.ids.cpu(), scored))
        return Scored(torch.cat(parts), batches)


class Gap(SampleProbe):
    """Validation loss minus training loss, in nats a token.

    `gap` subtracts `train_loss`, the loss of the current batch before its step, so it depends on
    which batch that is. `gap_fixed` subtracts `train_loss_fixed`, that of a uniform sample of the
    training split after the step. Outside next-token training there is only `gap_fixed`.
    """

    metrics: ClassVar = ("train_loss", "val_loss", "gap", "train_loss_fixed", "gap_fixed")
    metric_definitions: ClassVar = {
        "train_loss": "The loss of the current training batch before its step, in nats a token.",
        "val_loss": "The loss of a fixed sample of held-out text, in nats a token.",
        "gap": (
            "The loss of held-out text minus that of the current training batch, in nats a token. "
            "It grows as the model memorises."
        ),
        "train_loss_fixed": "The loss of a fixed sample of the training text, in nats a token.",
        "gap_fixed": (
            "The loss of held-out text minus that of a fixed sample of the training text, in nats "
            "a token. It grows as the model memorises."
        ),
    }

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        fixed, held_out = (float(side.losses.mean()) for side in self.score(cell))
        values = {"val_loss": held_out, "train_loss_fixed": fixed, "gap_fixed": held_out - fixed}
        objective = cell.objective or NextToken()
        if cell.loss is not None and isinstance(objective, NextToken) and not objective.target:
            values |= {"train_loss": cell.loss, "gap": held_out - cell.loss}
        for metric, value in values.items():
            yield {"metric": metric, "value": value}
