"""Interventions on weights: stop the tables or the rest from learning, or take the tables back."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_ngram.tables import Gate, NgramTable


class OnTables(pk.Intervention):
    parameters: Annotated[pk.Many[str], Field(min_length=1)] | None = None
    """Patterns that name the tables and their gates. `ngram_gpt` and `ngram_memory` supply them."""

    def tables(self, model: pk.Model) -> dict[str, nn.Parameter]:
        if self.parameters is None:
            raise pk.InputError(
                f"{self.use} finds no tables in this model. Name yours with `parameters`, "
                "or add some with ngram_memory."
            )
        return model.find_parameters(self.parameters)

    def check(self, model: pk.Model, data: pk.Data) -> None:
        model.find_parameters(kit.not_added(self.parameters or ()))


class TableFreeze(OnTables):
    """The tables and their gates stop changing, and so does their optimizer state. They are still read."""

    def attach(self, hooks: pk.Hooks) -> None:
        hooks.freeze(self.tables(hooks.model).values())


class BackboneFreeze(OnTables):
    """Everything but the tables and their gates stops changing. Gradient still reaches the tables."""

    def attach(self, hooks: pk.Hooks) -> None:
        tables = set(self.tables(hooks.model).values())
        hooks.freeze([weight for weight in hooks.model.parameters() if weight not in tables])


class TableReset(OnTables):
    """The tables and their gates return to their initial values. Optimizer state is kept.

    probekit's tables are drawn again from their seed. Other parameters return to their values at
    the start of the `train` stage, so resetting those needs such a stage.
    """

    def build(
        self, model: pk.Model, data: pk.Data, generator: torch.Generator
    ) -> dict[str, Tensor]:
        ours = _redrawn(model)
        others = {name: x for name, x in self.tables(model).items() if x not in ours}
        return {name: x.detach().to("cpu", copy=True) for name, x in others.items()}

    def attach(self, hooks: pk.Hooks) -> None:
        ours = _redrawn(hooks.model)
        for name, parameter in self.tables(hooks.model).items():
            initial = ours[parameter]() if parameter in ours else hooks.built[name]
            if parameter not in ours and not hooks.training and initial.equal(parameter.cpu()):
                raise pk.InputError(
                    f'table_reset did not see the initial value of "{name}". Let it act in the '
                    "`train` stage, or in your own loop keep a copy and call load_state_dict."
                )
            hooks.overwrite(parameter, initial)


def _redrawn(model: pk.Model) -> dict[Tensor, Callable[[], Tensor]]:
    draws: dict[Tensor, Callable[[], Tensor]] = {}
    for module in (*model.module.modules(), *model.added.modules()):
        if isinstance(module, NgramTable):
            draws[module.embedding.weight] = partial(module.draw, int(module.seed))
        elif isinstance(module, Gate):
            draws[module.weight] = partial(torch.zeros_like, module.weight)
    return draws
