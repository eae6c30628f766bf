"""Activations token by token: streamed to disk, or searched for a unit's top examples."""

import heapq
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

import probekit as pk
from probekit import kit

_AROUND = 24  # tokens shown on each side of a peak


class Read(NamedTuple):
    """One example at the chosen positions."""

    example: str
    ids: list[int]
    positions: list[int]
    values: dict[str, Tensor]
    """By site, `[position, ...]`."""


class _ByToken(pk.Probe):
    site: Annotated[pk.Many[str], Field(min_length=1)]
    """The sites to read."""
    positions: Annotated[pk.Many[kit.Position], Field(min_length=1)] = ("prompt",)
    """The tokens to read."""

    def check(self, cell: pk.Cell) -> None:
        cell.model.find_sites(kit.not_added(self.site))
        for batch in cell.examples.batches(1024):
            cell.model.find_positions(batch, self.positions)

    def batches(self, cell: pk.Cell) -> Iterator[list[Read]]:
        model = cell.model
        for batch in _in_order(model, cell.examples):
            activations = model.activations(
                batch, self.site, positions=self.positions, pool=None, inputs=cell.inputs
            )
            feed, reads = model.feed(batch), []
            names, ids, lengths = batch.column("id"), feed.ids.tolist(), feed.mask.sum(1).tolist()
            for row, at in enumerate(model.find_positions(batch, self.positions)):
                values = {site: x[row, : len(at)] for site, x in activations.items()}
                reads.append(Read(names[row], ids[row][: lengths[row]], at, values))
            yield reads


def _in_order(model: pk.Model, examples: pk.Split) -> Iterator[pk.Split]:
    """Neighbouring examples together, as many as have the tokens of one pass once they are padded."""
    for part in examples.batches(1024):
        start, longest = 0, 0
        for index, ids in enumerate(model.prompt_ids(part) or ()):
            longest = max(longest, len(ids))
            if index > start and (index + 1 - start) * longest > model.batch_tokens:
                yield part.take(range(start, index))
                start, longest = index, len(ids)
        yield part.take(range(start, len(part)))


def _pieces(model: pk.Model, ids: Sequence[int]) -> list[str]:
    return [str(token) if model.tokenizer is None else model.codec.piece(token) for token in ids]


class SaveActivations(_ByToken):
    """Stream sites into a `datasets` folder, with a row for each token, in memory that stays level.

    The columns are `example`, `position`, `token_id`, `token` and each site, as one float32 vector.
    `result.artifact("activations").folder` is where to point `datasets.load_from_disk`.
    """

    metrics: ClassVar = ("saved_tokens",)
    makes: ClassVar = ("activations",)
    writes_files: ClassVar = True

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row | pk.Artifact]:
        import datasets
        import pyarrow as pa

        folder, count = cell.new_folder(), 0
        tables = (_table(cell.model, reads) for reads in self.batches(cell))
        table = next(filter(len, tables), None)
        if table is None:
            raise pk.InputError("No example has a token at the positions of save_activations.")
        # The library lays the folder out for one row, and the rows then stream into its one file.
        datasets.Dataset(table.slice(0, 1)).save_to_disk(folder)
        [shard] = map(str, folder.glob("*.arrow"))
        with pa.OSFile(shard, "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            while table is not None:
                writer.write_table(table)
                count, table = count + len(table), next(tables, None)
        yield {"metric": "saved_tokens", "value": count}
        yield pk.Artifact("activations", {}, {"site": list(self.site)}, folder)


def _table(model: pk.Model, reads: Sequence[Read]) -> Any:
    import pyarrow as pa

    ids = [read.ids[at] for read in reads for at in read.positions]
    columns = {
        "example": pa.array([read.example for read in reads for _ in read.positions], pa.string()),
        "position": pa.array([at for read in reads for at in read.positions], pa.int32()),
        "token_id": pa.array(ids, pa.int32()),
        "token": pa.array(_pieces(model, ids), pa.string()),
    }
    for site in reads[0].values:
        x = torch.cat([read.values[site] for read in reads]).float()
        width = x.shape[1:].numel()
        columns[site] = pa.FixedSizeListArray.from_arrays(x.flatten().numpy(), width)
    return pa.table(columns)


class TopExamples(_ByToken):
    """Show in the report the examples on which a feature or neuron is most active, with their tokens
    shaded. `peak` is each example's greatest value of each `feature`."""

    metrics: ClassVar = ("peak",)
    columns: ClassVar = ("peak_of",)

    features: Annotated[pk.Many[NonNegativeInt], Field(min_length=1)]
    """Units of the site's last axis."""
    count: PositiveInt = 8
    """How many examples to show for each feature."""

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row | pk.Finding]:
        best: dict[str, list[tuple[float, int, Any]]] = {}
        reads = (read for batch in self.batches(cell) for read in batch if read.positions)
        for number, read in enumerate(reads):
            row = {"metric": "peak", "example": read.example}
            for site, x in read.values.items():
                x = x[:, 0] if x.shape[1:-1] == (1,) else x  # one head
                if x.ndim != 2 or max(self.features) >= x.shape[1]:
                    raise pk.InputError(
                        f'"{site}" has the shape {list(x.shape[1:])} at a token, so no feature '
                        f"{max(self.features)}."
                    )
                by_feature = x[:, self.features].T.tolist()
                for feature, values in zip(self.features, by_feature, strict=True):
                    name, peak = f"{site}[{feature}]", max(values)
                    yield row | {"value": peak, "peak_of": name}
                    entry = peak, -number, (Read(*read[:3], {}), values)
                    best[name] = heapq.nlargest(self.count, [*best.get(name, ()), entry])
        for name, entries in best.items():
            lines = [_line(cell.model, *shown) for peak, _, shown in entries if peak]
            caption = "Stronger shading is more active." if lines else "It is zero at every token."
            yield pk.Shaded(f"Top examples of {name}", lines, caption)


def _line(model: pk.Model, read: Read, values: list[float]) -> tuple[str, list[str], list[float]]:
    by_position, peak = dict(zip(read.positions, values, strict=True)), max(values)
    at = read.positions[values.index(peak)]
    shown = range(max(0, at - _AROUND), min(len(read.ids), at + _AROUND + 1))
    tokens = _pieces(model, [read.ids[n] for n in shown])
    return f"{read.example}: {peak:.3g}", tokens, [by_position.get(n, 0) for n in shown]
