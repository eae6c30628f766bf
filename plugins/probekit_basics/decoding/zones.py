"""Where along a knob a model's outputs hold their form, and where they keep their quality."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from itertools import groupby, product
from typing import Any

import numpy as np
import pandas as pd

import probekit as pk
from probekit import kit
from probekit_basics.decoding import sweep, zone_charts

SHORTEST_ZONE = 3
_ROUNDING = 1e-9
_MEASURES = ["formed", "eos", "empty", "loop"]
Span = tuple[float, float]


def stable(outputs: pd.DataFrame) -> bool:
    """At least 90% formed and ended, at most 5% empty. In counts, so that a bound is included."""
    n = len(outputs)
    formed, eos, empty = outputs[["formed", "eos", "empty"]].sum()
    return bool(n and 10 * formed >= 9 * n and 10 * eos >= 9 * n and 20 * empty <= n)


def runs(good: Sequence[bool]) -> Iterator[tuple[int, int]]:
    """The first and last index of each zone."""
    for is_good, run in groupby(range(len(good)), good.__getitem__):
        indices = list(run)
        if is_good and len(indices) >= SHORTEST_ZONE:
            yield indices[0], indices[-1]


class Zones(sweep.Sweep):
    """The focal and quality zones along a numeric knob, with heat maps and curves.

    A zone is 3 or more neighbouring settings. In a focal zone each is stable: at least 90% of its
    outputs are formed and reach EOS, and at most 5% are empty. In a quality zone each scores at
    least 0.95 of the native cell. Seeds are pooled. The stage needs the probe `decode_measures`.
    """

    knob: str
    """The axis of numbers to read along."""
    score: str | None = None
    """A measure of each output, higher being better, or `unchanged` for equal to the native one.
    Default: `exact` if there are references, else `unchanged`. A quality zone needs `native`."""

    def analyse(self, result: pk.Result) -> Iterable[pk.Finding]:
        outputs, score = self._scored(result)
        shown = _MEASURES if score in (None, *_MEASURES) else [*_MEASURES, str(score)]
        settings, zones, rows = [], [], []
        found: dict[str, dict[str, list[Span]]] = {}
        for line in self.lines(result, outputs, self.knob):
            parts = [line.outputs[line.outputs[self.knob] == value] for value in line.grid]
            settings += [
                {"line": line.name, "setting": value, "measure": name, "mean": part[name].mean()}
                | {"outputs": int(part[name].count())}
                for value, part in zip(line.grid, parts, strict=True)
                for name in shown
            ]
            good = {"focal": [stable(part) for part in parts]}
            row = {"cells": line.name, "outputs a setting": max(map(len, parts))}
            if score:
                good["quality"] = [_keeps_quality(part, score) for part in parts]
                row[f"native {score}"] = line.outputs["native_score"].mean()
            for kind, flags in good.items():
                spans = [(line.grid[first], line.grid[last]) for first, last in runs(flags)]
                found.setdefault(kind, {})[line.name] = spans
                zones += [{"line": line.name, "zone": kind, "low": a, "high": b} for a, b in spans]
                row[f"{kind} zone"] = "; ".join(_span(*z, line.grid) for z in spans) or "none"
            if score and not row[f"native {score}"] > 0:  # type: ignore[operator]
                row["quality zone"] = "undefined without a native score above 0"
            if missing := [v for v, part in zip(line.grid, parts, strict=True) if part.empty]:
                row["no outputs at"] = ", ".join(map(sweep.label, missing))
            rows.append(row)
        caption = (
            "Focal: at least 90% of the outputs are formed and reach EOS, and at most 5% are empty; "
            "that says nothing of meaning. "
            + (f"Quality: mean {score} is at least 0.95 of the native cell's. " if score else "")
            + "A zone is 3 or more neighbouring settings. One that touches an edge of the grid "
            "may go on beyond it."
        )
        yield self._verdict(found, score)
        yield pk.Table(f"Zones of {self.knob}", pd.DataFrame(rows), caption)
        spanned = pd.DataFrame(zones, columns=["line", "zone", "low", "high"])
        means = pd.DataFrame(settings).dropna()
        plane = zone_charts.Plane(self.knob, means, spanned, self.native.get(self.knob))
        yield from plane.charts(score)

    def _verdict(
        self, found: Mapping[str, Mapping[str, list[Span]]], score: str | None
    ) -> pk.Verdict:
        """`found` has the zones by their kind and their line."""
        said = [_shared("form", found["focal"])]
        caption = "Form holds in a focal zone, where nearly all outputs are formed."
        if score:
            said.insert(0, _shared("quality", found["quality"]))
            caption += f" Quality holds where mean {score} is at least 0.95 of the native cell's."
        if score == "unchanged":
            caption += " An output is unchanged if its tokens are those of the native one."
        if (lines := len(found["focal"])) > 1:
            caption += (
                f" A range is what the zones of the {lines} rows of the table have in common."
            )
        return pk.Verdict(f"The good range of {self.knob}", "; ".join(said), caption)

    def _scored(self, result: pk.Result) -> tuple[pd.DataFrame, str | None]:
        """The outputs, each with its native one's score, and the name of the score."""
        measured = [self.score] if self.score and self.score != "unchanged" else []
        outputs = self.outputs(result, _MEASURES + measured)
        if not self.native:
            if self.score:
                raise pk.InputError(f"zones needs `native` to compare {self.score} with.")
            return outputs, None
        referenced = "exact" in outputs and outputs["exact"].notna().any()
        score = self.score or ("exact" if referenced else "unchanged")
        natives = self.natives(result, outputs)
        if score == "unchanged":
            unchanged = 1 - sweep.changed(outputs, natives)
            outputs = outputs.assign(unchanged=unchanged)
            natives = natives.assign(unchanged=unchanged.mask(unchanged.notna(), 1.0))
        return outputs.assign(native_score=natives[score].astype(float)), score


def _keeps_quality(outputs: pd.DataFrame, score: str) -> bool:
    ours, native = outputs[[score, "native_score"]].dropna().mean()
    return bool(native > 0 and ours >= 0.95 * native * (1 - _ROUNDING))


def _shared(what: str, zones: Mapping[str, list[Span]]) -> str:
    """Where the lines' zones overlap, and which lines have none."""
    lacking = [line for line, spans in zones.items() if not spans]
    if len(lacking) == len(zones):
        return f"{what} has no zone"
    common = reduce(_overlap, filter(None, zones.values()))
    ranges = [
        f"at {sweep.label(low)}"
        if low == high
        else f"from {sweep.label(low)} to {sweep.label(high)}"
        for low, high in common
    ]
    said = f"{what} holds {' and '.join(ranges) or 'in zones that share no setting'}"
    if not lacking:
        return said
    where = f"with {lacking[0]}" if len(lacking) == 1 else f"in {len(lacking)} of {len(zones)} rows"
    return f"{said} (but has no zone {where})"


def _overlap(ours: list[Span], theirs: list[Span]) -> list[Span]:
    spans = ((max(a[0], b[0]), min(a[1], b[1])) for a, b in product(ours, theirs))
    return [(low, high) for low, high in spans if low <= high]


def _span(low: float, high: float, grid: Sequence[float]) -> str:
    edges = {
        (True, True): " (the whole grid)",
        (True, False): " (touches the low edge)",
        (False, True): " (touches the high edge)",
    }
    edge = edges.get((low == grid[0], high == grid[-1]), "")
    return f"{sweep.label(low)} to {sweep.label(high)}{edge}"


class CategoryFocus(sweep.Sweep):
    """Each category's best setting of a knob, and whether the categories share one focus.

    Of settings that tie, the best is the one nearest the native value, or without one the median.
    """

    knob: str
    """The axis of numbers to read along."""
    category: str = "category"
    """The column of the data that names each example's category."""
    score: str = "char_f2"
    """A measure of each output, higher being better."""
    within: float = 0.25
    """The focus is shared if the interquartile range of the best settings is at most this."""

    def analyse(self, result: pk.Result) -> Iterable[pk.Finding]:
        outputs = self.outputs(result, [self.score])
        if self.category not in outputs:
            hint = kit.suggest(self.category, outputs.columns)
            raise pk.InputError(f'The outputs have no column "{self.category}". {hint}')
        rows, ties, total = [], 0, 0
        for line in self.lines(result, outputs.dropna(subset=self.score), self.knob):
            row: dict[str, Any] = {"cells": line.name}
            best = []
            for category, part in line.outputs.groupby(self.category, sort=False):
                means = part.groupby(self.knob)[self.score].mean()
                tied = means.index[means >= means.max() - _ROUNDING].to_numpy(float)
                aim = float(self.native.get(self.knob, np.median(tied)))
                best.append(float(tied[np.abs(tied - aim).argmin()]))
                row[str(category)] = sweep.label(best[-1])
                total += 1
                if len(tied) > 1:
                    row[str(category)] += f" (tie: {_settings(tied, line.grid)})"
                    ties += 1
            if best:
                spread = float(np.subtract(*np.percentile(best, [75, 25])))
                row |= {"IQR": spread, "focus": "one category"}
                if len(best) > 1:
                    row["focus"] = "shared" if spread <= self.within + _ROUNDING else "not shared"
                rows.append(row)
        caption = (
            f"The setting with the highest mean {self.score}. The focus is shared when the "
            f"interquartile range (IQR) is at most {self.within:g}."
        )
        if ties:
            caption += (
                f" {ties} of these {total} are ties. Breaking them all towards one value narrows "
                "the range, so a shared focus among ties is weak evidence."
            )
        title = f"The best {self.knob} for each {self.category}"
        yield pk.Table(title, pd.DataFrame(rows), caption)


def _settings(chosen: Sequence[float], grid: Sequence[float]) -> str:
    """Some settings of a grid, with neighbours joined: `0, 0.5 to 1`."""
    spans = (list(run) for inside, run in groupby(grid, set(chosen).__contains__) if inside)
    return ", ".join(" to ".join(map(sweep.label, sorted({s[0], s[-1]}))) for s in spans)
