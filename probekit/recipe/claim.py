"""A claim as a recipe states it, and what can be checked of it before anything runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, StrictFloat, model_validator

from probekit.components.options import Options
from probekit.errors import InputError, suggest
from probekit.recipe.setup import Setup
from probekit.stages.record import CELL_COLUMNS, ROW_COLUMNS

Selector = dict[str, str | bool | int | float | None]


class Claim(Options):
    """A statement about `left - factor * right`, judged by a 95% interval."""

    says: str
    metric: str
    left: Selector = {}
    """Values of any columns. `step` defaults to the last."""
    relation: Literal["below", "above", "within"] = Field(alias="is")
    right: StrictFloat | Selector
    factor: float = 1
    margin: PositiveFloat | None = None
    """For `within`."""
    over: str | None = None
    """The independent unit: `seed`, `group`, `example` or an axis."""

    @model_validator(mode="after")
    def _margin(self) -> Self:
        if (self.relation == "within") != (self.margin is not None):
            raise ValueError("`is: within` needs a `margin`, and nothing else takes one")
        return self

    @property
    def selectors(self) -> list[Selector]:
        sides = (side for side in (self.left, self.right) if isinstance(side, dict))
        return [{"metric": self.metric} | side for side in sides]

    def check(self, cells: Sequence[Setup]) -> None:
        axes = list(dict.fromkeys(name for cell in cells for name in cell.axes))
        units = ["seed", "group", "example", *axes]
        if self.over not in (None, *units):
            raise InputError(f'A claim cannot be over "{self.over}". {suggest(self.over, units)}')
        for selector in self.selectors:
            chosen = list(cells)
            for column in (name for name in selector if name in ("arm", "seed", *axes)):
                values = [coordinates(cell).get(column) for cell in chosen]
                chosen = [
                    c for c, v in zip(chosen, values, strict=True) if same(v, selector[column])
                ]
                if not chosen:
                    hint = suggest(selector[column], (v for v in values if v is not None))
                    raise InputError(
                        f"No cell of this claim has {column}: {selector[column]}. {hint}"
                    )
            _check_columns(selector, chosen, axes)


def coordinates(cell: Setup) -> dict[str, Any]:
    return {"arm": cell.arm, "seed": cell.seed, **cell.axes}


def same(found: Any, wanted: Any) -> bool:
    """Whether a column's value is the one written. A column of mixed types holds text."""
    if found is None or wanted is None:
        return found is wanted or found == "null"
    if isinstance(found, str) or isinstance(wanted, str):
        return str(found) == str(wanted)
    return math.isclose(found, wanted, rel_tol=1e-12)


def _check_columns(selector: Mapping[str, Any], cells: Sequence[Setup], axes: list[str]) -> None:
    stages = {id(stage): (name, stage) for cell in cells for name, stage in cell.stages.items()}
    names = [name for name, _ in stages.values()]
    if "stage" in selector and str(selector["stage"]) not in names:
        raise InputError(
            f'There is no stage "{selector["stage"]}". {suggest(selector["stage"], names)}'
        )
    probes = [probe for _, stage in stages.values() for probe in stage.probes]
    if any(probe.metrics is None for probe in probes):
        return
    metrics = [metric for probe in probes for metric in probe.metrics or ()]
    metrics += [
        "batch_loss" for _, each in stages.values() if each.use == "train" and not each.probes
    ]
    if selector["metric"] not in metrics:
        raise InputError(
            f'No probe measures "{selector["metric"]}". {suggest(selector["metric"], metrics)}'
        )
    columns = [*CELL_COLUMNS, *ROW_COLUMNS, *axes, *(c for probe in probes for c in probe.columns)]
    columns += [name for _, stage in stages.values() for name in stage.keep]
    for column in selector:
        if column not in columns:
            raise InputError(
                f'There is no column "{column}". {suggest(column, columns)} '
                "To select by a column of the data, name it in the stage's `keep`."
            )
