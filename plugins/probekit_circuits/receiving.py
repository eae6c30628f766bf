"""What each receiver of a circuit reads: the stream, plus the differences along its cut edges."""

import torch
import torch.nn.functional as F
from torch import Tensor

import probekit as pk
from probekit_circuits.differences import Differences
from probekit_circuits.graph import Graph
from probekit_circuits.pairs import Paired
from probekit_circuits.scratch import Scratch

_FEW = 0.11  # with a larger share of the edges kept, a dense product is faster


class Receiving:
    def __init__(self, graph: Graph, pairs: Paired, cut: Tensor) -> None:
        """`cut` is `[receiver, sender]`, and 1 where an edge is cut."""
        self._graph, self._cut = graph, cut
        self._few = cut.sum() >= (1 - _FEW) * graph.edges.sum()
        self._differences, self._scratch = Differences(graph, pairs, with_graph=True), Scratch()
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
        if self._few and one_stream and not torch.is_grad_enabled():
            received = self._but_kept(x, context.site, moved)
        else:
            received = self._all_cut(x, context.site, moved)
        if context.site == next(reversed(self._graph.receiving)) and not torch.is_grad_enabled():
            self._differences.release()
            self._scratch.release()
        return received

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
        sums = F.embedding_bag(
            senders.to(moved.device),
            moved.flatten(1),
            starts.to(moved.device),
            mode="sum",
            per_sample_weights=weights[receivers, senders].to(moved),
        )
        return sums.view(-1, *moved.shape[1:]).movedim(0, 2).view(x.shape).to(x.device)

    def _all_cut(self, x: Tensor, site: str, moved: Tensor) -> Tensor:
        """Receivers that the same senders feed, as a block's q, k and v, share one product."""
        if site not in self._waiting:
            feeding = self._graph.receiving[site].feeding
            alike = {
                name: receivers.columns
                for name, receivers in self._graph.receiving.items()
                if receivers.feeding == feeding
            }
            start, stop = min(c.start for c in alike.values()), max(c.stop for c in alike.values())
            by_token = moved[:feeding].flatten(1, 2).transpose(0, 1)
            cut = self._cut[start:stop, :feeding].to(moved).expand(len(by_token), -1, -1)
            out = self._scratch.shaped(moved, *cut.shape[:2], moved.shape[-1])
            added = cut @ by_token if torch.is_grad_enabled() else torch.bmm(cut, by_token, out=out)
            self._waiting = {
                s: added[:, c.start - start : c.stop - start] for s, c in alike.items()
            }
        return self._waiting.pop(site).view(x.shape).to(x.device) + x
