"""What to know about a TreeHeap besides its outputs."""

from collections.abc import Iterable
from typing import ClassVar

import probekit as pk
from probekit_treeheap.fold import DEFAULT_DEPTH, capacity


class SourceCut(pk.Probe):
    """For each example, how many source pieces do not fit a TreeHeap's slots at the stage's depth."""

    metrics = ("source_cut",)
    metric_definitions: ClassVar = {
        "source_cut": (
            "The number of a source's tokens that do not fit the TreeHeap's slots at this depth."
        ),
    }

    def measure(self, cell: pk.Cell) -> Iterable[pk.Row]:
        room = capacity(cell.inputs.get("depth", DEFAULT_DEPTH))
        sources = cell.model.encode([*map(cell.model.input_of, cell.examples)])
        for example, ids in zip(cell.examples, sources, strict=True):
            about = {"example": example["id"], "group": example.get("group")}
            yield {"metric": "source_cut", "value": max(len(ids) - room, 0), **about}


class NativeScale(pk.Probe):
    """FOLD's own scale in a TreeHeap at the stage's depth, which `learned_scale` lets move."""

    metrics = ("native_scale",)
    metric_definitions: ClassVar = {
        "native_scale": "The scale that FOLD itself uses at this depth.",
    }
    fixed: bool = False
    """Refuse a model that learns its scale. Set it where a recipe calls one `scale` native."""

    def check(self, cell: pk.Cell) -> None:
        cell.model.find_sites("encoder.scale")
        if self.fixed and cell.model.find_parameters("encoder.scale", required=False):
            raise pk.InputError(
                "This model learns its scale, so no value of `scale` is the unedited model. Put "
                "the interventions in one arm, add an arm without any, name that arm as `native` "
                "in the analyses, and remove `fixed` from native_scale."
            )

    def measure(self, cell: pk.Cell) -> Iterable[pk.Row]:
        with cell.model.capture("encoder.scale") as seen:
            cell.model(cell.examples.take([0]), **cell.inputs)
        yield {"metric": "native_scale", "value": seen["encoder.scale"].item()}
