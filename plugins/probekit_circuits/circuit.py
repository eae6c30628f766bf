"""Running the model with only some of its edges."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_circuits.differences import Differences, averaged_sites
from probekit_circuits.edges import names_in, ranking
from probekit_circuits.graph import Graph, check_graph
from probekit_circuits.growing import grown
from probekit_circuits.names import Receiver, Sender
from probekit_circuits.replacing import Means, Replacing
from probekit_circuits.scratch import Scratch

_FEW = 0.11  # with a larger share of the edges kept, a dense product is faster
_ROUNDING = 8  # of a long sum, in units of the dtype's precision times the sizes of its terms


def edges_in(share: Any, total: Any) -> Any:
    """How many edges a share is, rounded down. It takes numbers or columns of them."""
    return (share * total + 1e-6) // 1


def _split(edge: Any) -> Any:
    if not isinstance(edge, str):
        return edge
    if edge.count("->") != 1:
        raise ValueError(f'write an edge as "a9.h9->logits", not "{edge}"')
    return [name.strip() for name in edge.split("->")]


Edge = Annotated[tuple[Sender, Receiver], BeforeValidator(_split)]


class _Built(NamedTuple):
    cut: Tensor
    """`[receiver, sender]`: 1 where an edge is cut."""
    means: Means | None


class Circuit(Replacing, pk.Intervention):
    """Keep some edges, and let every other one carry its sender's output on the source.

    With no edges the model gives the source's logits, and with all of them the text's. With `method`,
    the other edges carry zeros or their sender's mean. Only the prompt is affected: tokens after it
    pass through the whole model.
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
    grow: bool = False
    """Start at `logits`, and each time keep the best edge into a part that is already reached. So
    every kept edge leads to the logits. With `random`, the control is grown too."""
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
        if self.edges is not None and self.grow and self.random is None:
            raise ValueError("`grow` chooses the edges, so give `scores` in place of `edges`")
        by_score = self.edges is None and self.random is None and (self.top or self.share)
        if by_score and self.scores is None:
            raise ValueError("`top` and `share` choose by `scores`, so give those")
        return self

    def unused_options(self) -> dict[str, str]:
        unused = super().unused_options()
        if self.random is not None:
            unused["rank"] = "the edges are drawn at random"
        elif self.scores is None:
            unused["rank"] = "there are no `scores`"
        return unused

    def fitted_on(self, data: pk.Data) -> Sequence[pk.Split]:
        return []  # a mean knows no label, and `scores` say what they were fitted on

    def check(self, model: pk.Model, data: pk.Data) -> None:
        check_graph(model)
        if data.splits:
            self.check_pairs(model, data.split())
        if self.method:
            self.ablation(["blocks.0.hook_resid_pre"]).check(model, data)

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> _Built:
        graph = Graph.of(model)
        every = graph.edges.nonzero()
        count = self.top if self.share is None else int(edges_in(self.share, len(every)))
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
        if self.grow and count:
            kept = grown(graph, kept, count)
        cut = graph.edges.clone()
        cut[tuple(kept[:count].view(-1, 2).long().T)] = False
        return _Built(cut.T.float(), self.means(model, data, generator, averaged_sites(graph)))

    def attach(self, hooks: pk.Hooks) -> None:
        _Receiving(Graph.of(hooks.model), self, hooks.built).attach(hooks)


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


class _Receiving:
    """What each receiver reads: the stream, plus the differences along its cut edges."""

    def __init__(self, graph: Graph, options: Replacing, built: _Built) -> None:
        self._graph, self._cut, self._zeros = graph, built.cut, options.method == "zero"
        self._few = built.cut.sum() >= (1 - _FEW) * graph.edges.sum()
        self._differences = Differences(graph, options, built.means, with_graph=True)
        self._scratch = Scratch()
        self._waiting: dict[str, Tensor] = {}
        self._total: Tensor | int = 0
        self._summed = 0
        """How many senders' differences are in the total."""

    def attach(self, hooks: pk.Hooks) -> None:
        self._differences.attach(hooks)
        hooks.observe("blocks.0.hook_resid_pre", self._begin)
        hooks.edit(list(self._graph.receiving), self._edit, copies=False)

    def _begin(self, x: Tensor, context: pk.Context) -> None:
        self._waiting, self._total, self._summed = {}, 0, 0

    def _edit(self, x: Tensor, context: pk.Context) -> Tensor:
        if (moved := self._differences.values) is None:
            return x
        one_stream = x.ndim == 3 or x.stride(2) == 0  # no other edit has told the heads apart
        if self._zeros:
            received = self._only_kept(x, context.site, moved)
        elif self._few and one_stream and not torch.is_grad_enabled():
            received = self._but_kept(x, context.site, moved)
        else:
            received = self._all_cut(x, context.site, moved)
        if context.site == next(reversed(self._graph.receiving)) and not torch.is_grad_enabled():
            self._differences.release()
            self._scratch.release()
        return received

    def _only_kept(self, x: Tensor, site: str, moved: Tensor) -> Tensor:
        """The kept senders' outputs, plus what no sender wrote: biases, and edits of the stream.

        Without those, the stream minus its senders is only rounding, which the receiver's norm would
        scale up to a signal. So that is taken for the zero that it stands for.
        """
        if x.dtype != moved.dtype or torch.is_autocast_enabled(x.device.type):
            raise pk.InputError(
                "A circuit with `method: zero` takes nearly all of the stream away, and in half "
                "precision much of the rest is rounding. Use `dtype: float32`, or `method: mean`."
            )
        columns, feeding = self._graph.receiving[site]
        senders = moved[:feeding]
        rest = x.reshape(*x.shape[:2], -1, x.shape[-1]).to(moved.device)
        rest = rest + senders.sum(0)[:, :, None]
        sizes = senders.detach().norm(dim=-1).sum(0)[:, :, None, None]
        rounding = _ROUNDING * torch.finfo(x.dtype).eps * sizes
        rest = rest - rest.detach() * (rest.detach().norm(dim=-1, keepdim=True) <= rounding)
        kept = (1 - self._cut[columns, :feeding]).to(moved)
        return (rest - torch.einsum("rs,sbpw->bprw", kept, senders)).reshape(x.shape).to(x.device)

    def _but_kept(self, x: Tensor, site: str, moved: Tensor) -> Tensor:
        """The stream with every edge cut, minus the differences along those that are kept.

        That stream is put into the spare row of `moved`, so that one sum of rows gives each receiver.
        """
        columns, feeding = self._graph.receiving[site]
        if feeding > self._summed:
            self._total = self._total + moved[self._summed : feeding].sum(0)
            self._summed = feeding
        moved[-1] = (x if x.ndim == 3 else x[:, :, 0]).to(moved.device) + self._total
        weights = F.pad(self._cut[columns, :feeding] - 1, (0, len(moved) - feeding))
        weights[:, -1] = 1
        receivers, senders = weights.nonzero().T
        starts = torch.searchsorted(receivers.contiguous(), torch.arange(len(weights)))
        bags = senders.to(moved.device), moved.flatten(1), starts.to(moved.device)
        factors = weights[receivers, senders].to(moved)
        sums = F.embedding_bag(*bags, mode="sum", per_sample_weights=factors)
        return sums.view(-1, *moved.shape[1:]).movedim(0, 2).view(x.shape).to(x.device)

    def _all_cut(self, x: Tensor, site: str, moved: Tensor) -> Tensor:
        """Receivers that the same senders feed, as a block's q, k and v, share one product."""
        if site not in self._waiting:
            receiving = self._graph.receiving
            feeding = receiving[site].feeding
            alike = {name: at.columns for name, at in receiving.items() if at.feeding == feeding}
            start, stop = min(c.start for c in alike.values()), max(c.stop for c in alike.values())
            by_token = moved[:feeding].flatten(1, 2).transpose(0, 1)
            cut = self._cut[start:stop, :feeding].to(moved).expand(len(by_token), -1, -1)
            out = self._scratch.shaped(moved, *cut.shape[:2], moved.shape[-1])
            added = cut @ by_token if torch.is_grad_enabled() else torch.bmm(cut, by_token, out=out)
            self._waiting = {
                s: added[:, c.start - start : c.stop - start] for s, c in alike.items()
            }
        return self._waiting.pop(site).view(x.shape).to(x.device) + x
