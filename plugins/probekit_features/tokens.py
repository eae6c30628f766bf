"""Activations token by token: shown, streamed to disk, or searched for a unit's top examples."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_basics.edits.values import Vector, by_site
from probekit_features.along import along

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

    def batches(self, cell: pk.Cell, examples: pk.Split) -> Iterator[list[Read]]:
        model = cell.model
        in_decoder = _in_decoder(model, self.site)
        for batch in _in_order(model, examples):
            activations = model.activations(
                batch, self.site, positions=self.positions, pool=None, inputs=cell.inputs
            )
            feed, reads = model.feed(batch), []
            tokens: Any = feed.main if in_decoder else feed
            names, ids = batch.column("id"), tokens.ids.tolist()
            lengths = tokens.mask.sum(1).tolist()
            if in_decoder:
                slots, real = tokens.gather(self.positions)
                positions = [at[held].tolist() for at, held in zip(slots, real, strict=True)]
            else:
                positions = model.find_positions(batch, self.positions)
            for row, at in enumerate(positions):
                values = {site: x[row, : len(at)] for site, x in activations.items()}
                reads.append(Read(names[row], ids[row][: lengths[row]], at, values))
            yield reads


def _in_decoder(model: pk.Model, names: Sequence[str]) -> bool:
    """Whether the sites have the tokens of a decoder behind an encoder, and not those of the text."""
    if not model.traits.encoder_decoder:
        return False
    by_side = {site.in_encoder: site.name for site in model.find_sites(kit.not_added(names))}
    if len(by_side) > 1:
        raise pk.InputError(
            f'"{by_side[True]}" has the encoder\'s tokens and "{by_side[False]}" the '
            "decoder's. Read them with one probe each."
        )
    return False in by_side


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


class TokenValues(_ByToken):
    """A value for each token, which the report shows as shaded text: a unit of a site, such as a
    neuron or an SAE's feature, or the projection on a direction.

    `token_value` has the columns `token_position`, `token` and `value_of`.
    """

    metrics: ClassVar = ("token_value",)
    metric_definitions: ClassVar = {
        "token_value": (
            "At one token, the value of a unit, or the activation's component along a direction."
        ),
    }
    columns: ClassVar = ("token_position", "token", "value_of")
    makes: ClassVar = ()

    features: Annotated[pk.Many[NonNegativeInt], Field(min_length=1)] | None = None
    """Units of the site's last axis."""
    direction: Vector | None = None
    """In place of `features`: numbers, a tensor or an artifact. It is taken at length 1."""
    count: PositiveInt | None = None
    """Read only so many examples, from the first on."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.features is None) == (self.direction is None):
            raise ValueError("give one of `features` and `direction`")
        return self

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        directions = {} if self.features else by_site(self.direction, cell.model, self.site)
        examples = cell.examples.take(range(len(cell.examples))[: self.count])
        for read in chain.from_iterable(self.batches(cell, examples)):
            tokens = cell.model.pieces([read.ids[at] for at in read.positions])
            for site, x in read.values.items():
                for name, values in self._values(site, x, directions).items():
                    row = {"metric": "token_value", "example": read.example, "value_of": name}
                    for at, token, value in zip(read.positions, tokens, values, strict=True):
                        yield row | {"token_position": at, "token": token, "value": value}

    def _values(
        self, site: str, x: Tensor, directions: dict[str, Tensor]
    ) -> dict[str, list[float]]:
        if self.features:
            return _by_feature(site, x, self.features)
        return {site: along(directions[site], x, site).tolist()}


def _by_feature(site: str, x: Tensor, features: Sequence[int]) -> dict[str, list[float]]:
    """From `[position, unit]`, each feature's values by its name."""
    x = x[:, 0] if x.shape[1:-1] == (1,) else x  # one head
    if x.ndim != 2 or max(features) >= x.shape[1]:
        raise pk.InputError(
            f'"{site}" has the shape {list(x.shape[1:])} at a token, so no feature {max(features)}.'
        )
    return {f"{site}[{feature}]": x[:, feature].tolist() for feature in features}


class SaveActivations(_ByToken):
    """Stream sites into a `datasets` folder, with a row for each token, in memory that stays level.

    The columns are `example`, `position`, `token_id`, `token` and each site, as one float32 vector.
    `result.artifact("activations").folder` is where to point `datasets.load_from_disk`.
    """

    metrics: ClassVar = ("saved_tokens",)
    metric_definitions: ClassVar = {
        "saved_tokens": "The number of tokens whose activations were saved.",
    }
    makes: ClassVar = ("activations",)
    writes_files: ClassVar = True

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row | pk.Artifact]:
        import datasets
        import pyarrow as pa

        folder, count = cell.new_folder(), 0
        tables = (_table(cell.model, reads) for reads in self.batches(cell, cell.examples))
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
        "token": pa.array(model.pieces(ids), pa.string()),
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
    metric_definitions: ClassVar = {
        "peak": "The greatest value that a feature or neuron takes at any token of an example.",
    }
    columns: ClassVar = ("peak_of",)

    features: Annotated[pk.Many[NonNegativeInt], Field(min_length=1)]
    """Units of the site's last axis."""
    count: PositiveInt = 8
    """How many examples to show for each feature."""

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row | pk.Finding]:
        best: dict[str, list[tuple[float, int, Any]]] = {}
        reads = (
            read for batch in self.batches(cell, cell.examples) for read in batch if read.positions
        )
        for number, read in enumerate(reads):
            row = {"metric": "peak", "example": read.example}
            for site, x in read.values.items():
                for name, values in _by_feature(site, x, self.features).items():
                    peak = max(values)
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
    tokens = model.pieces([read.ids[n] for n in shown])
    return f"{read.example}: {peak:.3g}", tokens, [by_position.get(n, 0) for n in shown]
