"""Path patching, as in Wang et al. (arXiv:2211.00593)."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_circuits.names import Part, Receiver, Sender, block_count, has_site
from probekit_circuits.pairs import Paired

_SENDING = {
    "input": "hook_resid_pre",
    "head": "attn.hook_z",
    "attention": "hook_attn_out",
    "mlp": "hook_mlp_out",
}
_RECEIVING = {"attention": "hook_attn_branch_in", "mlp": "hook_mlp_in"}
Held = dict[str, tuple[Tensor, Tensor | None]]
"""By site, `[batch, token, ...]` values, and where they apply if not everywhere."""


class PathPatch(Paired, pk.Intervention):
    """Patch only what gets from `sender` to `receiver` without passing through another head.

    In a pass of its own the sender takes its value on the source, every other head is held at its
    value on the text, and the MLPs recompute. What then reaches the receiver is patched in.
    """

    sender: Annotated[pk.Many[Sender], Field(min_length=1)]
    """Where the path starts: heads such as `a9.h9`, MLPs such as `m3`, or `input`."""
    receiver: Annotated[pk.Many[Receiver], Field(min_length=1)] = ("logits",)
    """Where it ends: `logits`, MLPs, or inputs of heads such as `a9.h9<q>`."""
    positions: Annotated[pk.Many[kit.Position], Field(min_length=1)] = ("prompt",)
    """The tokens of the prompt at which the sender takes the source's value."""

    @model_validator(mode="after")
    def _in_the_prompt(self) -> Self:
        if {"generated", "prefix"} & set(self.positions):
            raise ValueError("`source` has activations only for the positions of the prompt")
        return self

    def check(self, model: pk.Model, data: pk.Data) -> None:
        model.find_sites([*self._senders(), *self._receivers(model)])
        if data.splits:
            self.check_pairs(model, data.split())
            if named := [at for at in self.positions if isinstance(at, kit.Span)]:
                model.find_positions(data.split(), named)

    def _senders(self) -> dict[str, list[int]]:
        return _by_site(self.sender, lambda part: f"blocks.{part.layer}.{_SENDING[part.kind]}")

    def _receivers(self, model: pk.Model) -> dict[str, list[int]]:
        def site(part: Part) -> str:
            if part.kind == "logits":
                return f"blocks.{block_count(model) - 1}.hook_resid_post"
            if part.role == "q" and _has_gates(model, part.layer):
                return f"blocks.{part.layer}.hook_q_input"
            return f"blocks.{part.layer}.{_RECEIVING.get(part.kind, f'attn.hook_{part.role}')}"

        return _by_site(self.receiver, site)

    def attach(self, hooks: pk.Hooks) -> None:
        model, senders, held = hooks.model, self._senders(), Held()
        parts = [Part.of(name) for name in (*self.sender, *self.receiver) if name != "logits"]
        first = min(part.layer for part in parts)
        layers = range(first, block_count(model))
        watched = [*senders, *(site for layer in layers for site in _holding(model, layer))]
        hooks.observe(f"blocks.{first}.hook_resid_pre", lambda x, context: held.clear())
        hooks.observe(watched, partial(self._hold, senders, held))
        for site, heads in self._receivers(model).items():
            hooks.edit(site, partial(_arriving, model, held), "prompt", heads or None)

    def _hold(
        self, senders: dict[str, list[int]], held: Held, x: Tensor, context: pk.Context
    ) -> None:
        prompt = context.chosen("prompt")
        if not prompt.any():
            return
        if context.site not in senders:
            held[context.site] = _packed(context.donor(context.inputs)[0], prompt), None
            return
        chosen, values = context.chosen(self.positions).to(x.device), self.on_source(context)
        if context.site.endswith(("hook_resid_pre", "hook_mlp_out")):  # elsewhere it recomputes
            held[context.site] = _packed(values, prompt), _packed(chosen[..., None], prompt)
            return
        if wrong := [head for head in senders[context.site] if head >= x.shape[2]]:
            raise pk.InputError(
                f'"{context.site}" has heads 0 to {x.shape[2] - 1}, so no head {wrong[0]}.'
            )
        if numbers := senders[context.site]:
            heads = torch.tensor([head in numbers for head in range(x.shape[2])], device=x.device)
            chosen = chosen[..., None] & heads
        on_text = context.donor(context.inputs)[0]
        held[context.site] = _packed(values.where(chosen[..., None], on_text), prompt), None


def _has_gates(model: pk.Model, layer: int) -> bool:
    """Whether a head's query input feeds more than its query."""
    names = [f"blocks.{layer}.attn.hook_q", f"blocks.{layer}.hook_q_input"]
    if not all(has_site(model, name) for name in names):
        return False
    query, reading = (model.find_sites(name)[0] for name in names)
    return not reading.feeds_only(query)


def _holding(model: pk.Model, layer: int) -> list[str]:
    """The site that holds a layer's heads, if it has any."""
    for site in (f"blocks.{layer}.attn.hook_z", f"blocks.{layer}.hook_attn_out"):
        if has_site(model, site):
            return [site]
    if not has_site(model, f"blocks.{layer}.hook_mlp_out"):
        raise pk.InputError(f"Path patching holds every head, and none is known in blocks.{layer}.")
    return []


def _by_site(names: Iterable[str], site_of: Callable[[Part], str]) -> dict[str, list[int]]:
    """The heads at each site."""
    heads: dict[str, list[int]] = {}
    for part in map(Part.of, names):
        numbers = heads.setdefault(site_of(part), [])
        if part.head is not None:
            numbers.append(part.head)
    return heads


def _packed(x: Tensor, prompt: Tensor) -> Tensor:
    """With each row's prompt first, as a pass over the prompts alone has it."""
    slots = (~prompt).to(torch.uint8).argsort(dim=1, stable=True)[:, : int(prompt.sum(1).max())]
    return _at(x, slots)


def _at(x: Tensor, slots: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], slots.to(x.device)]


def _arriving(model: pk.Model, held: Held, x: Tensor, context: pk.Context) -> Tensor:
    site, prompts, keywords = context.site, context.inputs, context.keywords
    numbers = context.positions
    with model.unedited(), model.attaching("held_heads") as hooks:
        for held_site, (values, chosen) in held.items():
            hooks.edit(held_site, partial(_replaced, values, chosen))
        with model.capture(site) as seen:
            model.run_to(prompts, site, **keywords)
    return _at(seen[site], numbers.clamp(0, seen[site].shape[1] - 1))


def _replaced(values: Tensor, chosen: Tensor | None, x: Tensor, context: pk.Context) -> Tensor:
    return values if chosen is None else values.where(chosen, x)
