"""The viewer of generated texts.

The page holds the outputs as compact JSON, and its script draws only what is in view, as text
nodes. So the page opens quickly with many outputs, and no output is ever read as markup.
"""

import json
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from probekit.claims import unscored
from probekit.data.frames import as_rows
from probekit.ground.words import as_written, rounded
from probekit.report.baselines import baselines
from probekit.report.findings import OutputView, Reportable
from probekit.report.templates import TEMPLATES, script

_PARTS = (
    "text",
    "data",
    "choices",
    "view",
    "paging",
    "tokens",
    "sheet",
    "list",
    "controls",
    "outputs",
)
_SCRIPTS = "address.js", *(f"viewer/{part}.js" for part in _PARTS)
_OWN_COLUMNS = {"cell", "example", "input", "output", "input_ids", "output_ids"}
_OWN_COLUMNS |= {"tokens", "eos", "steps"}
_MOST_PAIRS = 20_000


def render_outputs(
    view: OutputView, result: Reportable, counted: Sequence[Mapping[str, Any]] = ()
) -> Markup:
    """One self-contained viewer. A page may hold several. `counted` are baselines that the page
    counts changes against elsewhere."""
    payload = _payload(view, result, list(map(_of_cells, counted)))
    data = htmlsafe_json_dumps(payload, json.dumps, ensure_ascii=False, separators=(",", ":"))
    template = TEMPLATES.get_template("viewer/outputs.html.j2")
    return Markup(template.render(title=view.title, data=data, script=script(*_SCRIPTS)))


def link_to_changed(baseline: Mapping[str, Any]) -> str:
    """To the page's first viewer, showing every output that differs from that baseline. If it names
    a `stage`, only that stage's are shown."""
    choices = {"v1.baseline": _key(_of_cells(baseline)), "v1.show": "changed", "v1.at": "all"}
    if "stage" in baseline:
        choices["v1.at.stage"] = baseline["stage"]
    return "#" + urlencode(choices)


def _of_cells(baseline: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in baseline.items() if name != "stage"}


def _key(baseline: Mapping[str, Any]) -> str:
    return ",".join(f"{name}:{as_written(baseline[name])}" for name in sorted(baseline))


def _baselines(
    result: Reportable,
    wanted: Sequence[Mapping[str, Any]],
    values: Mapping[str, list[Any]],
    order: Mapping[tuple[str, str], int],
) -> Iterator[dict[str, Any]]:
    """Those that the reader can choose: the `wanted`, then the values of single axes."""
    axes = {name: labels for name, labels in values.items() if name != "stage" and labels[1:]}
    if len(order) * sum(map(len, axes.values())) > _MOST_PAIRS:
        axes = {name: labels[:1] for name, labels in axes.items()}
    singles = ({name: value} for name, labels in axes.items() for value in labels)
    for key, baseline in {_key(option): option for option in (*wanted, *singles)}.items():
        at = {name: values[name].index(v) for name, v in baseline.items() if v in values[name]}
        if len(at) == len(baseline):
            fits = baselines(result, baseline)
            clear = {cell: names[0] for cell, names in fits.items() if len(names) == 1}
            of = [order.get((clear.get(cell, ""), stage)) for cell, stage in order]
            yield {"key": key, "at": at, "of": of}


class _Pool(dict[Hashable, int]):
    """Numbers each distinct value, so that the page holds it once."""

    def __missing__(self, value: Hashable) -> int:
        self[value] = len(self)
        return self[value]


def _payload(
    view: OutputView, result: Reportable, counted: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    frame = result.outputs.astype(object)
    outputs = frame.where(frame.notna(), None).to_dict("records")
    names = ["arm", *result.axes, "seed", "stage"]
    metrics = set(result.metrics["metric"])
    extra = [name for name in frame if name not in {*_OWN_COLUMNS, *names}]
    # A column of the data may share its name with the metric of a stage that wrote no text.
    of_texts = set(result.metrics["metric"][result.metrics["stage"].isin(set(frame["stage"]))])
    measures = [name for name in extra if name in of_texts]
    scores = [name.removesuffix(unscored.SUFFIX) for name in measures]
    measures += [name for name in dict.fromkeys(scores) if name not in frame]  # no output has it
    shown = set(result.run["shown_columns"]) - metrics
    columns = [name for name in extra if name in shown]

    settings = _settings(result, outputs)
    values = {name: _values([at[name] for at in settings.values()]) for name in names}
    order = {key: index for index, key in enumerate(settings)}
    examples, inputs, texts, tokens = _Pool(), _Pool(), _Pool(), _Pool()
    rows = [
        [
            order[row["cell"], row["stage"]],
            examples[str(row["example"])],
            inputs[tuple(_text(row.get(name)) for name in ("input", *columns))],
            texts[row["output"], tuple(row["output_ids"]), tuple(tokens[t] for t in row["tokens"])],
            int(bool(row["eos"])),
            [_number(row.get(name)) for name in measures],
            _steps(row.get("steps"), tokens),
        ]
        for row in outputs
    ]
    parts = [{name: value} for name, value in view.native.items()]
    wanted = [baseline for baseline in (view.native, *counted, *parts) if baseline]
    return {
        "axes": [{"name": name, "labels": _labels(values[name])} for name in names],
        "knob": view.knob,
        "stage": _opening_stage(outputs, values["stage"]),
        "baselines": list(_baselines(result, wanted, values, order)),
        "counted": list(map(_key, counted)),
        "native": _key(view.native) if view.native else None,
        "settings": [
            {
                "cell": cell,
                "failed": bool(at["error"]),
                "at": {n: None if at[n] is None else values[n].index(at[n]) for n in names},
            }
            for (cell, _), at in settings.items()
        ],
        "columns": columns,
        "measures": measures,
        "examples": list(examples),
        "sources": list(inputs),
        "texts": list(texts),
        "tokens": list(tokens),
        "outputs": rows,
    }


def _opening_stage(outputs: list[dict[str, Any]], stages: list[str]) -> int:
    """The first in which cells of one seed wrote different texts. Earlier ones have nothing to compare."""
    texts: dict[tuple[Any, ...], str] = {}
    differing = set()
    for row in outputs:
        key = row["stage"], row["seed"], row["example"]
        if texts.setdefault(key, row["output"]) != row["output"]:
            differing.add(row["stage"])
    return min(map(stages.index, differing), default=0)


def _settings(
    result: Reportable, outputs: list[dict[str, Any]]
) -> dict[tuple[str, str], dict[str, Any]]:
    """Each cell in each stage where it wrote something. A failed cell is in every stage, as a gap."""
    written = dict.fromkeys((row["cell"], row["stage"]) for row in outputs)
    stages = dict.fromkeys(stage for _, stage in written)
    return {
        (cell["cell"], stage): cell | {"stage": stage}
        for cell in as_rows(result.cells)
        for stage in stages
        if (cell["cell"], stage) in written or cell["error"]
    }


def _values(column: list[Any]) -> list[Any]:
    """Numbers rise. Anything else stays in the recipe's order."""
    distinct = [value for value in dict.fromkeys(column) if value is not None]
    return sorted(distinct) if all(isinstance(v, int | float) for v in distinct) else distinct


def _labels(values: list[Any]) -> list[str]:
    """Three digits, where that tells the values apart."""
    whole = list(map(as_written, values))
    short = [rounded(v, 3) if isinstance(v, float) else str(v) for v in whole]
    return short if len(set(short)) == len(short) else list(map(str, whole))


def _text(value: Any) -> str | None:
    if isinstance(value, list | dict):  # a chat
        return json.dumps(value, ensure_ascii=False)
    return None if value is None else str(value)


def _number(value: Any) -> float | None:
    """Not rounded, or a bound would let in values that lie just beyond it."""
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _steps(steps: Mapping[str, Any] | None, tokens: _Pool) -> list[list[int]] | None:
    """For each step, in thousandths: entropy, EOS probability, then each candidate and its share."""
    if not steps:
        return None
    rows = []
    for entropy, eos, top in zip(
        steps["entropy"], steps["eos_probability"], steps["top"], strict=True
    ):
        shares = (part for text, p in top for part in (tokens[text], round(1000 * p)))
        rows.append([round(1000 * entropy), round(1000 * eos), *shares])
    return rows
