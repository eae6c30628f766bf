"""The TreeHeap translator: a GRU that reads the folded tree once for each piece that it writes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_treeheap import fold
from probekit_treeheap.fold import DEFAULT_DEPTH, SLOTS
from probekit_treeheap.heap import Flow

_BARRED = -1e4
"""The score of a move to an empty node. It is finite, because both children may be empty."""


class LevelRead(nn.Module):
    """All mass descends. The context is the leaves that it reaches, and a bounded read of each level."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.flow = Flow(SLOTS)
        level = torch.tensor([node.bit_length() - 1 for node in range(1, 2 * SLOTS)])
        levels = level == torch.arange(SLOTS.bit_length())[:, None]
        self.levels = nn.Buffer(levels, persistent=False)
        self.project = nn.Linear(width, width)
        self.gates = nn.Parameter(torch.zeros(len(levels)))

    def forward(self, scores: Tensor, nodes: Tensor) -> Tensor:
        reads = (self.flow(scores)[:, None] * self.levels) @ nodes  # [batch, level, width]
        return reads[:, -1] + (self.gates.sigmoid()[:, None] * self.project(reads).tanh()).sum(1)


class StopRead(nn.Module):
    """Mass may stop at any node. The context is the nodes, weighted by what stops there."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.flow = Flow(SLOTS)
        self.stop = nn.Linear(width, width)

    def forward(self, scores: Tensor, nodes: Tensor) -> Tensor:
        return (self.flow(scores)[:, None] @ nodes)[:, 0]


class Decoder(nn.Module):
    def __init__(self, vocabulary: int, width: int, hidden: int, read: str) -> None:
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.query = nn.Linear(hidden + width, width)
        self.read = StopRead(width) if read == "stop" else LevelRead(width)
        self.gru = nn.GRUCell(2 * width, hidden)
        self.head = nn.Linear(hidden + width, vocabulary)

    def start(self, nodes: Tensor, valid: Tensor) -> dict[str, Tensor]:
        """All that a decoding keeps from one piece to the next."""
        # The keys `[batch, inner node, move, width]` of going left and right, and their scores' bias.
        keys = nodes[:, 1:].unflatten(1, (-1, 2))
        bias = (~valid[:, 1:] * _BARRED).unflatten(1, (-1, 2))
        if isinstance(self.read, StopRead):
            keys = torch.cat([self.read.stop(nodes[:, : SLOTS - 1, None]), keys], 2)
            bias = F.pad(bias, (1, 0))
        return {
            "nodes": nodes,
            "keys": keys.flatten(1, 2) / nodes.shape[-1] ** 0.5,
            "bias": bias.to(keys),
            "hidden": nodes.new_zeros(len(nodes), self.gru.hidden_size),
        }

    def forward(self, ids: Tensor, state: dict[str, Tensor]) -> Tensor:
        features = []
        for piece in self.embed(ids).unbind(1):
            query = self.query(torch.cat([state["hidden"], piece], 1))
            scores = (query[:, None] @ state["keys"].mT).view_as(state["bias"]) + state["bias"]
            context = self.read(scores, state["nodes"])
            state["hidden"] = self.gru(torch.cat([piece, context], 1), state["hidden"])
            features.append(torch.cat([state["hidden"], context], 1))
        return self.head(torch.stack(features, 1))


class Translator(nn.Module):
    def __init__(self, options: "TreeHeap", vocabulary: int, bos: int, eos: int) -> None:
        super().__init__()
        self.encoder = fold.Encoder(vocabulary, options.width, options.learned_scale, options.cut)
        self.decoder = Decoder(vocabulary, options.width, options.hidden, options.read)
        self.decoder_start_token_id, self.eos_token_id = bos, eos
        native = "encoder.scale" if options.learned_scale else fold.NATIVE_SCALE
        self.probekit_defaults = {
            "fold_scale": {"site": "encoder.merge", "native": native},
            "kup_bypass": {"site": "encoder.kup"},
        }

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        decoder_input_ids: Tensor,
        depth: int = DEFAULT_DEPTH,
        cache: dict[str, Any] | None = None,
    ) -> Tensor:
        """Logits `[batch, position, vocabulary]`. Sources are padded on the right."""
        state = {} if cache is None else cache
        if not state:
            state |= self.decoder.start(*self.encoder(input_ids, attention_mask, depth))
        return self.decoder(decoder_input_ids, state)


class TreeHeap(pk.Architecture):
    """A small translator whose decoder sees the source only through a tree of folded slots.

    A stage chooses the slot budget with `inputs: {depth: 5}`, 6 or 7 (the default).
    """

    width: Annotated[int, Field(gt=0, multiple_of=2)] = 64
    """The width of the embeddings and of the tree's nodes."""
    hidden: PositiveInt = 96
    """The width of the decoder's GRU."""
    read: Literal["levels", "stop"] = "levels"
    """`levels`: all mass descends to the leaves, and every level is read. `stop`: mass may stop."""
    learned_scale: bool = False
    """Learn FOLD's scale for each depth, starting from the square root of one half."""
    cut: bool = False
    """Read only the start of a source that does not fit the tree. Default: refuse it."""

    def create(self, data: pk.Data) -> nn.Module:
        codec = None if data.tokenizer is None else kit.Codec.of(data.tokenizer)
        if codec is None or codec.bos is None or codec.eos is None:
            raise pk.InputError(
                "treeheap needs data whose tokenizer has a BOS and an EOS, such as "
                "`{use: parallel, path: pairs.tsv}` or `bilingual_grammar`."
            )
        return Translator(self, codec.size, codec.bos, codec.eos)

    def check_training(
        self, data: pk.Data, batch_size: int, accumulate: int, autocast: bool
    ) -> None:
        """Held-out sources are checked too, so that none is refused after the training."""
        if self.cut or data.tokenizer is None:
            return
        codec = kit.Codec.of(data.tokenizer)
        for split in data.splits.values():
            texts = split.column("text") if split.has("text") else []
            for index, ids in enumerate(codec.encode(texts)):
                if len(ids) > fold.capacity(DEFAULT_DEPTH):
                    raise fold.too_long(split.describe(index), len(ids), DEFAULT_DEPTH)

    def training(self) -> Mapping[str, Any]:
        # Only matrices decay: decay would pull a learned scale towards zero.
        optimizer = {"use": "adamw", "lr": 6e-3, "decay": "*"}
        cycle = {"warmup": 300, "warmup_from": 0.04, "schedule": "cosine"}
        batches = {"batch_size": 32, "clip": 1, "order": "shuffle"}
        return {"objective": "rotating_depth", "optimizers": [optimizer | cycle], **batches}


class RotatingDepth(pk.Objective):
    """Cross-entropy of the `reference`, at depths 5, 6 and 7 in turn, one for each step.

    A stage whose `inputs` give a depth trains at that depth alone.
    """

    def count_terms(self, cell: pk.Cell, batch: pk.Split) -> float:
        return sum(len(row.answers[0]) for row in cell.model.find_answers(batch, "reference"))

    def loss(self, cell: pk.Cell, batch: pk.Split) -> Tensor:
        depths = list(fold.PIECES_IN_A_SLOT)
        inputs = {"depth": depths[(cell.step or 0) % len(depths)], **cell.inputs}
        feed = cell.model.feed(batch, target="reference")
        assert feed.labels is not None
        logits = cell.model.logits(feed, **inputs)
        return F.cross_entropy(logits.flatten(0, 1).float(), feed.labels.flatten())
