"""Asking a window for its nodes: the training loss, and accuracy on held-out windows."""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from torch import Tensor

import probekit as pk
from probekit_treeheap.kernel.model import KernelReader, WindowReader
from probekit_treeheap.kernel.spans import LEAVES, NODES, TOKENS, labels, spans

_PHRASE_TEMPERATURE = 0.1
_RETRIEVAL_BATCH = 100


def windows(cell: pk.Cell, batch: pk.Split) -> Tensor:
    """`[batch, 8]` ids."""
    if not isinstance(cell.model.module, WindowReader):
        raise pk.InputError("node_read and node_accuracy need the model read_kernel.")
    rows = batch.column("ids") if batch.has("ids") else [[]]
    if not all(0 < len(row) <= LEAVES and min(row) > 0 and max(row) < TOKENS for row in rows):
        raise pk.InputError("read_kernel needs 1 to 8 ids from 1 to 512, as heap_windows gives.")
    padded = [[*row, *[0] * (LEAVES - len(row))] for row in rows]
    return torch.tensor(padded, device=cell.model.device)


def judge(reader: Any, logits: Tensor, under: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of each answer `[batch, n]`, and whether it is right. `under` is from `spans`."""
    wanted = labels(under, reader.target, reader.buckets).gather(1, nodes - 1)
    logits = logits.float()
    classes = logits[..., :TOKENS] if reader.target == "phrase" else logits
    loss = F.cross_entropy(classes.mT, wanted, reduction="none")
    right = classes.argmax(-1) == wanted
    if reader.target != "phrase":
        return loss, right
    # The candidates are the same node's spans in all the batch's windows. Equal spans are one answer.
    inner = nodes.clamp(max=LEAVES - 1) - 1
    by_node = under[:, : LEAVES - 1].transpose(0, 1)
    candidates = by_node[inner]  # [batch, n, candidate, 8]
    asked = under[torch.arange(len(under), device=under.device)[:, None], inner]
    same = (candidates == asked[:, :, None]).all(-1)
    vectors = F.normalize(logits[..., TOKENS:], dim=-1)
    cosines = torch.einsum("bnw,icw->bnic", vectors, reader.phrases(by_node).float())
    scores = cosines.take_along_dim(inner[..., None, None], 2)[:, :, 0] / _PHRASE_TEMPERATURE
    scores = scores.where((candidates[..., 0] > 0) | same, -torch.inf)
    missed = scores.logsumexp(-1) - scores.where(same, -torch.inf).logsumexp(-1)
    retrieved = same.gather(-1, scores.argmax(-1, keepdim=True))[..., 0]
    return loss.where(nodes >= LEAVES, missed), right.where(nodes >= LEAVES, retrieved)


class NodeRead(pk.Objective):
    """Cross-entropy of the answer for one random non-empty node of each window."""

    read: Literal["target", "soft"] = "target"
    """`target`: the kernel is shown the right node, and taught the route to it. `soft`: it gets a soft
    read and no route, so it must find the way from the answers alone."""
    route_weight: NonNegativeFloat = 0.5
    """The weight of the route's cross-entropy, when the true node is read."""

    def count_terms(self, cell: pk.Cell, batch: pk.Split) -> float:
        raise pk.InputError(
            "node_read draws the nodes of a whole batch at once, so `accumulate` would change its "
            "loss. Leave `accumulate` out."
        )

    def loss(self, cell: pk.Cell, batch: pk.Split) -> Tensor:
        tokens = windows(cell, batch)
        under = spans(tokens)
        filled = (under[..., 0] > 0).float().cpu()
        nodes = 1 + filled.multinomial(1, generator=cell.generator("node", cell.step))
        nodes = nodes.to(tokens.device)
        answer = cell.model(tokens, nodes, read=self.read)
        loss = judge(cell.model.module, answer.logits, under, nodes)[0].mean()
        return loss if answer.route_loss is None else loss + self.route_weight * answer.route_loss


class NodeAccuracy(pk.Probe):
    """For each window, the share of its non-empty nodes that are answered rightly.

    `accuracy`, `inner_accuracy` and `leaf_accuracy` are of the hard read. A kernel also gives
    `route_accuracy` (the walk ends at the queried node), and the first three of the soft read as
    `soft_accuracy` and so on. `span_accuracy` pools inner nodes by the tokens in their `span`, and
    `parameters` is the model's size. A phrase is retrieved among 100 windows.
    """

    metrics = (
        *(f"{read}{part}accuracy" for read in ("", "soft_") for part in ("", "inner_", "leaf_")),
        *("route_accuracy", "span_accuracy", "parameters"),
    )
    metric_scales = dict.fromkeys(metrics[:-1], pk.Scale(0, 1))
    metric_definitions: ClassVar = {
        "route_accuracy": (
            "The share of a window's non-empty nodes for which the walk ends at the node that was "
            "asked for."
        ),
        "span_accuracy": (
            "The share of the inner nodes over one number of tokens that the hard read answers "
            "rightly."
        ),
        "parameters": "The number of the model's parameters.",
        **{
            f"{prefix}{part}accuracy": (
                f"The share of a window's non-empty {nodes} that the {read} read answers rightly."
            )
            for prefix, read in (("", "hard"), ("soft_", "soft"))
            for part, nodes in (("", "nodes"), ("inner_", "inner nodes"), ("leaf_", "leaves"))
        },
    }
    columns = ("span",)

    def measure(self, cell: pk.Cell) -> Iterable[pk.Row]:
        model, tokens = cell.model, windows(cell, cell.examples)
        under = spans(tokens)
        nodes = torch.arange(1, NODES + 1, device=tokens.device).expand(len(tokens), -1)
        lengths = under.count_nonzero(-1)
        filled, leaf = lengths > 0, nodes >= LEAVES
        parts = {"": filled, "inner_": filled & ~leaf, "leaf_": filled & leaf}
        scored: dict[str, tuple[Tensor, Tensor]] = {}
        reads = {"": "hard"}
        if isinstance(model.module, KernelReader):
            reads["soft_"] = "soft"
        for prefix, read in reads.items():
            right, reached = [], []
            for rows in torch.arange(len(tokens)).split(_RETRIEVAL_BATCH):
                answer = model(tokens[rows], nodes[rows], read=read)
                if answer.logits.isnan().any():  # argmax would read them as class 0
                    raise pk.ProbekitError("The read kernel's logits are NaN.")
                right.append(judge(model.module, answer.logits, under[rows], nodes[rows])[1])
                if answer.reached is not None:
                    reached.append(answer.reached)
            scored |= {f"{prefix}{p}accuracy": (torch.cat(right), at) for p, at in parts.items()}
            if reached:
                scored["route_accuracy"] = torch.cat(reached) == nodes, filled
        for metric, (hits, counted) in scored.items():
            shares = (hits & counted).sum(1).cpu().double() / counted.sum(1).cpu()
            for example, share in zip(cell.examples.column("id"), shares.tolist(), strict=True):
                yield {"metric": metric, "value": share, "example": example}
        hits, inner = scored["inner_accuracy"]
        for span in lengths[inner].unique().tolist():
            share = hits[inner & (lengths == span)].cpu().double().mean().item()
            yield {"metric": "span_accuracy", "value": share, "span": span}
        yield {"metric": "parameters", "value": sum(p.numel() for p in model.parameters())}
