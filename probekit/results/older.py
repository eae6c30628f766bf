"""What is done to open the folders of earlier releases, whose `run.json` says less."""

import json
import re
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.claims.selectors import select
from probekit.claims.verdicts import side_means
from probekit.ground.digests import digest_file
from probekit.ground.options import plain
from probekit.ground.paths import Paths
from probekit.report.definitions import mentioned_metrics
from probekit.report.withholding import OF_PLUGINS, holds_plugins, withheld
from probekit.results import older_definitions, older_outline
from probekit.results.manifest import REPORT, is_own_name, listing, slug, weight_files
from probekit.results.origin import intervention_mark, stage_marks

_NAMES = ("use", "site", "name", "path", "factory", "during", "as", "device", "dtype")


def fill_in(run: dict[str, Any], metrics: pd.DataFrame) -> None:
    """Give a loaded run the entries that every new one has."""
    run.setdefault("judged_by", 1)
    run.setdefault("correction", None)
    for key, empty in {"scales": dict, "code": dict, "notes": list, "fed": list}.items():
        run.setdefault(key, empty())
    for claim in run["claims"]:
        if "sides" not in claim:
            claim["sides"] = _sides(claim, metrics)
        if claim["n"] is not None:
            claim.setdefault("agree", claim["low"] is not None and claim["low"] == claim["high"])
    if "outline" not in run:
        shown = with_names_only(run) if is_verbatim(run) else run
        run["outline"] = older_outline.outline(run, shown["settings"])
    if "definitions" not in run:
        mentioned = mentioned_metrics(run, metrics["metric"])
        run["definitions"] = older_definitions.definitions(run, mentioned)


def _sides(claim: Mapping[str, Any], metrics: pd.DataFrame) -> list[float] | None:
    if claim["estimate"] is None:
        return None
    written = (side for side in (claim["left"], claim["right"]) if isinstance(side, dict))
    selectors = claim.get("judged") or [{"metric": claim["metric"]} | side for side in written]
    rows = [select(metrics, selector, last=True) for selector in selectors]
    return side_means(rows, claim["right"], claim["over"])


def is_verbatim(run: Mapping[str, Any]) -> bool:
    """Early runs stored their recipe and their errors word for word."""
    return "shown_columns" not in run


def with_names_only(run: Mapping[str, Any]) -> dict[str, Any]:
    """A run whose plugins are not at hand to say which options may be shown. Of the texts in its
    recipe, only those stay that name a plugin, a site or a file."""
    paths = Paths()

    def options(value: Any, key: str = "") -> Any:
        if isinstance(value, Mapping) and key not in ("arguments", "inputs", "config"):
            return {name: options(inner, name.rpartition(".")[2]) for name, inner in value.items()}
        if isinstance(value, list) and (key in (*_NAMES, "probes") or holds_plugins(value)):
            return [options(inner, "use" if key == "probes" else key) for inner in value]
        if isinstance(value, str) and (key in _NAMES or value.startswith("<private")):
            return paths.in_option(value)
        return withheld(value, lambda plain: plain)

    def texts(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: texts(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(texts, value))
        return paths.in_text(value) if isinstance(value, str) else value

    recipe = {k: options(v, k) if k in OF_PLUGINS else texts(v) for k, v in run["recipe"].items()}
    cells = [cell | {"error": texts(cell["error"])} for cell in run["cells"]]
    said = {key: texts(run[key]) for key in ("notes", "claims", "data") if key in run}
    own = {"recipe": recipe, "settings": options(run["settings"]), "cells": cells}
    return {"shown_columns": ["reference"], **run, **said, **own}


# Before `run.json` listed its files and its origin, these were told from what the folder holds.


def own_files(folder: Path, run: Mapping[str, Any]) -> dict[str, str]:
    """The files that the run wrote and that nobody edits, with the digests that they have now."""
    names = ["metrics.parquet", "outputs.jsonl", "findings.json", *weight_files(run)]
    for entry in run.get("artifacts", ()):
        names.append(entry["file"])
        if entry["folder"] and is_own_name(entry["folder"]):
            inside = [f"{entry['folder']}/{name}" for name in listing(folder / entry["folder"])]
            names += [name for name in inside if _predates_run(folder, name)]
    if _predates_run(folder, REPORT):
        names.append(REPORT)
    present = (name for name in names if is_own_name(name) and (folder / name).is_file())
    return {name: digest_file(folder / name) for name in present}


def _predates_run(folder: Path, name: str) -> bool:
    """`run.json` was written last."""
    file = folder / name
    return file.is_file() and file.stat().st_mtime <= (folder / "run.json").stat().st_mtime


def figures(folder: Path) -> list[str]:
    """Those that are named after the result's charts. Nothing says whether they were edited."""
    try:
        findings = json.loads((folder / "findings.json").read_bytes())
    except (OSError, ValueError):
        return []
    slugs = "|".join(slug(finding["title"]) for finding in findings)
    named = re.compile(rf"\d\d+-({slugs})\.(svg|png|pdf|csv)")
    return [f"figures/{name}" for name in listing(folder / "figures") if named.fullmatch(name)]


def is_same_recipe(
    run: Mapping[str, Any], written: Mapping[str, Any], outline: Collection[str], copied: bool
) -> bool:
    """Whether a recipe has the model and data of that run, and its stages, probes and interventions.
    One that was `copied`, and whose original is still there, must also have their options."""
    keys = ["model", "data"]
    if copied:
        keys += ["stages", "interventions", "arms", "axes"]
    # Such a run holds its recipe word for word.
    if any(run["recipe"].get(key) != plain(written.get(key), _named) for key in keys):
        return False
    parts = []
    for arm in run["settings"].values():
        for name, stage in arm["stages"].items():
            parts += stage_marks(name, stage["use"], [probe["use"] for probe in stage["probes"]])
        parts += [intervention_mark(item["use"]) for item in arm["interventions"].values()]
    return set(parts) <= set(outline)


def _named(value: Any) -> str:
    name = getattr(value, "__name__", type(value).__name__)
    return str(value) if isinstance(value, PathLike) else f"<{name}>"
