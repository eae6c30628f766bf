"""Recognising kinds of heads by their attention on repeated random tokens."""

from collections.abc import Iterator
from functools import partial
from typing import Annotated, ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

import probekit as pk
from probekit_circuits.names import layer_of

_PATTERNS = "blocks.*.attn.hook_pattern"


class HeadScores(pk.Probe):
    """Each head's mean attention on random tokens that are then repeated. It reads no data.

    `previous_token` is the attention to the token before. In the repeat, `duplicate_token` is that to
    the same token's first occurrence, and `induction` that to the token which followed it.
    Each is also an artifact of means, so `site: {from: STAGE.induction, top: 5}` names heads.
    """

    metrics: ClassVar = ("induction", "previous_token", "duplicate_token")
    metric_scales: ClassVar = dict.fromkeys(metrics, pk.Scale(0, 1))
    metric_definitions: ClassVar = {
        "induction": (
            "In a repeat of random tokens, a head's mean attention to the token that followed the "
            "same token the first time."
        ),
        "previous_token": "A head's mean attention to the token before, on random tokens.",
        "duplicate_token": (
            "In a repeat of random tokens, a head's mean attention to the same token's first "
            "occurrence."
        ),
    }
    columns: ClassVar = ("at_layer", "at_head")
    makes: ClassVar = metrics

    length: Annotated[int, Field(ge=3)] = 50
    """Tokens in the random part. A sequence has it twice, after the BOS token if there is one."""
    count: PositiveInt = 8
    """How many sequences to draw. Each counts as an example."""

    @property
    def fits_artifact(self) -> bool:
        return False

    def fitted_on(self, cell: pk.Cell) -> list[pk.Split]:
        return []

    def check(self, cell: pk.Cell) -> None:
        cell.model.find_sites(_PATTERNS)
        limit = cell.model.traits.context_length
        if limit and 2 * self.length + 1 > limit:
            raise pk.InputError(
                f"The model reads at most {limit} tokens, so `length` can be {(limit - 1) // 2} at most."
            )

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row | pk.Artifact]:
        model, rows = cell.model, list[pk.Row]()
        for batch in model.batches(self._sequences(cell), 1024):
            with model.attaching("head_scores_probe") as hooks:
                hooks.observe(_PATTERNS, partial(self._read, batch.column("id"), rows))
                model.run_to(batch, _PATTERNS, **cell.inputs)
        yield from rows
        if cell.step is None:
            yield from (_means(metric, rows, self.count) for metric in self.metrics)

    def _sequences(self, cell: pk.Cell) -> pk.Examples:
        model = cell.model
        size, start = model.traits.vocabulary or cell.data.vocab_size, []
        if model.tokenizer is not None:
            size = min(model.codec.size, model.traits.vocabulary or model.codec.size)
            start = [] if model.codec.bos is None else [model.codec.bos]
        if not size:
            raise pk.InputError("head_scores draws random tokens, and needs a tokenizer for that.")
        special = set(getattr(model.tokenizer, "all_special_ids", ()))
        tokens = torch.tensor([token for token in range(size) if token not in special])
        generator = cell.generator("head_scores")
        if len(tokens) < self.length:
            raise pk.InputError(f"The model has only {len(tokens)} tokens. Lower `length` to that.")
        drawn = (torch.randperm(len(tokens), generator=generator) for _ in range(self.count))
        return pk.Examples(
            {"id": f"random {number}", "ids": start + 2 * tokens[order[: self.length]].tolist()}
            for number, order in enumerate(drawn)
        )

    def _read(self, names: list[str], rows: list[pk.Row], x: Tensor, context: pk.Context) -> None:
        n = self.length
        x = x[:, :, -2 * n :, -2 * n :].float()
        scores = x.diagonal(1 - n, 2, 3)[..., 1:], x.diagonal(-1, 2, 3), x.diagonal(-n, 2, 3)
        for metric, score in zip(self.metrics, scores, strict=True):
            row = {"metric": metric, "at_layer": layer_of(context.site)[1]}
            for name, values in zip(names, score.mean(2).tolist(), strict=True):
                for head, value in enumerate(values):
                    rows.append(row | {"example": name, "at_head": head, "value": value})


def _means(metric: str, rows: list[pk.Row], count: int) -> pk.Artifact:
    """By each layer's `hook_z`, which is where a head is edited."""
    sums: dict[int, dict[int, float]] = {}
    for row in rows:
        if row["metric"] == metric:
            heads = sums.setdefault(row["at_layer"], {})
            heads[row["at_head"]] = heads.get(row["at_head"], 0) + row["value"]
    tensors = {
        f"blocks.{layer}.attn.hook_z": torch.tensor(list(heads.values())) / count
        for layer, heads in sums.items()
    }
    return pk.Artifact(metric, tensors, {"by": ["head"]})
