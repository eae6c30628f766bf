"""The simplest interventions: scale a tensor, skip a module, hold parameters still."""

import re
from functools import partial
from typing import Annotated

from pydantic import Field
from torch import Tensor

import probekit as pk
from probekit import kit


class Scale(pk.Edit):
    """Multiply activations by `factor`."""

    factor: float
    """1 changes nothing, and 0 removes them."""

    @kit.tokenwise
    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        return x * self.factor


class Bypass(pk.Edit):
    """Skip a module: its output becomes its input.

    `site` is a module path, or a block's `hook_resid_post`. To remove a branch that is added to
    the residual stream, such as an MLP, `ablate` its output instead.
    """

    def check(self, model: pk.Model, data: pk.Data) -> None:
        super().check(model, data)
        for site in model.find_sites(kit.not_added(self.site)):
            _entrance(site.name)

    def attach(self, hooks: pk.Hooks) -> None:
        for site in hooks.model.find_sites(self.site):
            entered: list[Tensor] = []  # a stack, since a module may call itself
            hooks.observe(_entrance(site.name), partial(_keep, entered), replayed=True)
            hooks.edit(site.name, partial(_restore, entered), self.positions, self.heads)


def _entrance(site: str) -> str:
    if units := re.fullmatch(r"(.+)(\[[\d, ]+\])", site):
        return _entrance(units[1]) + units[2]
    if site.endswith("hook_resid_post"):
        return site.removesuffix("post") + "pre"
    if site.rpartition(".")[2].startswith("hook_") or site.endswith(":input"):
        raise pk.InputError(
            f'bypass skips a module, and "{site}" names a tensor. Give a module path or a '
            "block's hook_resid_post; or remove a branch with ablate."
        )
    return f"{site}:input"


def _keep(entered: list[Tensor], x: Tensor, context: pk.Context) -> None:
    if not context.call:
        entered.clear()
    entered.append(x.clone())  # the module may work in place


def _restore(entered: list[Tensor], x: Tensor, context: pk.Context) -> Tensor:
    given = entered.pop()
    if given.shape != x.shape:
        raise pk.InputError(
            f'"{context.site}" cannot be bypassed: it turns {list(given.shape)} into {list(x.shape)}.'
        )
    return given


class Freeze(pk.Intervention):
    """Keep parameters bit-identical in training: no gradient, no weight decay, no momentum.

    Tied parameters are one parameter and freeze together. Buffers, such as the running statistics
    of a batch norm, are not parameters and go on changing.
    """

    parameters: Annotated[pk.Many[str], Field(min_length=1)]
    """Names or patterns. One that names a module covers all beneath it."""

    def check(self, model: pk.Model, data: pk.Data) -> None:
        model.find_parameters(kit.not_added(self.parameters))

    def attach(self, hooks: pk.Hooks) -> None:
        hooks.freeze(self.parameters)
