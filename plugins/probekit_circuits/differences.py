"""For each sender, what replaces its output, minus its output in this pass."""

from functools import partial

import torch
from torch import Tensor

import probekit as pk
from probekit_circuits.graph import Graph, Shares, unchanged
from probekit_circuits.pairs import wide
from probekit_circuits.replacing import Means, Replacing
from probekit_circuits.scratch import Scratch


def averaged_sites(graph: Graph) -> list[str]:
    """Where the senders' means are taken. Those of heads are far smaller before the projection."""
    return [_before_projection(site) for site in graph.sending]


def _before_projection(site: str) -> str:
    return site.replace("hook_result", "hook_z")


class Differences:
    def __init__(
        self, graph: Graph, options: Replacing, means: Means | None, with_graph: bool
    ) -> None:
        """`with_graph` lets gradients flow through them."""
        self._graph, self._options, self._means = graph, options, means
        self._with_graph = with_graph
        self.values: Tensor | None = None
        """`[sender, batch, position, width]`, filled as the pass goes, and zero outside the prompts.
        A last row is spare. None in a step of decoding that holds no token of a prompt."""
        self._scratch = Scratch()
        self._prompt: Tensor | None = None

    def attach(self, hooks: pk.Hooks) -> None:
        self._model = hooks.model
        followed, edited = [], hooks.edited(list(self._graph.sending))
        for site, (rows, shares) in self._graph.sending.items():
            of_heads = site.endswith("hook_result")
            if of_heads:
                followed.append(site.replace("attn.hook_result", "hook_attn_out"))
            # The projection is linear, so it need only be applied to the difference.
            linear = of_heads and shares is unchanged and site not in edited
            if linear:
                followed.append(site)
                site = _before_projection(site)
                shares = partial(hooks.model.head_results, site)
            hooks.observe(site, partial(self._note, rows, shares, linear), replayed=True)
        hooks.observe("blocks.0.hook_resid_pre", lambda x, _: _require_unedited(hooks, followed))

    def release(self) -> None:
        self.values = None
        self._scratch.release()

    def _note(
        self, rows: slice, shares: Shares, linear: bool, x: Tensor, context: pk.Context
    ) -> None:
        if rows.start == 0:
            self._begin(x, context)
        if self.values is None:
            return
        with torch.set_grad_enabled(self._with_graph and torch.is_grad_enabled()):
            source = self._replacement(x, context)
            moved = shares(source - x) if linear else wide(shares(source)) - wide(shares(x))
        self.values[rows] = moved.movedim(2, 0) if moved.ndim == 4 else moved
        if self._prompt is not None:
            self.values[rows].masked_fill_(~self._prompt, 0)

    def _replacement(self, x: Tensor, context: pk.Context) -> Tensor:
        if self._options.method is None:
            return self._options.on_source(context)
        if self._means is None:
            return torch.zeros_like(x)
        site = _before_projection(context.site)
        mean = self._means[context.trimmed][site].to(x)[None, None]
        if site != context.site:
            mean = self._model.head_results(site, mean)
        return mean.expand_as(x)

    def _begin(self, x: Tensor, context: pk.Context) -> None:
        prompt, self.values = context.chosen("prompt"), None
        self._prompt = None if prompt.all() else prompt[..., None].to(x.device)
        if prompt.any():
            self.values = self._scratch.shaped(wide(x), len(self._graph.senders) + 1, *x.shape)


def _require_unedited(hooks: pk.Hooks, sites: list[str]) -> None:
    if edited := hooks.edited(sites):
        raise pk.InputError(
            f'Edges leave from single heads, and cannot follow the edit of "{edited[0]}". Edit '
            "attn.hook_z there, or attn.hook_result in an intervention that is written earlier."
        )
