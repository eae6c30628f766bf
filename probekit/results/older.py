"""Folders from before `run.json` listed its files: what can be told of them from what they hold."""

import json
import re
from collections.abc import Collection, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from probekit.ground.digests import digest_file
from probekit.ground.options import plain
from probekit.results.manifest import REPORT, is_own_name, listing, weight_files
from probekit.results.origin import intervention_mark, stage_marks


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
        titles = [
            finding["title"] for finding in json.loads((folder / "findings.json").read_bytes())
        ]
    except (OSError, ValueError):
        return []
    slugs = "|".join(re.sub(r"[\W_]+", "-", title.lower()).strip("-")[:60] for title in titles)
    named = re.compile(rf"\d\d+-({slugs})\.(svg|png|pdf|csv)")
    return [f"figures/{name}" for name in listing(folder / "figures") if named.fullmatch(name)]


def recipe_file(note: object) -> Path | None:
    """`note` is what `work/origin.json` holds, which was the recipe's whole path."""
    return Path(note) if isinstance(note, str) else None


def is_same_recipe(
    run: Mapping[str, Any], written: Mapping[str, Any], outline: Collection[str], copy: bool
) -> bool:
    """Whether a recipe has the model and data of that run, and its stages, probes and interventions.
    A `copy`, whose original is still there, must also have their options."""
    keys = ["model", "data"]
    if copy:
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
