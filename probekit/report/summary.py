"""What a run did and found, in sentences made from its recipe and its results."""

from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from probekit.claims.selectors import select
from probekit.claims.wording import older_method
from probekit.ground.words import counted, listed, number
from probekit.report.findings import Reportable

_VERBS = {"supported": "support", "refuted": "refute", "inconclusive": "do not settle"}
_MOST, _LONGEST, _UNSAID = 6, 24, ("use", "site", "id", "during")


def summary(result: Reportable) -> dict[str, str]:
    """Paragraphs, by their headings."""
    parts = {
        "Model and data": _setting(result.run),
        "What varied": _varied(result.run),
        "What was measured": _stages(result),
        "The answer": _answer(result),
    }
    return {heading: text for heading, each in parts.items() if (text := " ".join(each))}


def _setting(run: Mapping[str, Any]) -> Iterator[str]:
    arms = list(run["settings"].values())
    models = list(dict.fromkeys(_name(arm["model"]) for arm in arms if arm.get("model")))
    datasets = list(dict.fromkeys(_name(arm["data"]) for arm in arms if arm.get("data")))
    model = run["recipe"].get("model")
    written = model.get("name") if isinstance(model, dict) else None
    swept = isinstance(written, dict) or "$" in str(written)
    if models:
        subject = "The models are" if models[1:] else "The model is"
        yield f"{subject} {listed(models)}{', among others' if swept else ''}."
    if run["data"]:
        splits = run["data"][0]["splits"]
        sizes = listed([f"{number(size)} for {name}" for name, size in splits.items()])
        size = counted(sum(splits.values()), "example")
        if len(splits) > 1:
            size += f" ({sizes})"
        alike = len({str(data["splits"]) for data in run["data"]}) == 1
        name = listed(datasets) or run["data"][0]["use"]
        if alike:
            yield f"The data is {name}, with {size}."
        else:  # a stage may have data of its own, so the first need not be the one that is named
            totals = sorted({sum(data["splits"].values()) for data in run["data"]})
            span = " to ".join(dict.fromkeys(map(number, (totals[0], totals[-1]))))
            yield f"The data is {name}. The run reads {len(run['data'])} data sets, of {span} examples."


def _name(plugin: Mapping[str, Any]) -> str:
    if plugin["use"] == "live" and "name" in plugin:
        return f"{plugin['name']}, as given in Python"
    if plugin["use"] in ("live", "inline", "factory"):
        return "one given in Python" if plugin["use"] != "inline" else "given with the recipe"
    if isinstance(path := plugin.get("path"), str):
        return PurePath(path).name
    named = (plugin.get(key) for key in ("name", "factory", "use"))
    return next(each for each in named if isinstance(each, str))


def _varied(run: Mapping[str, Any]) -> Iterator[str]:
    recipe, cells = run["recipe"], run["cells"]
    arms = list(dict.fromkeys(cell["arm"] for cell in cells))
    written = recipe.get("arms") or {}
    if common := _edits(recipe.get("interventions")):
        others = [
            arm for arm in arms if "interventions" in ((written.get(arm) or {}).get("set") or ())
        ]
        but = f" but {listed(others)}" if others else ""
        yield f"{f'Every arm{but}' if arms[1:] else 'The run'} applies {listed(common)}."
    if arms[1:]:
        described = [f"{arm} ({_arm(written.get(arm) or {}, bool(common))})" for arm in arms]
        yield f"There are {len(arms)} arms: {listed(described)}."
    for axis in run["axes"]:
        values = list(dict.fromkeys(c["axes"][axis] for c in cells if axis in c["axes"]))
        numeric = all(isinstance(each, int | float) for each in values)
        if numeric and len(values) > _MOST:
            span = f"{len(values)} values from {number(min(values))} to {number(max(values))}"
        else:
            span = "the values " if values[1:] else "the value "
            span += listed([number(value) or "null" for value in values])
        yield f"The axis {axis} takes {span}."
    if (seeds := len({cell["seed"] for cell in cells})) > 1:
        yield f"Each setting ran with {seeds} seeds."
    yield f"That makes {len(cells):,} cells." if cells[1:] else "Nothing: there is one cell."


def _edits(written: Any) -> list[str]:
    if not written:
        return []
    edits = []
    for item in written if isinstance(written, list) else [written]:
        options = item if isinstance(item, dict) else {"use": item}
        if "sweep" in options:
            edits.append(f"other interventions for each {options.get('as', 'setting')}")
            continue
        use, site = options.get("use"), options.get("site")
        name = use.strip("<>") if isinstance(use, str) else "a swept intervention"
        stated = (
            f"{key} {value if isinstance(value, list) else number(value)}".replace(
                f"{key} ${key}", f"each {key}"
            )
            for key, value in options.items()
            if key not in _UNSAID and isinstance(value, str | int | float | list)
            if len(str(value)) < _LONGEST
        )
        if isinstance(site, str):
            name += f" at {site}"
        how = ", ".join(list(stated)[:2])
        edits.append(f"{name} with {how}" if how else name)
    return edits


def _arm(written: Mapping[str, Any], has_common: bool) -> str:
    def change(path: str, value: Any) -> str:
        if isinstance(value, dict) and "sweep" in value:
            return f"a sweep of {path}"
        if isinstance(value, list) and len(str(value)) < _LONGEST:
            return f"{path} = {value}"
        simple = not isinstance(value, list | dict)
        return f"{path} = {number(value) or 'null'}" if simple else f"its own {path}"

    changes = [change(*each) for each in (written.get("set") or {}).items()]
    own = [*_edits(written.get("interventions")), *changes]
    return listed(own, 3) or ("nothing more" if has_common else "no intervention")


def _stages(result: Reportable) -> Iterator[str]:
    stages: dict[str, Any] = {}
    for arm in result.run["settings"].values():
        stages |= {name: stage for name, stage in arm["stages"].items() if name not in stages}
    for name, stage in stages.items():
        metrics = result.metrics.loc[result.metrics["stage"] == name, "metric"].unique().tolist()
        does = {"train": ["trains the model"], "generate": ["generates text"]}.get(stage["use"], [])
        if metrics:
            does.append(f"measures {listed(metrics, _MOST)}")
        if does:
            yield f"The stage {name} {', and '.join(does)}."


def _answer(result: Reportable) -> Iterator[str]:
    run = result.run
    verdicts = [finding for finding in result.findings if finding["kind"] == "verdict"]
    for finding in verdicts[:_MOST]:
        yield f"{finding['title']}: {finding['verdict'].rstrip('.')}."
    subject, total = "The results", counted(len(run["claims"]), "claim")
    for verdict, verb in _VERBS.items():
        if claims := [f"“{c['says']}”" for c in run["claims"] if c["verdict"] == verdict]:
            yield f"{subject} {verb} {len(claims)} of {total}: {listed(claims, 4)}."
            subject = "They"
    if remark := older_method(run):
        yield remark
    if not verdicts and not run["claims"]:
        yield "The recipe makes no claim."
        yield from _extremes(result)
    if failed := sum(cell["status"] == "failed" for cell in run["cells"]):
        yield f"{failed} of {counted(len(run['cells']), 'cell')} failed."


def _extremes(result: Reportable) -> Iterator[str]:
    """Of the first metric that has one value for each example of a cell."""
    for metric, rows in result.metrics.groupby("metric", sort=False):
        rows = select(rows[rows["stage"] == rows["stage"].iloc[-1]], {}, last=True)
        if rows.duplicated(["cell", "example"]).any():
            continue
        means = rows.groupby(rows["cell"].str.replace(r" seed=\S+", "", regex=True))["value"].mean()
        if len(means) == 1:
            yield f"The mean of {metric} is {number(float(means.iloc[0]))}."
        else:
            least = f"{number(float(means.min()))} in {means.idxmin()}"
            most = f"{number(float(means.max()))} in {means.idxmax()}"
            yield f"The mean of {metric} ranges from {least} to {most}."
        return
