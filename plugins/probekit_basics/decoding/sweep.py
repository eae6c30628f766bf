"""The outputs of a decode sweep as lines along a knob, each output paired with a native one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

import probekit as pk
from probekit import kit
from probekit_basics.charts import series

Value = str | int | float | bool


def label(value: Any) -> str:
    return series.short(value, 4 if isinstance(value, float) and abs(value) >= 1 else 3)


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {label(value)}" for name, value in values.items())


@dataclass(frozen=True)
class Line:
    """The cells that differ in the knob and the seed alone."""

    name: str
    grid: list[float]
    """Every setting that was planned, in rising order. One whose cells failed has no outputs."""
    outputs: pd.DataFrame


class Sweep(pk.Analysis):
    """The options that the analyses of a decode sweep share."""

    native: dict[str, Value] = {}
    """The values of axes, or of `arm`, at which the model is unedited: `{scale: 1}`."""
    stage: str | None = None
    """The `generate` stage, if there are several."""

    def outputs(self, result: pk.Result, measures: Sequence[str] = ()) -> pd.DataFrame:
        outputs = generated(result)
        stages = list(outputs["stage"].unique())
        if self.stage not in stages and (self.stage or len(stages) > 1):
            hint = kit.suggest(self.stage or "", stages)
            raise pk.InputError(f"{self.use}: `stage` must name a generate stage. {hint}")
        outputs = outputs[outputs["stage"] == (self.stage or stages[0])]
        for name in measures:
            if name not in outputs or outputs[name].isna().all():
                raise pk.InputError(
                    f'{self.use}: the outputs have no "{name}". The probe decode_measures gives '
                    "the usual measures, and its scores need a `reference` in the data."
                )
        require_values(result, self.native)
        return outputs

    def natives(self, result: pk.Result, outputs: pd.DataFrame) -> pd.DataFrame:
        """For each output, under its index, the native output of its example; null if it failed."""
        baselines, partner = kit.baselines(result, self.native), {}
        for name in outputs["cell"].unique():
            if len(fits := baselines[name]) > 1:
                raise pk.InputError(
                    f"{self.use}: {len(fits)} cells could be the native one of {name}. Name the "
                    "arm, or more axes, in `native`."
                )
            partner[name] = next(iter(fits), None)
        wanted = pd.MultiIndex.from_arrays([outputs["cell"].map(partner), outputs["example"]])
        return outputs.set_index(["cell", "example"]).reindex(wanted).set_axis(outputs.index)

    def lines(self, result: pk.Result, outputs: pd.DataFrame, knob: str) -> Iterator[Line]:
        """One line for each arm that has the knob, and each combination of the other axes."""
        require_axis(result, knob)
        cells = result.cells.dropna(subset=knob)
        if not all(isinstance(value, int | float) for value in cells[knob].tolist()):
            raise pk.InputError(f'The knob must be an axis of numbers, and "{knob}" is not.')
        varied = [name for name in ("arm", *result.axes) if name != knob]
        varied = [name for name in varied if cells[name].nunique(dropna=False) > 1]
        varied.sort(key=lambda name: name not in ("arm", *self.native))
        # In the recipe's order of values, with the edited axes varying slowest.
        cells = cells.sort_values(varied, key=lambda column: pd.Series(column.factorize()[0]))
        groups = cells.groupby(varied, sort=False, dropna=False) if varied else [((), cells)]
        names = {axis: series.names_of(cells[axis], 3) for axis in varied}
        for _, group in groups:
            values = group[varied].iloc[0].dropna().items()
            name = describe({axis: names[axis][value] for axis, value in values}) or "all outputs"
            grid = sorted(map(float, group[knob].unique()))
            yield Line(name, grid, outputs[outputs["cell"].isin(group["cell"])])


def generated(result: pk.Result) -> pd.DataFrame:
    if result.outputs.empty:
        raise pk.InputError("There are no generated texts: no `generate` stage has finished.")
    return result.outputs


def require_axis(result: pk.Result, name: str) -> None:
    if name not in (known := [*result.axes, "arm"]):
        raise pk.InputError(f'There is no axis "{name}". {kit.suggest(name, known)}')


def require_values(result: pk.Result, values: Mapping[str, Value]) -> None:
    for name, value in values.items():
        require_axis(result, name)
        if value not in (known := result.cells[name].dropna().unique().tolist()):
            raise pk.InputError(f"No cell has {name} {value!r}. {kit.suggest(value, known)}")


def changed(outputs: pd.DataFrame, natives: pd.DataFrame) -> pd.Series:
    """1 where an output's tokens differ from the native one's, 0 where not, null without one."""
    paired = natives["output_ids"].dropna()
    differs = outputs.loc[paired.index, "output_ids"].map(tuple) != paired.map(tuple)
    return differs.astype(float).reindex(outputs.index)
