"""Direct logit attribution: what each part writes toward the answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_basics.readouts.logits import Positions, one_token_answers, only, where_it_answers
from probekit_circuits.graph import Graph, check_graph
from probekit_circuits.names import Part


class LogitAttribution(pk.Answering, pk.Readout):
    """`direct_effect`: each sender's output, through the final norm at this run's scale, along the
    direction of the answer minus the distractor.

    The sender `bias` has the biases, and whatever an edit wrote straight into the stream, so the rows
    sum to the logit difference. Where a model caps its logits, that is the difference before the cap.
    """

    metrics: ClassVar = ("direct_effect",)
    metric_definitions: ClassVar = {
        "direct_effect": (
            "What a part's output adds directly to the logit of the right answer, less that of "
            "the wrong one if there is one. The parts add up to the whole."
        ),
    }
    columns: ClassVar = ("sender", "at_layer", "at_head")

    answer: str = "answer"
    """A column of one-token answers."""
    distractor: str | None = "distractor"
    """A column of one-token wrong answers. With null, the answer's logit alone is split up."""
    positions: Positions = None
    """The one token to read at. Default: the prompt's last."""

    def answer_columns(self) -> Sequence[kit.Answers]:
        return [self.answers_in(c, eos=False) for c in (self.answer, self.distractor) if c]

    def request(self, model: pk.Model) -> pk.Request:
        where = pk.Request(self.positions) if self.positions else where_it_answers(model)
        if model.traits.weightless:
            return where
        graph = Graph.of(model)
        target = self.answer_columns()[0] if model.traits.causal else None
        return replace(where, sites=(*graph.sending, list(graph.receiving)[-1]), target=target)

    def check(self, cell: pk.Cell) -> None:
        check_graph(cell.model)
        super().check(cell)

    def candidates(self, model: pk.Model, examples: pk.Split) -> Tensor:
        columns = self.answer_columns()
        return torch.cat([one_token_answers(model, examples, c, self.use) for c in columns], 1)

    def read(self, reading: pk.Reading) -> Iterator[pk.Row]:
        graph = Graph.of(reading.model)
        stream = only(reading, reading.activations[list(graph.receiving)[-1]])
        for cap in (*reading.model.traits.logit_caps, None):
            score = partial(_score, reading, stream.dtype, cap)
            if (direction := _direction(score, stream)) is not None:
                break
        else:
            raise pk.InputError(
                "From this model's last block to its logits there is more than a norm and a matrix, "
                "so its parts have no direct effects that add up."
            )
        rest = score(stream)
        for site, (rows, shares) in graph.sending.items():
            x = only(reading, shares(reading.activations[site])).to(direction)
            effects = torch.einsum("bsw,bw->sb", x.view(len(x), -1, x.shape[-1]), direction)
            rest = rest - effects.sum(0)
            for sender, value in zip(graph.senders[rows], effects, strict=True):
                part = Part.of(sender)
                at = {"at_layer": None if sender == "input" else part.layer, "at_head": part.head}
                yield {"metric": "direct_effect", "sender": sender, "value": value} | at
        yield {"metric": "direct_effect", "sender": "bias", "value": rest}


def _score(reading: pk.Reading, dtype: torch.dtype, cap: float | None, x: Tensor) -> Tensor:
    assert reading.candidates is not None
    logits = reading.model.unembed(x.to(dtype))
    logits = logits.gather(1, reading.candidates.to(logits.device)).to(x.device)
    logits = logits if cap is None else cap * torch.atanh(logits / cap)
    return logits[:, 0] - logits[:, 1:].sum(1)


def _direction(score: Callable[[Tensor], Tensor], stream: Tensor) -> Tensor | None:
    """`u` such that the score is `u · x + bias` for every x of the stream's own scale.

    The gradient lacks the part along x, which the norm takes out. That part is put back, and the
    result is tried on another vector of the same mean and length. None if it fails there.
    """
    rounding = max(1e-3, 4 * torch.finfo(stream.dtype).eps)
    with torch.inference_mode(False), torch.enable_grad():
        x = stream.detach().float().clone().requires_grad_()
        value = score(x)
        [gradient] = torch.autograd.grad(value.sum(), x)
    x, value = x.detach(), value.detach()
    bias, other = score(x * 0), x.roll(1, 1)
    expected = score(other) - bias
    size = gradient.norm(dim=1) * x.norm(dim=1) / x.shape[1] ** 0.5
    tried = []
    for along in (x, x - x.mean(1, keepdim=True)):  # an RMS norm, or one that centres
        missing = (value - bias - (gradient * x).sum(1)) / (along * x).sum(1)
        direction = gradient + missing[:, None] * along
        errors = ((direction * other).sum(1) - expected).abs() / (size + value.abs() + 1e-12)
        tried.append((float(errors.max().nan_to_num(torch.inf)), direction))
    error, direction = min(tried, key=lambda trial: trial[0])
    return direction if error <= rounding else None
