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

from probekit.report.baselines import baselines
from probekit.report.findings import OutputView
from probekit.report.reportable import Reportable
from probekit.report.templates import TEMPLATES, script

_OWN_COLUMNS = {
    "cell",
    "example",
    "input",
    "output",
    "input_ids",
    "output_ids",
    "tokens",
    "eos",
    "steps",
}


_MOST_PAIRS = 20_000


def render_outputs(
    view: OutputView, result: Reportable, counted: Sequence[Mapping[str, Any]] = ()
) -> Markup:
    """One self-contained viewer. A page may hold several. `counted` are baselines that the page
    counts changes against elsewhere."""
    payload = _payload(view, result, counted)
    data = htmlsafe_json_dumps(payload, json.dumps, ensure_ascii=False, separators=(",", ":"))
    code = script("address.js", "outputs_text.js", "outputs_state.js", "outputs.js")
    return Markup(TEMPLATES.get_template("outputs.html.j2").render(data=data, script=code))


def link_to_changed(baseline: Mapping[str, Any]) -> str:
    """To the page's first viewer, showing every output that differs from that baseline."""
    return "#" + urlencode({"v1.baseline": _key(baseline), "v1.show": "changed", "v1.at": "all"})


def _key(baseline: Mapping[str, Any]) -> str:
    whole = {
        k: int(v) if isinstance(v, float) and v.is_integer() else v for k, v in baseline.items()
    }
    return ",".join(f"{name}:{whole[name]}" for name in sorted(whole))


def _baselines(
    result: Reportable,
    wanted: Sequence[Mapping[str, Any]],
    values: Mapping[str, list[Any]],
    order: Mapping[tuple[str, str], int],
) -> Iterator[dict[str, Any]]:
    """Those that the reader can choose: the `wanted`, then the values of single axes."""
    axes = {name: own for name, own in values.items() if name != "stage" and own[1:]}
    few = len(order) * sum(map(len, axes.values())) <= _MOST_PAIRS
    singles = ({name: value} for name, own in axes.items() for value in (own if few else own[:1]))
    for key, baseline in {_key(each): each for each in (*wanted, *singles)}.items():
        at = {name: values[name].index(v) for name, v in baseline.items() if v in values[name]}
        if len(at) == len(baseline):
            found = baselines(result, baseline)
            partners = ((found[cell], stage) for cell, stage in order)
            yield {
                "key": key,
                "at": at,
                "of": [
                    order.get((fits[0], stage)) if len(fits) == 1 else None
                    for fits, stage in partners
                ],
            }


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
    measures = [name for name in extra if name in metrics]
    columns = [
        name for name in extra if name not in metrics and name in result.run["shown_columns"]
    ]

    settings = _settings(result, outputs)
    values = {name: _values([each[name] for each in settings.values()]) for name in names}
    order = {key: index for index, key in enumerate(settings)}
    examples, sources, texts, tokens = _Pool(), _Pool(), _Pool(), _Pool()
    rows = [
        [
            order[row["cell"], row["stage"]],
            examples[str(row["example"])],
            sources[tuple(_text(row.get(name)) for name in ("input", *columns))],
            texts[row["output"], tuple(row["output_ids"]), tuple(tokens[t] for t in row["tokens"])],
            int(bool(row["eos"])),
            [_rounded(row[name]) for name in measures],
            _steps(row.get("steps"), tokens),
        ]
        for row in outputs
    ]
    parts = [{name: value} for name, value in view.native.items()]
    wanted = [each for each in (view.native, *counted, *parts) if each]
    return {
        "axes": [{"name": name, "labels": _labels(values[name])} for name in names],
        "knob": view.knob,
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
        "sources": list(sources),
        "texts": list(texts),
        "tokens": list(tokens),
        "outputs": rows,
    }


def _settings(
    result: Reportable, outputs: list[dict[str, Any]]
) -> dict[tuple[str, str], dict[str, Any]]:
    """Each cell in each stage where it wrote something. A failed cell is in every stage, as a gap."""
    written = dict.fromkeys((row["cell"], row["stage"]) for row in outputs)
    stages = dict.fromkeys(stage for _, stage in written)
    cells = result.cells.astype(object)
    return {
        (cell["cell"], stage): cell | {"stage": stage}
        for cell in cells.where(cells.notna(), None).to_dict("records")
        for stage in stages
        if (cell["cell"], stage) in written or cell["error"]
    }


def _values(found: list[Any]) -> list[Any]:
    """Numbers rise. Anything else stays in the recipe's order."""
    distinct = [value for value in dict.fromkeys(found) if value is not None]
    return sorted(distinct) if all(isinstance(v, int | float) for v in distinct) else distinct


def _labels(values: list[Any]) -> list[str]:
    """Three digits, where that tells the values apart."""
    whole = [int(v) if isinstance(v, float) and v.is_integer() else v for v in values]
    short = [f"{v:.3g}" if isinstance(v, float) else str(v) for v in whole]
    return short if len(set(short)) == len(short) else list(map(str, whole))


def _text(value: Any) -> str | None:
    if isinstance(value, list | dict):  # a chat
        return json.dumps(value, ensure_ascii=False)
    return None if value is None else str(value)


def _rounded(value: Any) -> float | None:
    return None if value is None or not math.isfinite(value) else float(f"{value:.4g}")


def _steps(steps: Mapping[str, Any] | None, tokens: _Pool) -> list[list[int]] | None:
    """For each step, in thousandths: entropy, EOS probability, then each candidate and its share."""
    if not steps:
        return None
    return [
        [
            round(1000 * entropy),
            round(1000 * eos),
            *(part for text, p in top for part in (tokens[text], round(1000 * p))),
        ]
        for entropy, eos, top in zip(
            steps["entropy"], steps["eos_probability"], steps["top"], strict=True
        )
    ]
