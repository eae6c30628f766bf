"""What differs between runs: in their recipes, their software and data, their verdicts and means."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from probekit.claims import wording
from probekit.report.findings import Table
from probekit.report.withholding import is_verbatim, with_names_only
from probekit.results.result import Result
from probekit.results.tables import select

_ABSENT = "(none)"
_POOLED = "cell", "seed", "step", "epoch", "example", "group", "value", "low", "high"


def between(results: Mapping[str, Result]) -> list[Table]:
    runs = {name: result.run for name, result in results.items()}
    if any(map(is_verbatim, runs.values())):  # all alike, lest they differ in what is withheld
        runs = {name: with_names_only(run) for name, run in runs.items()}
    recipes = {name: dict(_flat(run["recipe"])) for name, run in runs.items()}
    makings = {name: _making(each.run) for name, each in results.items()}
    return [
        _unequal("Recipe", "setting", recipes),
        _unequal("Software and data", "part", makings),
        _verdicts(results),
        _means(results),
    ]


def _flat(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Dotted paths, as `--set` takes them."""
    nested = isinstance(value, list) and any(isinstance(each, dict) for each in value)
    if value and (nested or isinstance(value, dict)):
        for key, each in enumerate(value) if nested else value.items():
            yield from _flat(each, f"{path}.{key}" if path else str(key))
    else:
        yield path, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _making(run: Mapping[str, Any]) -> dict[str, str]:
    data = ", ".join(f"{each['use']} {each['digest'][:12]}" for each in run["data"])
    devices = (
        str(arm["model"].get("device")) for arm in run["settings"].values() if arm.get("model")
    )
    own = {"data": data, "model revision": ", ".join(run["revisions"]), "threads": run["threads"]}
    own |= {"device": ", ".join(dict.fromkeys(devices)), "shared work": run["shared"]}
    failed = sum(cell["status"] == "failed" for cell in run["cells"])
    code = {path: text[:12] for path, text in _flat(run.get("code", {}), "code") if path != "code"}
    return run["versions"] | dict(_flat(own | {"failed cells": failed})) | code


def _unequal(title: str, what: str, by_run: Mapping[str, Mapping[str, str]]) -> Table:
    keys = dict.fromkeys(key for each in by_run.values() for key in each)
    rows = ([key, *(each.get(key, _ABSENT) for each in by_run.values())] for key in keys)
    frame = pd.DataFrame([row for row in rows if len(set(row[1:])) > 1], columns=[what, *by_run])
    differing = wording.listed(frame.iloc[:, 0].tolist())
    return Table(title, frame, f"They differ in {differing}." if differing else "No difference.")


def _verdicts(results: Mapping[str, Result]) -> Table:
    """Claims pair up by what they say and what they compare. So do the verdicts of analyses."""
    found: dict[tuple[str, str], dict[str, tuple[str, str]]] = {}
    for name, result in results.items():
        for claim in result.run["claims"]:
            tested = f"{wording.contrast(claim | {'judged': [claim['left']]})} {wording.expectation(claim)}"
            own = found.setdefault((claim["says"], tested), {})
            own[name] = (
                claim["verdict"],
                f"{claim['verdict']}: {wording.estimate(claim)}".rstrip(": "),
            )
        for each in (each for each in result.findings if each["kind"] == "verdict"):
            found.setdefault((each["title"], ""), {})[name] = each["verdict"], each["verdict"]
    rows, words = [], [says for says, _ in found]
    for (says, tested), own in found.items():
        shown = (own[name][1] if name in own else _ABSENT for name in results)
        differs = len({verdict for verdict, _ in own.values()}) > 1
        rows.append([says + f" ({tested})" * (words.count(says) > 1), *shown, differs])
    partial = sum(len(own) < len(results) for own in found.values())
    caption = f"{sum(row[-1] is True for row in rows)} of {len(rows)} differ{_lacking(partial)}."
    caption = caption if rows else "There are none."
    return Table("Verdicts", pd.DataFrame(rows, columns=["claim", *results, "differs"]), caption)


def _means(results: Mapping[str, Result]) -> Table:
    """Over seeds and examples, at each cell's last step."""
    parts = {name: select(each.metrics, {}, last=True) for name, each in results.items()}
    rows = pd.concat(parts, names=[" run"]).reset_index(level=0)
    keys = [name for name in rows if name not in (" run", "metric", *_POOLED)]
    told = [name for name in keys if name == "arm" or rows[name].nunique(dropna=False) > 1]
    means = rows.groupby(["metric", *told, " run"], dropna=False, sort=False)["value"].mean()
    table = means.unstack(" run").reindex(columns=list(results))
    values = table.to_numpy()
    equal = np.isclose(values, values[:, :1], rtol=1e-5, atol=1e-7).all(1)
    partial = np.isnan(values).any(1)
    first, *others = results
    gaps = table[others].sub(table[first], axis=0).rename(columns=lambda n: f"{n} − {first}")
    scale = table.abs().max(axis=1).groupby(level="metric").transform("max")
    order = np.argsort(-(gaps.abs().max(axis=1) / scale).fillna(-1).to_numpy(), kind="stable")
    whole = pd.concat([table, gaps], axis=1).iloc[order[~equal[order]]]
    places = whole.index.to_frame(index=False).to_dict("records")
    whole = whole.reset_index(drop=True)
    whole.insert(0, "of", [_place(each) for each in places], allow_duplicates=True)
    whole.insert(0, "metric", [each["metric"] for each in places], allow_duplicates=True)
    caption = (
        f"Of {wording.counted(len(table), 'mean')} over seeds and examples, at the last step, "
        f"{(~equal & ~partial).sum():,} differ by more than rounding"
        + _lacking(partial.sum())
        + "."
        + " The largest for their metric come first. They have no intervals, and may be chance."
        * bool((~equal & ~partial).any())
    )
    return Table("Metrics", whole.rename_axis(columns=None), caption)


def _place(columns: Mapping[str, Any]) -> str:
    """In one column, since a column for each axis of each run would not fit a terminal."""
    stated = ((name, value) for name, value in columns.items() if pd.notna(value))
    return ", ".join(f"{name} {_whole(value)}" for name, value in stated if name != "metric")


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _lacking(count: int) -> str:
    return f", and {count:,} {'is' if count == 1 else 'are'} not in every run" * bool(count)
