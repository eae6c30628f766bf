"""Ways to get, from a window's leaves and a query, the state that the readout is shown.

Each takes leaves `[batch, 8, width]`, queries `[batch, n, width]` and `real` `[batch, 8]`, which
is false at padding.
"""

from collections.abc import Callable
from functools import partial

import torch
from einops import rearrange, repeat
from torch import Tensor, nn

from probekit_treeheap.heap import STOP, Flow, mlp
from probekit_treeheap.kernel.spans import LEAVES, NODES

HEADS = 4
Read = tuple[Tensor, Tensor | None]
"""The state, and from a reader that can copy a leaf's token its attention `[batch, n, 8]`."""


class Tree(nn.Module):
    """The states `[batch, 15, width]` of all nodes. One MLP makes every parent, without masks."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.parent = nn.Sequential(mlp(2 * width, hidden, width), nn.LayerNorm(width))

    def forward(self, leaves: Tensor) -> Tensor:
        levels = [leaves]
        while levels[0].shape[1] > 1:
            pairs = rearrange(levels[0], "batch (node two) width -> batch node (two width)", two=2)
            levels.insert(0, self.parent(pairs))
        return torch.cat(levels, 1)


class Kernel(nn.Module):
    """Scores stop, left and right from the query, a node's state and that node's address."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.address = nn.Embedding(NODES + 1, width)
        self.mlp = mlp(3 * width, hidden, 3)
        self.flow = Flow(LEAVES)

    def forward(self, query: Tensor, state: Tensor, node: Tensor) -> Tensor:
        return self.mlp(torch.cat(torch.broadcast_tensors(query, state, self.address(node)), -1))

    def inner_moves(self, query: Tensor, states: Tensor) -> Tensor:
        """`[batch, n, 7, 3]`: each query's scores at each inner node."""
        inner = torch.arange(1, LEAVES, device=query.device)
        return self(query[:, :, None], states[:, None, : LEAVES - 1], inner)

    def walk(self, query: Tensor, states: Tensor) -> Tensor:
        """The node `[batch, n]` at which a walk by the best moves ends."""
        best = self.inner_moves(query, states).argmax(-1)
        node = torch.ones_like(best[..., 0])
        for _ in range(LEAVES.bit_length() - 1):
            move = best.gather(-1, node[..., None] - 1)[..., 0]
            node = node.where(move == STOP, 2 * node + move - 1)
        return node


class Root(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.tree = Tree(width, hidden)

    def forward(self, leaves: Tensor, query: Tensor, real: Tensor) -> Read:
        return self.tree(leaves)[:, :1].expand_as(query), None


class Flat(nn.Module):
    """An MLP on all the leaves and the query."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.mlp = mlp((LEAVES + 1) * width, hidden, width)

    def forward(self, leaves: Tensor, query: Tensor, real: Tensor) -> Read:
        window = repeat(leaves, "batch leaf width -> batch n (leaf width)", n=query.shape[1])
        return self.mlp(torch.cat([window, query], -1)), None


class Pointer(nn.Module):
    """The query attends over the leaves, whose keys and values an MLP makes."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.mlp = mlp(width, hidden, 2 * width)

    def forward(self, leaves: Tensor, query: Tensor, real: Tensor) -> Read:
        keys, values = self.mlp(leaves).chunk(2, -1)
        scores = query @ keys.mT / query.shape[-1] ** 0.5
        attention = scores.where(real[:, None], -torch.inf).softmax(-1)
        return attention @ values, attention


class Transformer(nn.Module):
    """Two layers over the query and the leaves, read at the query."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        layer = partial(nn.TransformerEncoderLayer, batch_first=True, norm_first=True)
        self.layers = nn.ModuleList(layer(width, HEADS, hidden, 0, "gelu") for _ in range(2))

    def forward(self, leaves: Tensor, query: Tensor, real: Tensor) -> Read:
        n = query.shape[1]
        x = torch.cat([query.flatten(0, 1)[:, None], leaves.repeat_interleave(n, 0)], 1)
        padding = nn.functional.pad(~real, (1, 0)).repeat_interleave(n, 0)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=padding)
        return x[:, 0].view_as(query), None


MATCHED = {"flat": Flat, "pointer": Pointer, "transformer": Transformer}


def matched(reader: Callable[[int, int], nn.Module], width: int, hidden: int) -> nn.Module:
    """The reader, with the hidden width that brings it nearest to the size of tree and kernel."""

    def size(kind: Callable[[int, int], nn.Module], hidden: int) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in kind(width, hidden).parameters())

    budget, least = size(Tree, hidden) + size(Kernel, hidden), size(reader, 1)
    return reader(width, max(1, 1 + round((budget - least) / (size(reader, 2) - least))))
