"""Interventions on weights: stop the tables or the rest from learning, or take the tables back."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

import probekit as pk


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
        model.find_parameters([p for p in self.parameters or () if not p.startswith("added.")])


class TableFreeze(OnTables):
    """The tables and their gates stop changing, and so does their optimizer state. They are still read."""

    def attach(self, hooks: pk.Hooks) -> None:
        hooks.freeze(self.tables(hooks.model).values())


class BackboneFreeze(OnTables):
    """Everything but the tables and their gates stops changing. Gradient still reaches the tables."""

    def attach(self, hooks: pk.Hooks) -> None:
        tables = set(self.tables(hooks.model).values())
        hooks.freeze([each for each in hooks.model.parameters() if each not in tables])


class TableReset(OnTables):
    """The tables and their gates return to their initial values. Optimizer state is kept.

    Initial means before the first stage in which this acts. In your own loop it means on entering
    `model.intervene`, so call `load_state_dict` there instead.
    """

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> list[Tensor]:
        return [each.detach().to("cpu", copy=True) for each in self.tables(model).values()]

    def attach(self, hooks: pk.Hooks) -> None:
        for parameter, initial in zip(self.tables(hooks.model).values(), hooks.built, strict=True):
            hooks.overwrite(parameter, initial)
