"""A finished run, fresh or loaded from its folder."""

import json
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Any, Protocol

import pandas as pd
from torch import Tensor

from probekit.claims.scales import Scale
from probekit.claims.selectors import NUMBERS, partners, select, varying
from probekit.ground.errors import InputError, cause, suggest
from probekit.ground.options import as_tuple
from probekit.ground.tensor_files import open_tensors
from probekit.ground.words import number, printable
from probekit.report.findings import Finding, Reportable, as_data
from probekit.report.style import Styles
from probekit.results import older, older_charts
from probekit.results.artifacts import Artifact, read
from probekit.results.manifest import Damaged, checked, read_run, reading
from probekit.results.matrices import with_matrices
from probekit.results.tables import frame_of, restored

if TYPE_CHECKING:
    from probekit.report.figures import Figure, Figures

_MOST_SHOWN, _PRINTED_METRICS, _PRINTED_ROWS = 40, 6, 10
_CLAIM_COLUMNS = ("says", "verdict", "estimate", "low", "high", "over", "n", "reason")
_OUTPUT_COLUMNS = ("cell", "arm", "seed", "stage", "example", "input", "output")


class Analyser(Protocol):
    """A `pk.Analysis`, as a result knows one."""

    @property
    def use(self) -> str: ...

    def analyse(self, result: "Result") -> Iterable[Finding]: ...


class Result:
    """Made by `run`, `measure` and `load`. In a notebook it shows its report, or its pictures."""

    def __init__(
        self,
        run: dict[str, Any],
        metrics: pd.DataFrame,
        outputs: Sequence[dict[str, Any]],
        analyses: Sequence[Analyser] = (),
        artifacts: Mapping[str, Artifact] = {},
        withhold: Callable[[str], str] = str,
    ) -> None:
        """`artifacts` are those not yet on disk, by the file that each will have. `withhold` takes
        private values out of an analysis's error."""
        self.run = run
        """The contents of `run.json`."""
        self.metrics = metrics
        """One row a measurement. A failed cell has none. Scores that are stored as a matrix are only
        in `rows`."""
        self.folder: Path | None = None
        """Where it is stored. None if the run had no `out`."""
        self.shown: list[dict[str, Any]] = []
        """What its probes yielded for the report. Only a fresh result has them apart from `findings`."""
        self.failures: dict[str, tuple[str, str]] = {}
        """By cell, the message and the traceback in full. They are not stored."""
        self.unswept: Result | None = None
        """From `measure` with `axes`: the same probes without the swept interventions."""
        self.pictures_only = False
        """In a notebook it shows only its findings, and not the whole report."""
        self._withhold = withhold
        self._read: dict[str, None] = {}
        """The metrics whose rows were asked for, since an analysis last yielded a finding."""
        self._outputs, self._analyses, self._artifacts = outputs, analyses, artifacts

    @cached_property
    def outputs(self) -> pd.DataFrame:
        """One row a generated text."""
        return frame_of(self._outputs, () if self._outputs else _OUTPUT_COLUMNS)

    @cached_property
    def claims(self) -> pd.DataFrame:
        """One row a claim, with its `verdict`, its `estimate` and that interval's `low` and `high`."""
        rows = [{name: claim[name] for name in _CLAIM_COLUMNS} for claim in self.run["claims"]]
        frame = frame_of(rows, _CLAIM_COLUMNS)
        chosen = [claim.get("chosen") for claim in self.run["claims"]]
        return frame.assign(chosen=chosen) if any(chosen) else frame

    @cached_property
    def cells(self) -> pd.DataFrame:
        """One row a cell, with its `status`: `ok` or `failed`."""
        columns = ("arm", "seed", "status", "error", "seconds")
        rows = [
            {"cell": c["id"], **{name: c[name] for name in columns}, **c["axes"]}
            for c in self.run["cells"]
        ]
        return frame_of(rows, ("cell", *columns, *self.axes))

    @cached_property
    def events(self) -> pd.DataFrame:
        """The steps after which interventions started and stopped in mid-training."""
        cells = self.run["cells"]
        rows = [{"cell": cell["id"], **event} for cell in cells for event in cell["events"]]
        return frame_of(rows, ("cell", "stage", "intervention", "event", "step"))

    @property
    def axes(self) -> list[str]:
        """The names of the swept options. Each is a column of `metrics` and of `cells`."""
        return list(self.run["axes"])

    @property
    def recipe(self) -> dict[str, Any]:
        """As written, after `set`, but for private values."""
        return self.run["recipe"]

    @property
    def pictured(self) -> list[str]:
        """The metrics that their probes draw themselves."""
        return list(self.run.get("pictured", ()))

    def fed_tokens(self, cell: str, example: str) -> dict[int, str]:
        """A prompt's tokens by position, counted from either end. They are kept for the first
        examples of each arm's first cell, and of a long prompt only near its ends."""
        views = [view for view in self.run.get("fed", ()) if view["cell"] == cell]
        prompts = [e["tokens"] for v in views for e in v["examples"] if e["example"] == example]
        if len(prompts) != 1:  # stages may feed other data under one id
            return {}
        tokens = prompts[0]
        known = next((at for at, token in enumerate(tokens) if token.get("gap")), len(tokens))
        return {at: tokens[at]["text"] for at in range(-known, known)}

    def scale(self, metric: str) -> Scale:
        """What the probes say of a metric's values, for `mean_interval`."""
        return Scale(**self.run.get("scales", {}).get(metric, {}))

    def rows(self, metric: str, /, last: bool = True, **columns: Any) -> pd.DataFrame:
        """One metric's rows, chosen by columns' values, and by default at each cell's last step."""
        return select(self._table(as_tuple(metric)), {"metric": metric, **columns}, last)

    def _table(self, metrics: Sequence[str]) -> pd.DataFrame:
        """`metrics`, with the rows of those that are stored as matrices."""
        self._read |= dict.fromkeys(metrics)
        return with_matrices(self.metrics, self.run, self.read_artifact, metrics)

    def partners(
        self, rows: pd.DataFrame, control: str | Mapping[str, Any], last: bool = True
    ) -> pd.DataFrame:
        """`rows` with the `value`, `low` and `high` of their partners in the control: an arm, or
        values of any columns. A partner has the same seed, example and other settings, as far as the
        control has them. With `last` it is at its own last step. A row without one gets NaN."""
        chosen = {"arm": control} if isinstance(control, str) else control
        selector = {"metric": list(rows["metric"].unique()), **chosen}
        side = select(self._table(as_tuple(selector["metric"])), selector, last)
        ignored = ["step", "epoch"] if last else []
        if side["arm"].nunique() == 1:
            ignored.append("arm")
        paired = partners(rows, side, chosen, ignored)
        return rows.assign(**{name: paired[name] for name in NUMBERS})

    def weights(self, cell: str, stage: str | None = None) -> dict[str, Tensor]:
        """A cell's weights by name, after a stage with `save_weights`; by default the last such."""
        saved = self.run.get("checkpoints", {})
        if not saved or self.folder is None:
            raise InputError("No weights were kept. Give the `train` stage `save_weights: true`.")
        if cell not in saved:
            raise InputError(f'No weights were kept for "{cell}". {suggest(cell, saved)}')
        if stage not in (None, *saved[cell]):
            raise InputError(f'No weights were kept after "{stage}". {suggest(stage, saved[cell])}')
        path = checked(self.folder, self.run, saved[cell][stage or list(saved[cell])[-1]])
        with reading(path), open_tensors(path) as file:
            own = file.header.get("own", {}).values()
            weights = {name: file.tensor(name) for name in file.names if name not in own}
            tied = file.header.get("tied", {})
        return weights | {alias: weights[name] for alias, name in tied.items()}

    def artifact(self, name: str, /, **selector: Any) -> Artifact:
        """What a probe made, as a mapping from names to tensors. Where cells differ in it, choose by
        `stage`, `arm`, `seed` or axes. `name` may be `STAGE.NAME`."""
        entries = self.run.get("artifacts", [])
        named = [e for e in entries if name in (e["name"], f"{e['stage']}.{e['name']}")]
        if not named:
            hint = suggest(name, dict.fromkeys(entry["name"] for entry in entries))
            raise InputError(f'There is no artifact "{name}". {hint}')
        users = pd.DataFrame(
            {" entry": index, "stage": entry["stage"], "cell": cell}
            for index, entry in enumerate(named)
            for cell in entry["cells"]
        )
        users = select(users.merge(self.cells.drop(columns="seconds")), selector, last=False)
        if users[" entry"].nunique() > 1:
            differing = varying(users.drop(columns=" entry"), [])
            raise InputError(
                f'Several artifacts are called "{name}". Choose by {", ".join(differing)}.'
            )
        return self.read_artifact(named[users[" entry"].iloc[0]])

    def read_artifact(self, entry: Mapping[str, Any]) -> Artifact:
        """The artifact of one entry of `run["artifacts"]`, which lists each with its `name`, its
        `stage` and its `cells`. Use it to go through all of them."""
        if self.folder is None:
            return self._artifacts[entry["file"]]
        folder = None
        if entry["folder"]:
            for name in self.run.get("files", ()):
                if name.startswith(entry["folder"]):
                    checked(self.folder, self.run, name)
            folder = self.folder / entry["folder"]
        if entry["file"] in self._artifacts:
            return self._artifacts[entry["file"]]
        return replace(read(checked(self.folder, self.run, entry["file"])), folder=folder)

    @cached_property
    def findings(self) -> list[dict[str, Any]]:
        """What the analyses found, each with its `kind`, `title` and `caption`."""
        findings: list[dict[str, Any]] = []
        matrices = any(entry.get("metrics") for entry in self.run.get("artifacts", ()))
        if len(self.metrics) or self._outputs or matrices:
            for analysis in self._analyses:
                try:
                    for finding in self._found_by(analysis):
                        findings.append(finding)
                except Exception as error:  # whatever a plugin raises; the others go on
                    title, why = f"The analysis {analysis.use} failed", self._withhold(cause(error))
                    findings.append({"kind": "problem", "title": title, "caption": why})
        shown = self.shown[:_MOST_SHOWN]
        return shown + findings if self.pictures_only else findings + shown

    def _found_by(self, analysis: Analyser) -> Iterator[dict[str, Any]]:
        """A chart or table gets the `metrics` that were read for it, or else for the one before."""
        self._read, read = {}, list[str]()
        for finding in map(as_data, analysis.analyse(self)):
            if finding["kind"] not in ("verdict", "outputs"):
                self._read, read = {}, list(self._read) or read
                finding["metrics"] = read
            yield finding

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The analyses' tables, by title."""
        tables = (finding for finding in self.findings if finding["kind"] == "table")
        return {t["title"]: pd.DataFrame(t["rows"], columns=t["columns"]) for t in tables}

    @property
    def figures(self) -> dict[str, "Figure | Figures"]:
        """The analyses' charts, by title. Each shows itself in a notebook, and has `styled` and `save`."""
        from probekit.report.figures import figure_of

        charts = (finding for finding in self.findings if finding["kind"] in ("chart", "charts"))
        return {chart["title"]: figure_of(chart, Styles.of(self.run)) for chart in charts}

    def _repr_html_(self) -> str:
        from probekit.report.notebook import pictures
        from probekit.report.page import framed, render

        if self.pictures_only and self.findings:
            return pictures(self.findings, Styles.of(self.run), self.run["definitions"])
        return framed(render(for_page(self)).html)

    def __repr__(self) -> str:
        failed = sum(cell["status"] == "failed" for cell in self.run["cells"])
        head = f"Result({len(self.run['cells'])} cells, {failed} failed, {len(self.metrics)} rows)"
        claims = [f"  {claim['verdict']}: {claim['says']}" for claim in self.run["claims"]]
        lines = claims or _first_rows(self.metrics) or [f"  {f['title']}" for f in self.shown]
        return printable("\n".join([head, *lines]))


def for_page(result: Result) -> Reportable:
    """What its page is made from. The result itself keeps all that its owner stored."""

    def found_by(analysis: Analyser) -> list[dict[str, Any]]:
        fresh = Result(result.run, result.metrics, [], [analysis])
        fresh.folder, fresh.outputs = result.folder, result.outputs
        return fresh.findings

    if not older.is_verbatim(result.run):
        return result
    shown = older_charts.redrawn(result, found_by)
    shown.run = older.with_names_only(result.run)
    return shown


def _first_rows(metrics: pd.DataFrame) -> list[str]:
    """For each metric its mean, or its first rows with the columns in which they differ."""
    lines = []
    for metric in metrics["metric"].unique()[:_PRINTED_METRICS]:
        rows = metrics[metrics["metric"] == metric].drop(columns=["cell", "group", "low", "high"])
        differing = [c for c in rows if c != "value" and rows[c].nunique(dropna=False) > 1]
        if differing in ([], ["example"]):
            over = f", the mean of {len(rows):,} examples" if differing else ""
            lines.append(f"  {metric}: {number(float(rows['value'].mean()))}{over}")
            continue
        first = rows[[*differing, "value"]].head(_PRINTED_ROWS)
        table = first.map(
            lambda x: repr(x) if isinstance(x, str) else number(x if x == x else None)
        )
        more = f", the first {len(first)} of {len(rows):,} rows" if len(rows) > len(first) else ""
        lines += [f"  {metric}{more}:", indent(table.to_string(index=False), "    ")]
    return lines


def load(folder: str | PathLike[str]) -> Result:
    """Open a result folder. It is data: nothing in it is run."""
    path = Path(folder).expanduser()
    run = read_run(path)
    if not run["complete"]:
        raise InputError(f"The run in {path} has not finished. Run its command again to finish it.")
    try:
        return _loaded(path, run)
    except Damaged:
        if read_run(path) == run:
            raise
    return load(path)  # a run has replaced it meanwhile


def _loaded(path: Path, run: dict[str, Any]) -> Result:
    with reading(path / "outputs.jsonl"), checked(path, run, "outputs.jsonl").open("rb") as lines:
        outputs = [json.loads(line) for line in lines]
        if len(outputs) < run.get("outputs", 0):
            raise ValueError(f"it has {len(outputs):,} of {run['outputs']:,} lines")
    with reading(path / "metrics.parquet"):
        table = pd.read_parquet(checked(path, run, "metrics.parquet"))
    result = Result(run, restored(table, run.get("long_integers", ())), outputs)
    with reading(path / "findings.json"):
        result.findings = json.loads(checked(path, run, "findings.json").read_bytes())
    if (path / "metrics.csv").exists():
        try:
            checked(path, run, "metrics.csv")
        except Damaged as error:  # the result does not rest on it, but a reader of it would
            warnings.warn(str(error), stacklevel=3)
    result.folder = path
    older.fill_in(run, result.metrics)
    return result
