"""The parts of the summary, and those of them that say what was run."""

from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

from probekit.ground.words import counted, listed, number
from probekit.report.findings import Reportable
from probekit.report.outline import Setting, arms_of
from probekit.report.summary import answer, variation

_MOST_METRICS = 6


def summary(result: Reportable) -> dict[str, list[str]]:
    """Paragraphs, by their headings."""
    run = result.run
    parts = {
        "The answer": answer.paragraphs(result),
        "Model and data": [" ".join(_model_and_data(run))],
        "What varied": [*variation.of_arms(run), " ".join(variation.of_axes(run))],
        "What was measured": [" ".join(_stages(result))],
    }
    said = {heading: list(filter(None, texts)) for heading, texts in parts.items()}
    return {heading: texts for heading, texts in said.items() if texts}


def _model_and_data(run: Mapping[str, Any]) -> Iterator[str]:
    if models := _names(run, "model"):
        yield f"{'The models are' if models[1:] else 'The model is'} {listed(models)}."
    if not run["data"]:
        return
    name = listed(_names(run, "data")) or run["data"][0]["use"]
    if len({str(data["splits"]) for data in run["data"]}) == 1:
        splits = run["data"][0]["splits"]
        size = counted(sum(splits.values()), "example")
        if len(splits) > 1:
            size += f" ({listed([f'{number(n)} for {split}' for split, n in splits.items()])})"
        yield f"The data is {name}, with {size}."
    else:  # a stage may have data of its own, so the first need not be the one that is named
        totals = sorted({sum(data["splits"].values()) for data in run["data"]})
        span = " to ".join(dict.fromkeys(map(number, (totals[0], totals[-1]))))
        yield f"The data is {name}. The run reads {len(run['data'])} data sets, of {span} examples."


def _names(run: Mapping[str, Any], part: str) -> list[str]:
    """Those of the arms' models, or of their data."""
    names, unknown = [], False
    for name, arm in arms_of(run).items():
        if not (first := run["settings"][name].get(part)):
            continue
        key = next((key for key in ("path", "name", "factory") if first.get(key)), "use")
        setting = arm.get((part,) if key == "use" else (part, key))
        values = setting.values if setting and setting.axes else [first[key]]
        own = [_name({**first, key: value}, key) for value in values or [first[key]] if value]
        untrained = arm.get((part, "pretrained")) == Setting([False], [])
        names += [f"{called} with random weights" if untrained else called for called in own]
        unknown |= not values or None in values or (key != "use" and bool(arm[part,].axes))
    return [*dict.fromkeys(names), *(["others"] if unknown else [])]


def _name(plugin: Mapping[str, Any], key: str) -> str:
    value = plugin[key]
    if plugin["use"] == "live" and key == "name":
        return f"{value}, as given in Python"
    if plugin["use"] in ("live", "factory"):
        return "one given in Python"
    if plugin["use"] == "inline":
        return "given with the recipe"
    if not isinstance(value, str) or value.startswith("<"):
        return str(plugin["use"])
    return PurePath(value).name if key == "path" else value


def _stages(result: Reportable) -> Iterator[str]:
    run, table = result.run, result.metrics
    arms: dict[str, list[str]] = {}
    for arm, settings in run["settings"].items():
        for name in settings["stages"]:
            arms.setdefault(name, []).append(arm)
    for name, having in arms.items():
        metrics = table.loc[table["stage"] == name, "metric"].unique().tolist()
        stored = (entry for entry in run.get("artifacts", ()) if entry["stage"] == name)
        metrics += [metric for entry in stored for metric in entry.get("metrics", ())]
        use = run["settings"][having[0]]["stages"][name]["use"]
        does = {"train": ["trains"], "generate": ["generates text"]}.get(use, [])
        if metrics := list(dict.fromkeys(metrics)):
            if len(metrics) > _MOST_METRICS:
                metrics[_MOST_METRICS - 1 :] = [f"{len(metrics) - _MOST_METRICS + 1} other metrics"]
            does.append(f"measures {listed(metrics)}")
        if does:
            in_all = len(having) == len(run["settings"])
            only = "" if in_all else f", which runs in {variation.the_arms(having)},"
            yield f"The stage {name}{only} {', and '.join(does)}."
