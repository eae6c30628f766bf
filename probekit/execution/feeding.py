"""The data of a stage that reads an earlier stage's outputs: as foreseen, and once they exist."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from probekit.components.cell import Cell
from probekit.components.datasets import FromOutputs
from probekit.components.probes import Probe
from probekit.data.data import Data
from probekit.data.splits import Examples, LazyExamples, Split
from probekit.data.units import origin_marks
from probekit.data.written import ORIGINS, OUTPUT, WRITTEN, Foreseen, group_of
from probekit.ground.digests import digest
from probekit.recipe.cell_spec import CellSpec
from probekit.stages.record import Record

_OF_THE_ROW = ("id", "group", "text", "ids", "input", "output", "output_ids", "eos")
"""No metric takes the place of these columns."""


def written_data(
    dataset: FromOutputs, writing: Cell, probes: Sequence[Probe], record: Record, tokenizer: Any
) -> Data:
    """`writing` is the cell in the stage that made `record` with `probes`."""
    prompts, metrics, rows = writing.examples, _metrics(record, probes), []
    for example, output, row in zip(prompts, record.outputs, _begun(prompts), strict=True):
        prompt, earlier = example.get(WRITTEN) or (output["input_ids"], [])
        row.pop(WRITTEN, None)
        if dataset.feeds_as_written:
            row[WRITTEN] = [prompt, [*earlier, *output["output_ids"]]]
        if WRITTEN in example or row.get("input") is None:
            row["input"] = output["input"]
        row |= {name: output[name] for name in ("output", "output_ids", "eos")}
        row |= {name: values.get(row["id"]) for name, values in metrics.items()}
        rows.append(row)
    split = _split_name(writing)
    return _like(writing.data, split, dataset.examples(rows, split, [*metrics], tokenizer))


def foreseen_data(dataset: FromOutputs, writing: Cell, spec: CellSpec, tokenizer: Any) -> Data:
    """For the checks before a run: a row for every output that may be kept."""
    prompts, probes = writing.examples, spec.stages[dataset.stage].probes
    awaited = {WRITTEN, "output", "output_ids", "eos"}
    awaited |= {name for probe in probes for name in probe.metrics or ()} - {*_OF_THE_ROW}
    awaited |= {name for item in spec.acting(dataset.stage).values() for name in item.state_metrics}
    is_open = any(probe.metrics is None for probe in probes)
    if isinstance(first := prompts[0], Foreseen):
        awaited, is_open = awaited | {*first.awaited}, is_open or first.open
        prompts = Examples(row.known for row in prompts if isinstance(row, Foreseen))
    if WRITTEN in first or prompts[0].get("input") is None:
        awaited.add("input")
    split = _split_name(writing)
    rows = [_without(row, awaited) for row in _begun(prompts)]
    known, awaited = dataset.foresee(rows, awaited, is_open, tokenizer)
    if not dataset.feeds_as_written:
        awaited.discard(WRITTEN)
    foreseen = [Foreseen(_without(row, awaited), sorted(awaited), is_open) for row in known]
    examples = LazyExamples(lambda: (foreseen, ()), lambda: digest(known.digest(), sorted(awaited)))
    return _like(writing.data, split, examples)


def count_kept(data: Data) -> int:
    """How many outputs have a row in it."""
    return len({example[OUTPUT] for split in data.splits.values() for example in split})


def _begun(prompts: Split) -> list[dict[str, Any]]:
    """The columns that a row has from its example."""
    origins: dict[str, list[str]] = {example["id"]: [] for example in prompts}
    for name, mark in origin_marks(prompts):
        origins[name].append(mark)
    return [
        {**row, "group": group_of(row), ORIGINS: origins[row["id"]], OUTPUT: row["id"]}
        for row in prompts
    ]


def _metrics(record: Record, probes: Sequence[Probe]) -> dict[str, dict[str, Any]]:
    """By name and example, those of which no output has several values."""
    rows = [row for row in record.rows if "example" in row and row["metric"] not in _OF_THE_ROW]
    counts = Counter((row["metric"], row["example"]) for row in rows)
    repeated = {metric for (metric, _), count in counts.items() if count > 1}
    stated = (name for probe in probes for name in probe.metrics or ())  # no output may have one
    metrics: dict[str, dict[str, Any]] = {
        n: {} for n in stated if n not in {*repeated, *_OF_THE_ROW}
    }
    for row in rows:
        if row["metric"] not in repeated:
            metrics.setdefault(row["metric"], {})[row["example"]] = row["value"]
    return metrics


def _split_name(cell: Cell) -> str:
    written = cell.data.split(cell.split)
    return next(name for name, split in cell.data.splits.items() if split is written)


def _like(data: Data, name: str, examples: Split) -> Data:
    return Data({name: examples}, data.tokenizer, data.vocab_size, data.note)


def _without(row: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in names}
