"""Several runs side by side: what differs between them, and their charts laid over each other."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from probekit.components.analyses import DEFAULT_ANALYSIS, Analysis
from probekit.components.registry import Registry
from probekit.ground.digests import digest_bytes
from probekit.ground.errors import InputError
from probekit.ground.storage import atomic
from probekit.report.definitions import Definitions
from probekit.report.findings import as_data
from probekit.report.page import Page, framed
from probekit.results import differences
from probekit.results.definitions import gathered
from probekit.results.matrices import with_matrices
from probekit.results.result import Result, load


class Comparison:
    """Made by `compare`. In a notebook it shows its page."""

    def __init__(self, results: Mapping[str, Result]) -> None:
        self.results = results
        """The runs, by their names."""
        self.differences = differences.between(results)
        """The tables as `pk.Table`, each with a caption that sums it up."""
        self.tables = {table.title: table.frame for table in self.differences}
        """By their titles. Each but that of the verdicts has only what differs."""

    @property
    def figures(self) -> dict[str, Any]:
        """The charts in which the runs are laid over each other, by title."""
        return dict(self._page.figures)

    def save(self, path: str | PathLike[str]) -> None:
        """As one page that needs no network. It replaces no file but an unedited comparison."""
        file = Path(path).expanduser()
        if file.exists() and (file.is_dir() or not _is_sealed(file.read_bytes())):
            raise InputError(
                f"{file} exists, and is no comparison as probekit left it. Name another file."
            )
        page = self._page.html.encode(errors="backslashreplace")
        with atomic(file) as temporary:
            temporary.write_bytes(page + _seal(page))

    @cached_property
    def _page(self) -> Page:
        page = Page()
        tables = [page.drawn(as_data(table)) for table in self.differences if len(table.frame)]
        charts = [page.drawn(chart | {"cells": ()}) for chart in self._charts()]
        runs = {name: result.run for name, result in self.results.items()}
        said = {table.title: table.caption for table in self.differences}
        stated = [({"run": name}, run["definitions"]) for name, run in runs.items()]
        metrics = {metric for _, definitions in stated for metric in definitions}
        defined = Definitions(gathered(stated, (), metrics), page.styles.labels)
        sections = [
            section | {"definitions": defined.of_finding(section)}
            for section in (*tables[:-1], *charts, *tables[-1:])
        ]
        page.fill("comparison.html.j2", sections, runs=runs, said=said)
        return page

    def _charts(self) -> list[dict[str, Any]]:
        """The recipes' own plain charts, or else the usual ones. Nothing of a recipe's code runs."""
        written = {}
        for result in self.results.values():
            analyses = result.recipe.get("analyses")
            for options in analyses if isinstance(analyses, list) else [analyses]:
                if isinstance(options, dict) and _overlays(options.get("use")):
                    written[repr(options)] = options
        return self._overlaid(written.values()) or self._overlaid([{"use": DEFAULT_ANALYSIS}])

    def _overlaid(self, written: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
        analyses = [
            Registry().create("analyses", f"probekit-lab:{options.pop('use')}", options)
            for options in map(dict, written)
        ]
        findings = _joined(self.results, analyses).findings
        return [finding for finding in findings if finding["kind"] != "table"]

    def _repr_html_(self) -> str:
        return framed(self._page.html)

    def __repr__(self) -> str:
        return "\n".join(f"{table.title}: {table.caption}" for table in self.differences)


def _overlays(use: object) -> bool:
    try:
        cls = Registry().find("analyses", f"probekit-lab:{use}")
    except InputError:
        return False
    return issubclass(cls, Analysis) and cls.overlays_runs


def _seal(page: bytes) -> bytes:
    return f"\n<!-- probekit comparison {digest_bytes(page)} -->\n".encode()


def _is_sealed(content: bytes) -> bool:
    return content.endswith(_seal(content[: -len(_seal(b""))]))


def _joined(results: Mapping[str, Result], analyses: Sequence[Any]) -> Result:
    """One result, with a further axis that names the run."""
    axis = "run"
    while any(axis in result.metrics for result in results.values()):
        axis += "_"
    cells, rows = [], []
    for name, result in results.items():
        for cell in result.run["cells"]:
            named = {"id": f"{name}: {cell['id']}", "axes": cell["axes"] | {axis: name}}
            cells.append(cell | named)
        table = with_matrices(result.metrics, result.run, result.read_artifact)
        cell_ids = f"{name}: " + table["cell"].astype(str)
        rows.append(table.assign(cell=cell_ids, **{axis: name}))
    axes = [*dict.fromkeys(name for result in results.values() for name in result.axes), axis]
    scales = {k: v for result in results.values() for k, v in result.run["scales"].items()}
    run = {"cells": cells, "axes": axes, "claims": [], "recipe": {}, "scales": scales}
    return Result(run, pd.concat(rows, ignore_index=True), [], analyses)


def compare(*runs: Result | str | PathLike[str], names: Sequence[str] | None = None) -> Comparison:
    """Two or more results, or their folders. The first is the one that differences are taken from."""
    if len(runs) < 2:
        raise InputError("Give two or more runs to compare.")
    results = [run if isinstance(run, Result) else load(run) for run in runs]
    if names is None:
        names = [r.folder.resolve().name if r.folder else r.run["name"] for r in results]
        if len(set(names)) < len(names):
            names = [f"{name} {number}" for number, name in enumerate(names, 1)]
    if len(set(names)) != len(runs) or len(names) != len(runs):
        raise InputError(f"The {len(runs)} runs need as many different names.")
    return Comparison(dict(zip(names, results, strict=True)))
