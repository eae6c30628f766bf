"""A metric's rows reduced to the points of a chart, and the series that the points belong to."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import cycle
from typing import Any

import pandas as pd

import probekit as pk
from probekit import kit

__all__ = ["colours", "coordinates", "labelled", "require_columns"]

_NOT_COORDINATES = "cell seed step epoch example group metric value low high".split()  # noqa: SIM905
_ALWAYS_SAID = "arm", "stage"


def coordinates(rows: pd.DataFrame, but: Sequence[str | None] = ()) -> list[str]:
    """The columns that tell series apart: arm, stage, axes and the probe's own, where they vary."""
    names = [name for name in rows if name not in (*_NOT_COORDINATES, *but)]
    if at_last_step(*but) and rows.groupby(["cell", "stage"])["step"].nunique().max() > 1:
        names.append("step")
    drawn = [name for name in but if name in rows]
    return [name for name in names if varies(rows, name, [] if name in _ALWAYS_SAID else drawn)]


def varies(rows: pd.DataFrame, name: str, drawn: Sequence[str | None]) -> bool:
    """A column that follows from those on the chart's axes, as a zipped one does, adds nothing."""
    if not drawn:
        return bool(rows[name].nunique(dropna=False) > 1)
    groups = rows.groupby(list(dict.fromkeys(drawn)), dropna=False)
    return bool(groups[name].nunique(dropna=False).max() > 1)


def at_last_step(*named: str | None) -> bool:
    """A chart shows the last step unless it names the step as one of its columns."""
    return not {"step", "epoch"} & set(named)


def require_columns(rows: pd.DataFrame, *names: str | None) -> None:
    present = [name for name in rows if rows[name].notna().any()]
    for name in names:
        if name is not None and name not in present:
            raise pk.InputError(f'These rows have no column "{name}". {kit.suggest(name, present)}')


def short(value: Any, digits: int = 6) -> str:
    if not isinstance(value, float):
        return str(value)
    return str(int(value)) if value.is_integer() else kit.rounded(value, digits)


def names_of(column: pd.Series, digits: int = 6) -> dict[Any, str]:
    """Its values in words. Charts group by these, so no two numbers may get the same."""
    names = {value: short(value, digits) for value in column.dropna().unique().tolist()}
    counts = Counter(names.values())
    return {value: name if counts[name] == 1 else str(value) for value, name in names.items()}


def labelled(rows: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """With a column `series`, such as `mask_low, threshold 8`."""
    names = {name: names_of(rows[name]) for name in by}

    def label(values: tuple[Any, ...]) -> str:
        pairs = ((name, names[name][v]) for name, v in zip(by, values, strict=True) if pd.notna(v))
        return ", ".join(text if name == "arm" else f"{name} {text}" for name, text in pairs)

    labels = [label(row) for row in rows[list(by)].itertuples(index=False, name=None)]
    rows = rows.assign(series=labels if by else "")
    return rows.assign(series=rows["series"].where(rows["series"] != "", rows["arm"]))


def colours(rows: pd.DataFrame, result: pk.Result) -> Any:
    """A hue for each arm, the same in every chart, from light to dark along its sweep. Values without
    an order, such as the runs of a comparison, get hues of their own."""
    import altair as alt

    lines = rows.drop_duplicates("series")
    parted = _unordered(rows, result)
    families = lines.groupby(["arm", *parted], sort=False, dropna=False)["series"].agg(list)
    names = [name for family in families for name in family]
    owners = families.index if parted else result.cells["arm"].unique()
    hues = dict(zip(owners, cycle(kit.HUES)))
    shades = [
        _lightened(hues[owner], 0.4 - 0.8 * rank / (len(family) - 1) if len(family) > 1 else 0)
        for owner, family in families.items()
        for rank in range(len(family))
    ]
    few = len(families) == 1 and 1 < len(names) <= len(kit.HUES)
    scale = alt.Scale(domain=names, range=list(kit.HUES) if few else shades)
    legend = alt.Legend(title=None, symbolType="stroke", symbolStrokeWidth=3, symbolOpacity=1)
    return alt.Color("series:N", scale=scale, legend=legend if len(names) > 1 else None)


def _unordered(rows: pd.DataFrame, result: pk.Result) -> list[str]:
    """The axes of names that part the lines, as far as there are hues for them, the last first."""
    named = [name for name in result.axes if name in rows and rows[name].dtype.kind not in "iuf"]
    named = [name for name in named if rows[name].nunique() > 1]
    named = [name for name in named if not varies(rows, name, ["series"])]
    while named[1:] and rows.groupby(["arm", *named], dropna=False).ngroups > len(kit.HUES):
        named.pop(0)
    return named if not named or rows[named[0]].nunique() <= len(kit.HUES) else []


def _lightened(colour: str, share: float) -> str:
    """Mixed with white, or for a negative share with black."""
    channels = (int(colour[i : i + 2], 16) for i in (1, 3, 5))
    other = 255 if share > 0 else 0
    return "#" + "".join(f"{round(c + abs(share) * (other - c)):02x}" for c in channels)


class Contrasting(pk.Analysis):
    """The options that the charts of a metric share."""

    overlays_runs = True

    where: dict[str, Any] = {}
    """Keep only the rows with these values; a list means any of its values."""
    title: str | None = None
    """The heading in the report. Default: what is drawn."""
    minus: str | dict[str, Any] | None = None
    """Draw the difference from this control: an arm, or values of any columns, such as `{strength: 0}`.
    Each row is paired with the control's of the same seed, example and other settings."""
    pool: pk.Many[str] = ()
    """Columns of the data, out of the stage's `keep`, whose values are drawn together as one."""

    def paired(
        self, result: pk.Result, rows: pd.DataFrame, last: bool
    ) -> tuple[pd.DataFrame, pd.DataFrame | None]:
        """The rows that have a partner, and those partners. A control arm is itself left out."""
        require_columns(rows, *self.pool)
        for name in self.pool:
            of_cell = name in (*result.axes, *_ALWAYS_SAID) or rows["example"].isna().any()
            if of_cell or varies(rows, name, ["arm", "stage", "example"]):
                raise pk.InputError(f'`pool` takes columns of the data, and "{name}" is none.')
        if self.minus is None:
            return rows.drop(columns=list(self.pool)), None
        control = result.partners(rows, self.minus, last).dropna(subset="value")
        if isinstance(self.minus, str):
            control = control[control["arm"] != self.minus]
        if control.empty:
            raise pk.InputError(f"No row outside the control has a partner in {self.minus}.")
        return rows.loc[control.index].drop(columns=list(self.pool)), control

    def less_control(self, result: pk.Result, rows: pd.DataFrame, last: bool) -> pd.DataFrame:
        rows, control = self.paired(result, rows, last)
        return rows if control is None else rows.assign(value=rows["value"] - control["value"])

    def measured(self, metric: str) -> str:
        if isinstance(self.minus, dict):
            control = ", ".join(f"{name} {short(value)}" for name, value in self.minus.items())
            return f"{metric} − its value at {control}"
        return metric if self.minus is None else f"{metric} − {self.minus}"


def unit_of(rows: pd.DataFrame) -> str:
    """What a point's interval is over. Seeds that changed nothing are not measurements."""
    repeats = rows.groupby([*coordinates(rows), "example"], dropna=False)["value"]
    if rows["example"].isna().any() or _differ(repeats.min(), repeats.max()).any():
        return "seed"
    return "group" if rows["group"].notna().all() else "example"


def _differ(least: Any, most: Any) -> Any:
    """By more than the rounding by which batches differ."""
    return most - least > 1e-5 * abs(most)


def bare_points(
    rows: pd.DataFrame, keys: Sequence[str], unit: str, repeats: str | None = None
) -> pd.DataFrame:
    """As `points`, for thousands of points at once. They have no intervals."""

    def each_point(values: pd.Series) -> Any:
        return values.groupby([rows[key] for key in keys], dropna=False, sort=False)

    counted = weighed = rows[unit].astype(str)
    if unit == "example":
        alike = ("group " + rows["group"].astype(str)).where(rows["group"].notna(), counted)
        weighed = alike.where(each_point(rows["seed"]).transform("nunique") < 2, rows["seed"])
    over = pd.Series(unit, rows.index)
    if repeats:
        repeated = each_point(rows[repeats].notna()).transform("all")
        counted, weighed = (x.mask(repeated, rows[repeats].astype(str)) for x in (counted, weighed))
        over = over.mask(repeated, repeats)
    units = rows["value"].groupby([*(rows[k] for k in keys), weighed], dropna=False, sort=False)
    means = (rows["value"] / units.transform("size")).pipe(each_point).sum()
    means /= each_point(weighed).nunique(dropna=False).to_numpy()
    n = each_point(counted).nunique(dropna=False).to_numpy()
    return means.rename("value").reset_index().assign(n=n, over=each_point(over).first().to_numpy())


def points(
    rows: pd.DataFrame,
    keys: Sequence[str],
    unit: str,
    scale: pk.Scale,
    repeats: str | None = None,
    control: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """For each value of `keys`: `value`, the 95% `low` and `high` that a claim would get, and how
    many (`n`) of what (`over`) they rest on.

    They are over the axis `repeats` where the rows have it, else over `unit`. With `control`,
    which has each row's partner, they are those of the difference.
    """
    records, right_or_wrong = [], rows["value"].isin(scale[:2]).all()
    for key, part in rows.groupby(list(keys), dropna=False, sort=False):
        over = repeats if repeats and part[repeats].notna().all() else unit
        minus = None if control is None else control.loc[part.index]
        values = part["value"] - (0 if minus is None else minus["value"])
        fixed = not right_or_wrong and not _differ(values.min(), values.max())
        if part["example"].notna().any() and (fixed or part[over].nunique() < 2):
            bounds = values.mean(), math.nan, math.nan
        else:
            column = None if over in ("seed", "example") else over
            bounds = pk.mean_interval(part, column, minus, scale)
        records.append([*key, *bounds, part[over].nunique(dropna=False), over])
    return pd.DataFrame(records, columns=[*keys, "value", "low", "high", "n", "over"])
