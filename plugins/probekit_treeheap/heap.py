"""A binary tree as an array heap, and mass that flows down it.

The root is node 1, and node i has the children 2i and 2i + 1. Along a tensor's node axis, node i
is at index i - 1, so the levels follow one another from the root down.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STOP = 0
"""The first of the three moves at a node. Left is 1 and right is 2."""


def route(node: int) -> list[int]:
    """The moves from the root: the binary digits of `node` after its leading 1, then stop."""
    return [1 + int(digit) for digit in f"{node:b}"[1:]] + [STOP]


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.GELU(), nn.Linear(hidden, outputs))


class Flow(nn.Module):
    """Sends a unit of mass from the root. A node gets the product of the shares along its path."""

    def __init__(self, leaves: int) -> None:
        super().__init__()
        self.leaves = leaves
        nodes = range(1, 2 * leaves)
        lines = [{node >> up for up in range(node.bit_length())} for node in nodes]
        paths = [[float(child in line) for line in lines] for child in nodes[1:]]
        self.paths = nn.Buffer(torch.tensor(paths), persistent=False)

    def forward(self, scores: Tensor) -> Tensor:
        """`[..., nodes]` mass from the scores of each inner node's moves.

        With two moves (left, right) it is the mass that passes through each node. With three
        (stop, left, right) it is the mass that ends there; none leaves a leaf.
        """
        shares = scores.log_softmax(-1)
        mass = shares[..., -2:].flatten(-2) @ self.paths
        if scores.shape[-1] == 3:
            mass = mass + F.pad(shares[..., STOP], (0, self.leaves))
        return mass.exp()
