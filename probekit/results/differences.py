"""What differs between runs: in their recipes, their software and data, their verdicts and means."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from probekit.claims import wording
from probekit.claims.selectors import select
from probekit.ground.words import as_written, counted, listed
from probekit.report.findings import Table
from probekit.results.matrices import with_matrices
from probekit.results.older import is_verbatim, with_names_only
from probekit.results.result import Result

_ABSENT = "(none)"
_POOLED = "cell", "seed", "step", "epoch", "example", "group", "value", "low", "high"


def between(results: Mapping[str, Result]) -> list[Table]:
    runs = {name: result.run for name, result in results.items()}
    if any(map(is_verbatim, runs.values())):  # all alike, lest they differ in what is withheld
        runs = {name: with_names_only(run) for name, run in runs.items()}
    recipes = {name: dict(_flat(run["recipe"])) for name, run in runs.items()}
    makings = {name: _making(result.run) for name, result in results.items()}
    return [
        _unequal("Recipe", "setting", recipes),
        _unequal("Software and data", "part", makings),
        _verdicts(results),
        _means(results),
    ]


def _flat(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Dotted paths, as `--set` takes them."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if value and isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(inner, f"{path}.{key}" if path else str(key))
    else:
        yield path, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _making(run: Mapping[str, Any]) -> dict[str, str]:
    models = (arm["model"] for arm in run["settings"].values() if arm.get("model"))
    facts = {
        "data": ", ".join(f"{data['use']} {data['digest'][:12]}" for data in run["data"]),
        "model revision": ", ".join(run["revisions"]),
        "threads": run["threads"],
        "device": ", ".join(dict.fromkeys(str(model.get("device")) for model in models)),
        "shared work": run["shared"],
        "failed cells": sum(cell["status"] == "failed" for cell in run["cells"]),
    }
    code = {path: text[:12] for path, text in _flat(run["code"], "code") if path != "code"}
    return run["versions"] | dict(_flat(facts)) | code


def _unequal(title: str, what: str, by_run: Mapping[str, Mapping[str, str]]) -> Table:
    keys = dict.fromkeys(key for values in by_run.values() for key in values)
    rows = ([key, *(values.get(key, _ABSENT) for values in by_run.values())] for key in keys)
    frame = pd.DataFrame([row for row in rows if len(set(row[1:])) > 1], columns=[what, *by_run])
    differing = listed(frame.iloc[:, 0].tolist())
    return Table(title, frame, f"They differ in {differing}." if differing else "No difference.")


def _verdicts(results: Mapping[str, Result]) -> Table:
    """Claims pair up by what they say and what they compare. So do the verdicts of analyses."""
    claims: dict[tuple[str, str], dict[str, tuple[str, str]]] = {}
    for name, result in results.items():
        for says, tested, verdict, shown in _verdicts_of(result):
            claims.setdefault((says, tested), {})[name] = verdict, shown
    rows, times_said = [], Counter(says for says, _ in claims)
    for (says, tested), by_run in claims.items():
        label = f"{says} ({tested})" if times_said[says] > 1 else says
        texts = (by_run[name][1] if name in by_run else _ABSENT for name in results)
        rows.append([label, *texts, len({verdict for verdict, _ in by_run.values()}) > 1])
    partial = sum(len(by_run) < len(results) for by_run in claims.values())
    caption = f"{sum(row[-1] is True for row in rows)} of {len(rows)} differ{_lacking(partial)}."
    frame = pd.DataFrame(rows, columns=["claim", *results, "differs"])
    return Table("Verdicts", frame, caption if rows else "There are none.")


def _verdicts_of(result: Result) -> Iterator[tuple[str, str, str, str]]:
    """What is said, what was tested, the verdict, and the verdict with its estimate."""
    for claim in result.run["claims"]:
        as_stated = claim | {"judged": [claim["left"]]}  # runs may have picked other settings
        tested = f"{wording.contrast(as_stated)} {wording.expectation(claim)}"
        shown = f"{claim['verdict']}: {wording.estimate(claim)}".rstrip(": ")
        yield claim["says"], tested, claim["verdict"], shown
    for finding in result.findings:
        if finding["kind"] == "verdict":
            yield finding["title"], "", finding["verdict"], finding["verdict"]


def _means(results: Mapping[str, Result]) -> Table:
    means = _means_by_run(results)
    values = means.to_numpy()
    equal = np.isclose(values, values[:, :1], rtol=1e-5, atol=1e-7).all(1)
    partial = np.isnan(values).any(1)
    first, *others = results
    gaps = means[others].sub(means[first], axis=0).rename(columns=lambda n: f"{n} − {first}")
    largest_of_metric = means.abs().max(axis=1).groupby(level="metric").transform("max")
    relative_gap = (gaps.abs().max(axis=1) / largest_of_metric).fillna(-1).to_numpy()
    order = np.argsort(-relative_gap, kind="stable")
    table = pd.concat([means, gaps], axis=1).iloc[order[~equal[order]]]
    settings = table.index.to_frame(index=False).to_dict("records")
    table = table.reset_index(drop=True)
    table.insert(0, "of", list(map(_setting, settings)), allow_duplicates=True)
    table.insert(0, "metric", [setting["metric"] for setting in settings], allow_duplicates=True)
    differing = (~equal & ~partial).sum()
    caption = (
        f"Of {counted(len(means), 'mean')} over seeds and examples, at the last step, "
        f"{differing:,} differ by more than rounding{_lacking(partial.sum())}."
    )
    if differing:
        caption += " The largest for their metric come first."
        caption += " They have no intervals, and may be chance."
    return Table("Metrics", table.rename_axis(columns=None), caption)


def _means_by_run(results: Mapping[str, Result]) -> pd.DataFrame:
    """`[metric and setting, run]`, over seeds and examples, at each cell's last step."""
    tables = {name: with_matrices(r.metrics, r.run, r.read_artifact) for name, r in results.items()}
    last = {name: select(table, {}, last=True) for name, table in tables.items()}
    rows = pd.concat(last, names=[" run"]).reset_index(level=0)
    keys = [name for name in rows if name not in (" run", "metric", *_POOLED)]
    told = [name for name in keys if name == "arm" or rows[name].nunique(dropna=False) > 1]
    means = rows.groupby(["metric", *told, " run"], dropna=False, sort=False)["value"].mean()
    return means.unstack(" run").reindex(columns=list(results))


def _setting(columns: Mapping[str, Any]) -> str:
    """In one column, since a column for each axis of each run would not fit a terminal."""
    stated = ((name, value) for name, value in columns.items() if pd.notna(value))
    return ", ".join(f"{name} {as_written(value)}" for name, value in stated if name != "metric")


def _lacking(count: int) -> str:
    if not count:
        return ""
    return f", and {count:,} {'is' if count == 1 else 'are'} not in every run"
