"""Scoring examples along a direction."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

import probekit as pk
from probekit import kit
from probekit_basics.edits.steering import examples_of
from probekit_basics.edits.values import Vector, by_site, check_saved
from probekit_basics.positions import check_spans
from probekit_basics.readouts.logits import Positions
from probekit_features.along import along
from probekit_features.auroc import auroc

_SHADED = 8
_BINARY = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


class Projection(pk.Probe):
    """Each example's `projection`: its activation times the direction, taken at length 1.

    With `label` also the `auroc`, which is the chance that a positive example projects higher than a
    negative one. Its 95% interval counts each `group` and each input once.
    """

    columns: ClassVar = ("projection_site",)
    makes: ClassVar = ()
    metric_scales: ClassVar = {"auroc": pk.Scale(0, 1)}
    metric_definitions: ClassVar = {
        "projection": "The component of an example's activation along the direction.",
        "auroc": (
            "The chance that a positive example lies further along the direction than a negative "
            "one. 0.5 is chance."
        ),
    }

    site: Annotated[pk.Many[str], Field(min_length=1)]
    """The sites to read. The column `projection_site` tells them apart."""
    direction: Vector
    """Numbers, a tensor in Python, or an artifact: `{from: find.direction}` or `{path: FILE}`."""
    label: str | Annotated[dict[str, str | bool], Field(min_length=1)] | None = None
    """The positive examples: the values that pick them, `{persona: cheerful}`, or a column of 0 and 1.
    In any other column they have the value that the direction was found `toward`."""
    pool: Literal["mean", "last"] = "last"
    """Over each example's tokens at `positions`."""
    positions: Positions = None
    """The tokens that are pooled. Default: the whole prompt."""

    @property
    def metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("projection", "auroc") if self.label else ("projection",)

    def companions(self) -> Sequence[Mapping[str, Any]]:
        options = {"site": self.site, "positions": self.positions or "prompt", "count": _SHADED}
        return [{"use": "token_values", "direction": self.direction, **options}]

    def check(self, cell: pk.Cell) -> None:
        cell.model.find_sites(kit.not_added(self.site))
        cell.model.prompt_ids(cell.examples)
        check_spans(cell.model, cell.examples, self.positions or ())
        check_saved(self.direction, cell.model)
        awaited = isinstance(self.direction, pk.ArtifactSource) and self.direction.maker
        if isinstance(self.label, str) and awaited:
            cell.examples.column(self.label)
        elif self.label:
            self._positives(cell)

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        directions = by_site(self.direction, cell.model, self.site)
        activations = cell.model.activations(
            cell.examples,
            list(directions),
            positions=self.positions,
            pool=self.pool,
            inputs=cell.inputs,
        )
        for site, x in activations.items():
            values = along(directions[site], x, site).numpy()
            about = {"projection_site": site}
            for example, value in zip(cell.examples.column("id"), values, strict=True):
                yield {"metric": "projection", "value": value, "example": example, **about}
            if self.label:
                area, low, high = auroc(values, self._positives(cell), kit.units(cell.examples))
                yield {"metric": "auroc", "value": area, "low": low, "high": high, **about}

    def _positives(self, cell: pk.Cell) -> np.ndarray:
        examples, label = cell.examples, self.label
        if isinstance(label, str):
            values = [str(value).lower() for value in examples.column(label)]
            if set(values) <= _BINARY.keys():
                return _with_both(np.array([_BINARY[value] for value in values]))
            label = self._toward(cell.model, label)
        assert label is not None
        picked = set(examples_of(label, examples).column("id"))
        return _with_both(np.array([name in picked for name in examples.column("id")]))

    def _toward(self, model: pk.Model, column: str) -> dict[str, str | bool]:
        source = self.direction
        toward = (
            source.load(model).about.get("toward")
            if isinstance(source, pk.ArtifactSource)
            else None
        )
        if not isinstance(toward, dict) or column not in toward:
            raise pk.InputError(
                f'projection: "{column}" does not hold 0 and 1, so say which examples are positive: '
                f"`label: {{{column}: VALUE}}`."
            )
        return {column: toward[column]}


def _with_both(positives: np.ndarray) -> np.ndarray:
    if positives.all() or not positives.any():
        raise pk.InputError("projection: an AUROC needs both positive and negative examples.")
    return positives
