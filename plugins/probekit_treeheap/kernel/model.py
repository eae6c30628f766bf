"""A window, a reader, and the readout that answers what a queried node holds."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import probekit as pk
from probekit_treeheap.heap import mlp, route
from probekit_treeheap.kernel import readers
from probekit_treeheap.kernel.spans import LEAVES, NODES, TOKENS, Target

_LONGEST_ROUTE = LEAVES.bit_length()
_NO_MOVE = -100


class Answer(NamedTuple):
    logits: Tensor
    """`[batch, n, 513 + buckets]`. With the target `phrase`, the last part is a vector."""
    reached: Tensor | None = None
    """`[batch, n]`: where a hard read ended."""
    route_loss: Tensor | None = None
    """When the true node is read: the cross-entropy of the moves on the way to it."""


class WindowReader(nn.Module):
    """What the kernel and its baselines share: embeddings, the readout, and the phrase code."""

    def __init__(self, options: "ReadKernel") -> None:
        super().__init__()
        self.target, self.buckets, width = options.target, options.buckets, options.width
        self.token = nn.Embedding(TOKENS, width)
        self.position = nn.Embedding(LEAVES, width)
        self.query = nn.Embedding(NODES + 1, width)
        self.readout = mlp(2 * width, options.hidden, TOKENS + options.buckets)
        if self.target == "phrase":
            self.token_code = nn.Buffer(F.pad(torch.randn(TOKENS - 1, self.buckets), (0, 0, 1, 0)))
            self.place_code = nn.Buffer(torch.randn(LEAVES, self.buckets).sign())

    def embed(self, tokens: Tensor, nodes: Tensor) -> tuple[Tensor, Tensor]:
        return self.token(tokens) + self.position.weight, self.query(nodes)

    def answer(self, state: Tensor, query: Tensor) -> Tensor:
        return self.readout(torch.cat([state, query], -1))

    def phrases(self, under: Tensor) -> Tensor:
        """A fixed random unit vector for each span `[..., 8]`, which depends on its order."""
        return F.normalize((self.token_code[under] * self.place_code).sum(-2), dim=-1)


class KernelReader(WindowReader):
    def __init__(self, options: "ReadKernel") -> None:
        super().__init__(options)
        self.tree = readers.Tree(options.width, options.hidden)
        self.kernel = readers.Kernel(options.width, options.hidden)
        # Row i: the nodes on the way to node i, and the move at each.
        routes = [route(max(node, 1)) for node in range(NODES + 1)]
        moves = [steps + [_NO_MOVE] * (_LONGEST_ROUTE - len(steps)) for steps in routes]
        ways = [
            [node >> max(len(steps) - 1 - step, 0) for step in range(_LONGEST_ROUTE)]
            for node, steps in enumerate(routes)
        ]
        self.moves = nn.Buffer(torch.tensor(moves), persistent=False)
        self.ways = nn.Buffer(torch.tensor(ways), persistent=False)

    def forward(self, tokens: Tensor, nodes: Tensor, read: str = "hard") -> Answer:
        """Ask windows `[batch, 8]` for nodes `[batch, n]`. `read` is `hard`, `soft` or `target`."""
        leaves, query = self.embed(tokens, nodes)
        states = self.tree(leaves)
        rows = torch.arange(len(tokens), device=tokens.device)[:, None]
        if read == "soft":
            mass = self.kernel.flow(self.kernel.inner_moves(query, states))
            return Answer(self.answer(mass @ states, query))
        if read == "hard":
            reached = self.kernel.walk(query, states)
            return Answer(self.answer(states[rows, reached - 1], query), reached)
        way = self.ways[nodes]
        scores = self.kernel(query[:, :, None], states[rows[..., None], way - 1], way)
        loss = F.cross_entropy(scores.flatten(0, 2).float(), self.moves[nodes].flatten())
        return Answer(self.answer(states[rows, nodes - 1], query), route_loss=loss)


class BaselineReader(WindowReader):
    def __init__(self, options: "ReadKernel") -> None:
        super().__init__(options)
        kind, sizes = readers.MATCHED.get(options.reader), (options.width, options.hidden)
        self.reader = readers.matched(kind, *sizes) if kind else readers.Root(*sizes)
        if options.reader == "pointer":
            self.copy = nn.Linear(options.width, 1)

    def forward(self, tokens: Tensor, nodes: Tensor, read: str = "hard") -> Answer:
        """A baseline has one way to read, so `read` changes nothing."""
        leaves, query = self.embed(tokens, nodes)
        state, attention = self.reader(leaves, query, tokens > 0)
        logits = self.answer(state, query)
        if attention is None:
            return Answer(logits)
        # The pointer mixes the readout's distribution with a copy of the token that it attends to.
        labels = TOKENS if self.target == "phrase" else logits.shape[-1]
        copied = attention @ F.one_hot(tokens, labels).to(attention)
        mixed = logits[..., :labels].softmax(-1).lerp(copied, self.copy(query).sigmoid())
        return Answer(torch.cat([(mixed + 1e-12).log(), logits[..., labels:]], -1))


class ReadKernel(pk.Architecture):
    """A tree over a window of 8 tokens that is asked what one node holds. Its data is `heap_windows`."""

    reader: Literal["kernel", "root", "flat", "pointer", "transformer"] = "kernel"
    """`kernel` walks to the node and `root` reads the root. The others have no tree, and are
    matched to the kernel's size: an MLP, attention that can copy a token, and two Transformer layers."""
    target: Target = "ordered"
    """What an inner node must tell of its span: a checksum with or without order (`ordered`, `bag`),
    its `length`, its `first` or `last` token, or a `phrase` vector that finds it among the batch's."""
    buckets: Annotated[int, Field(ge=LEAVES)] = 128
    """The modulus of the checksums, and the width of the phrase vector."""
    width: Annotated[int, Field(gt=0, multiple_of=readers.HEADS)] = 128
    """The width of the embeddings and of each node's state."""
    hidden: PositiveInt = 256
    """The hidden width of the MLPs."""

    def create(self, data: pk.Data) -> nn.Module:
        return KernelReader(self) if self.reader == "kernel" else BaselineReader(self)

    def training(self) -> Mapping[str, Any]:
        batches = {"batch_size": 128, "clip": 1, "order": "shuffle"}
        return {"objective": "node_read", "optimizers": [{"use": "adamw", "lr": 3e-3}], **batches}
