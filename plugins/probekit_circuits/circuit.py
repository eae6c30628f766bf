"""Running the model with only some of its edges."""

from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_circuits.edges import names_in, ranking
from probekit_circuits.graph import Graph, check_graph
from probekit_circuits.names import Receiver, Sender
from probekit_circuits.pairs import Paired
from probekit_circuits.receiving import Receiving


def _split(edge: Any) -> Any:
    if not isinstance(edge, str):
        return edge
    if edge.count("->") != 1:
        raise ValueError(f'write an edge as "a9.h9->logits", not "{edge}"')
    return [name.strip() for name in edge.split("->")]


Edge = Annotated[tuple[Sender, Receiver], BeforeValidator(_split)]


class Circuit(Paired, pk.Intervention):
    """Keep some edges, and let every other one carry its sender's output on the source.

    With no edges the model gives the source's logits, and with all of them the text's. Only the
    prompt is affected: tokens after it pass through the whole model.
    """

    memory_per_token: ClassVar = 16

    scores: pk.ArtifactSource | None = None
    """The artifact of `edge_attribution`."""
    top: NonNegativeInt | None = None
    """How many of the best edges to keep."""
    share: Annotated[float, Field(ge=0, le=1)] | None = None
    """In place of `top`: what part of all edges to keep, rounded down."""
    rank: Literal["absolute", "helpful"] = "absolute"
    """`absolute`: the largest in size first. `helpful`: the most negative first, whose loss lowers the
    metric most."""
    edges: pk.Many[Edge] | None = None
    """In place of `scores`: the edges themselves, such as `a9.h9->logits` or `a8.h6->a9.h9<q>`."""
    random: NonNegativeInt | None = None
    """The control: as many edges, drawn at random by the draw of this number."""

    @model_validator(mode="after")
    def _one_choice(self) -> Self:
        if [self.top, self.share, self.edges].count(None) != 2:
            raise ValueError("give one of `top`, `share` and `edges`")
        if self.edges is not None and self.scores is not None:
            raise ValueError("give `scores` or `edges`, not both")
        by_score = self.edges is None and self.random is None and (self.top or self.share)
        if by_score and self.scores is None:
            raise ValueError("`top` and `share` choose by `scores`, so give those")
        return self

    def unused_options(self) -> dict[str, str]:
        if self.random is not None:
            return {"rank": "the edges are drawn at random"}
        return {"rank": "there are no `scores`"} if self.scores is None else {}

    def check(self, model: pk.Model, data: pk.Data) -> None:
        check_graph(model)
        if data.splits:
            self.check_pairs(model, data.split())

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> Tensor:
        """`[receiver, sender]`: 1 where an edge is cut."""
        graph = Graph.of(model)
        every = graph.edges.nonzero()
        count = self.top if self.share is None else int(self.share * len(every) + 1e-6)
        kept = every[:0]
        if self.edges is not None:
            kept = torch.tensor([_find(graph, *edge) for edge in dict.fromkeys(self.edges)])
            count = len(kept)
        if self.random is not None:
            kept = every[torch.randperm(len(every), generator=kit.nth_draw(generator, self.random))]
        elif self.scores is not None:
            artifact = self.scores.load(model)
            if names_in(artifact) != (graph.senders, graph.receivers):
                raise pk.InputError("The `scores` are those of a model with other heads or layers.")
            kept = ranking(artifact, self.rank == "helpful")
        cut = graph.edges.clone()
        cut[tuple(kept[:count].view(-1, 2).long().T)] = False
        return cut.T.float()

    def attach(self, hooks: pk.Hooks) -> None:
        Receiving(Graph.of(hooks.model), self, hooks.built).attach(hooks)


def _find(graph: Graph, sender: str, receiver: str) -> tuple[int, int]:
    for name, known in ((sender, graph.senders), (receiver, graph.receivers)):
        if name not in known:
            raise pk.InputError(f'The model has no part "{name}". {kit.suggest(name, known)}')
    at = graph.senders.index(sender), graph.receivers.index(receiver)
    if not graph.edges[at]:
        raise pk.InputError(
            f"There is no edge {sender}->{receiver}: {sender} does not come before it."
        )
    return at
