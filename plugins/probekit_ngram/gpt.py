"""The study's model: a pre-LayerNorm GPT that also reads hashed n-gram tables."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import psutil
import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveInt, model_validator
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_ngram.tables import Gate, TableOptions, intervention_defaults

Inject = Literal["input", "v", "y"]
Read = Callable[[Tensor], Tensor]
"""From the normalised attention input to what is added, `[batch, position, head, head width]`."""
GATE_CHANNELS = 32
GIB = 1 << 30


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, v: Read | None = None, y: Read | None = None) -> Tensor:
        # Each is [batch, position, head, head width].
        queries, keys, values = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        if v is not None:
            values = values + v(x).to(values.dtype)
        result = F.scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), is_causal=True
        ).transpose(1, 2)
        if y is not None:
            result = result + y(x).to(result.dtype)
        return self.out(result.flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attn_norm, self.attn = nn.LayerNorm(width), Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        hidden = 4 * width
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))

    def forward(self, x: Tensor, **reads: Read) -> Tensor:
        x = x + self.attn(self.attn_norm(x), **reads)
        return x + self.mlp(self.mlp_norm(x))


class Memory(nn.Module):
    """The table group: the tables, and for `v` and `y` their gates."""

    def __init__(self, tables: nn.ModuleDict, width: int, heads: int, gated: bool) -> None:
        super().__init__()
        self.tables, self.gates = tables, nn.ModuleDict()
        self.channels = min(GATE_CHANNELS, width // max(1, len(tables)))
        if gated:
            self.gates.update({order: Gate(self.channels, heads) for order in tables})

    def gated(self, vectors: Sequence[Tensor], h: Tensor) -> Tensor:
        slices = h.split(self.channels, -1)
        parts = []
        for gate, vector, part in zip(self.gates.values(), vectors, slices, strict=False):
            opening = gate(part)
            parts.append(opening[..., None] * vector.unflatten(-1, (opening.shape[-1], -1)))
        return sum(parts[1:], parts[0])


class GPT(nn.Module):
    """Token ids `[batch, position]` to logits `[batch, position, vocabulary]`."""

    def __init__(self, options: "NgramGPT", data: pk.Data) -> None:
        super().__init__()
        width, vocabulary = options.width, _vocabulary(data)
        self.inject, self.block = options.inject, options.block
        self.context_length = options.context or _row_length(data)
        self.embed = nn.Embedding(vocabulary, width)
        self.position = nn.Embedding(self.context_length, width)
        self.blocks = nn.ModuleList(Block(width, options.heads) for _ in range(options.layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                residual = name.endswith(("attn.out.weight", "mlp.2.weight"))
                shrink = (2 * options.layers) ** 0.5 if residual else 1
                nn.init.normal_(parameter, std=0.02 / shrink)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)
        # Drawn last, so that a seed gives the same backbone with any tables or none.
        tables = options.tables(width, data)
        self.memory = Memory(tables, width, options.heads, gated=self.inject != "input")
        if tables:
            hashed = not options.collision_free
            self.probekit_defaults = intervention_defaults("memory", "memory.tables.*", hashed)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids) + self.position.weight[: ids.shape[1]]
        vectors = [table(ids) for table in self.memory.tables.values()]
        reads: dict[int, dict[str, Read]] = {}
        if self.inject == "input":
            x = sum(vectors, x)
        elif vectors:
            reads[self.block] = {self.inject: partial(self.memory.gated, vectors)}
        for index, block in enumerate(self.blocks):
            x = block(x, **reads.get(index, {}))
        return self.head(self.norm(x))


class Footprint(NamedTuple):
    """Bytes, for float32 weights, AdamW on the backbone and `table_rmsprop` on the tables."""

    backbone: int
    tables: int
    activations: int

    @property
    def total(self) -> int:
        return self.backbone + self.tables + self.activations


class NgramGPT(TableOptions, pk.Architecture):
    """A GPT with hashed n-gram tables. The defaults, also of its training, suit a laptop.

    The table group is `memory`, and the vector of order 2 is the site `memory.tables.2`.
    """

    layers: PositiveInt = 2
    """How many blocks it has."""
    heads: PositiveInt = 2
    """Attention heads in each block."""
    width: PositiveInt = 64
    """The width of the residual stream."""
    context: PositiveInt | None = None
    """The most tokens that it reads. Default: the corpus's row length."""
    inject: Inject = "input"
    """Where rows are added: to the embedding, or, gated, to one block's values (`v`) or to its
    attention result before the output projection (`y`)."""
    block: NonNegativeInt = 1
    """The block that `v` and `y` add to, counted from 0."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"a width of {self.width} cannot be split over {self.heads} heads")
        if self.inject != "input" and self.block >= self.layers:
            raise ValueError(f"block must be below {self.layers}, the number of layers")
        return self

    def create(self, data: pk.Data) -> nn.Module:
        return GPT(self, data)

    def part_counts(self) -> dict[str, int]:
        return {"blocks": self.layers, "heads": self.heads}

    def footprint(
        self, data: pk.Data, batch_size: int, accumulate: int, autocast: bool
    ) -> Footprint:
        with torch.device("meta"):
            model = GPT(self, data)
        backbone = (p for name, p in model.named_parameters() if not name.startswith("memory."))
        tables = [table.shape for table in model.memory.tables.parameters()]
        step_tokens = min(batch_size, len(data.split("train"))) * model.context_length
        # A block keeps two float32 inputs of its norms, and 14 widths in the working precision.
        # The loss has the logits, their log-softmax, and a gradient of each.
        working = 2 if autocast else 4
        token = self.layers * self.width * (8 + 14 * working) + 16 * self.width
        token += _vocabulary(data) * (8 + working)
        # Each table has weights, v and a sparse gradient. One at a time has three working copies.
        read = [4 * min(rows, step_tokens) * row_width for rows, row_width in tables]
        held = sum((8 * rows + 4 * step_tokens) * row_width for rows, row_width in tables)
        return Footprint(
            backbone=16 * sum(parameter.numel() for parameter in backbone),
            tables=held + 3 * max(read, default=0),
            activations=token * math.ceil(step_tokens / accumulate),
        )

    def check_training(
        self, data: pk.Data, batch_size: int, accumulate: int, autocast: bool
    ) -> None:
        needed = self.footprint(data, batch_size, accumulate, autocast)
        device = torch.device(self.device)
        if device.type == "cuda":
            idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
            free = torch.cuda.mem_get_info(device)[0] + idle
        else:
            free = psutil.virtual_memory().available
        if needed.total > free:
            raise pk.InputError(
                f"Training needs about {needed.total / GIB:.1f} GiB, and {device} has "
                f"{free / GIB:.1f} GiB free: {needed.tables / GIB:.1f} for the tables, "
                f"{needed.backbone / GIB:.1f} for the backbone, {needed.activations / GIB:.1f} for "
                "activations. A larger `accumulate` shrinks the activations and gives the same "
                "result. Fewer `rows` or a smaller `row_width` shrink the tables."
            )

    def training(self) -> Mapping[str, Any]:
        tables = {"use": "table_rmsprop", "parameters": "memory", "optional": True, "warmup": 20}
        backbone = {"use": "adamw", "lr": 3e-3, "betas": [0.8, 0.95], "warmup": 20}
        decay = {"weight_decay": 0.1, "decay": "blocks"}
        return {"batch_size": 32, "optimizers": [tables, backbone | decay]}


def _vocabulary(data: pk.Data) -> int:
    if data.vocab_size is None:
        raise pk.InputError(
            "ngram_gpt takes its vocabulary from the data, and this data has no tokenizer. "
            "Use a corpus, such as {use: text, path: ...}, or pk.Data(..., vocab_size=...)."
        )
    return data.vocab_size


def _row_length(data: pk.Data) -> int:
    split = data.split("train")
    if not isinstance(split, kit.TokenRows):
        raise pk.InputError("ngram_gpt needs `context` when its data is not a corpus.")
    return split.length
