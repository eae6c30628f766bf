"""Growing a circuit backward from the logits, as in Hanna et al. (arXiv:2403.17806)."""

import heapq
from collections import defaultdict

import torch
from torch import Tensor

from probekit_circuits.graph import Graph
from probekit_circuits.names import Part


def grown(graph: Graph, ranking: Tensor, count: int) -> Tensor:
    """`[count, 2]` out of `ranking`, which has each edge's sender and receiver, the best first.

    Each is the best that is left of the edges into a part that is reached, and reaches its sender.
    """
    ranks = torch.zeros(graph.edges.shape, dtype=torch.long)
    ranks[ranking[:, 0], ranking[:, 1]] = torch.arange(len(ranking))
    inputs, senders = _inputs(graph), ranking[:, 0].tolist()
    reached: set[int] = set()
    candidates: list[int] = []
    kept: list[int] = []

    def reach(part: str) -> None:
        for receiver in set(inputs[part]) - reached:
            reached.add(receiver)
            for rank in ranks[:, receiver][graph.edges[:, receiver]].tolist():
                heapq.heappush(candidates, rank)

    reach("logits")
    while candidates and len(kept) < count:
        kept.append(heapq.heappop(candidates))
        reach(graph.senders[senders[kept[-1]]])
    return ranking[kept]


def _inputs(graph: Graph) -> dict[str, list[int]]:
    """For each part, the numbers of its receivers. Neighbouring heads may share a key and a value."""
    inputs: dict[str, list[int]] = defaultdict(list)
    heads: dict[int, list[str]] = defaultdict(list)
    for name in graph.senders:
        if (part := Part.of(name)).kind == "head":
            heads[part.layer].append(name)
    for columns, _ in graph.receiving.values():
        first = graph.receivers[columns.start]
        part = Part.of(first)
        readers = heads[part.layer] if part.kind == "head" else [first]
        for number, name in enumerate(readers):
            group = number * (columns.stop - columns.start) // len(readers)
            inputs[name].append(columns.start + group)
    return inputs
