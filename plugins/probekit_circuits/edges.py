"""Scoring every edge at once: EAP, and EAP with integrated gradients."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_circuits.differences import Differences, averaged_sites
from probekit_circuits.graph import Graph, check_graph
from probekit_circuits.largest import SHOWN, largest
from probekit_circuits.names import Part
from probekit_circuits.pairs import check_metric, is_distance, require_slope
from probekit_circuits.replacing import Means, Replacing

_STEPS_FOR_A_DISTANCE = 5


class EdgeAttribution(Replacing, pk.Probe):
    """`edge_score`: for each edge, an estimate of how the metric changes when that edge alone carries
    its value on the source, or what `method` says. They are stored as the matrix of the artifact
    `edges`, for `circuit`, and `result.rows("edge_score")` reads that as a row for each edge."""

    metrics: ClassVar = ("edge_score",)
    metric_definitions: ClassVar = {
        "edge_score": (
            "An estimate, from gradients, of how the scored metric changes when one edge alone is "
            "corrupted or ablated."
        ),
    }
    columns: ClassVar = ("sender", "receiver")
    makes: ClassVar = ("edges",)

    source: str | None = None  # type: ignore[assignment]
    """The column of corrupted inputs, each as long as its text. With `method: mean`, the column that
    the reference examples are read from, and not their text."""
    metric: pk.Metric = Field(default="logit_diff", validate_default=True)
    """The readout whose change is estimated, written as a probe is. `value` picks one of
    several metrics that the probe gives."""
    steps: PositiveInt | None = None
    """1 is EAP. More is EAP-IG, which averages the gradient over that many embeddings on the way from
    the source's to the text's. Default: 1, but 5 for `kl`, which has no gradient at the text."""
    rows: NonNegativeInt | None = None
    """Store rows for this many edges, the largest in size, and give `result.rows` only those.
    Default: store none, but all in a `train` stage, whose artifact is that of the last step."""
    batch_tokens: PositiveInt = 256
    """The most tokens in one pass, unless the stage allows fewer. It bounds memory."""

    @model_validator(mode="after")
    def _a_way_to_integrate(self) -> Self:
        if self.method and (self.steps or 1) > 1:
            raise ValueError(
                f"`steps` lie on the way from a source's embeddings to the text's, and `method: "
                f"{self.method}` has no such source. Leave out one of the two options"
            )
        return self

    def fitted_on(self, cell: pk.Cell) -> Sequence[pk.Split]:
        return self.with_sources(super().fitted_on(cell))

    def check(self, cell: pk.Cell) -> None:
        check_graph(cell.model)
        check_metric(self.metric, cell)
        self.check_pairs(cell.model, cell.examples)
        if self.method:
            self.ablation(["blocks.0.hook_resid_pre"]).check(cell.model, cell.data)

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row | pk.Artifact | pk.Finding]:
        artifact = self.score(cell)
        if self.rows is not None or cell.step is not None:
            yield artifact
            for sender, receiver, value in ranked(artifact, self.rows):
                edge = {"sender": sender, "receiver": receiver}
                yield {"metric": "edge_score", "value": value} | edge
            return
        matrix = {"metric": "edge_score", "tensor": "scores", "where": "exists", "ranked": True}
        matrix["axes"] = list(zip(self.columns, names_in(artifact), strict=True))
        matrix["probe"] = self.name or self.use
        yield replace(artifact, about={**artifact.about, "as_rows": [matrix]})
        names = *self.columns, "edge_score"
        shown = [dict(zip(names, edge, strict=True)) for edge in ranked(artifact, SHOWN)]
        yield largest("edge_score", shown, int(artifact["exists"].sum()))

    def score(self, cell: pk.Cell) -> pk.Artifact:
        graph, steps = Graph.of(cell.model), self.steps
        if steps is None:
            integrates = not self.method and is_distance(self.metric, cell)
            steps = _STEPS_FOR_A_DISTANCE if integrates else 1
        if steps == 1:
            fix = "Use another metric, or `source`." if self.method else "Give `steps` above 1."
            require_slope(self.metric, cell, fix)
        if whole := [name for name in graph.senders if Part.of(name).kind == "attention"]:
            pk.note(
                f"In {len(whole)} layers the heads do not each read and write the stream by a matrix "
                f"of their own. There the whole attention is one part, such as {whole[0]}."
            )
        with torch.inference_mode(False), cell.model.evaluating():
            means = self.means(cell.model, cell.data, cell.generator(), averaged_sites(graph))
            total = torch.zeros(graph.edges.shape, dtype=torch.float64)
            for batch in self.metric.batches(cell.model, cell.examples, self.batch_tokens):
                total += self._batch(graph, cell, batch, steps, means)
        about: dict[str, Any] = {"senders": graph.senders, "receivers": graph.receivers}
        about |= {"metric": self.metric.name, "steps": steps, "method": self.method}
        scores = (total / len(cell.examples) / steps).float()
        return pk.Artifact("edges", {"scores": scores, "exists": graph.edges}, about)

    def _batch(
        self, graph: Graph, cell: pk.Cell, batch: pk.Split, steps: int, means: Means | None
    ) -> Tensor:
        differences = Differences(graph, self, means, with_graph=False)
        model, sites = cell.model, list(graph.receiving)
        first, *others = self.metric.terms(model, batch, **cell.inputs)
        one_pass = steps == 1 and not others
        products = _Products(graph, differences, one_pass)
        with model.attaching("edge_attribution_probe") as hooks:
            differences.attach(hooks)
            if one_pass:
                first.each_gradient(sites, products.add)
            else:
                first()
        assert differences.values is not None
        if not one_pass:
            for step in range(steps):
                with model.attaching("integration") as hooks:
                    if steps > 1:
                        by = (1 - step / steps) * differences.values[0]
                        hooks.edit("blocks.0.hook_resid_pre", partial(_shifted, by))
                    for term in self.metric.terms(model, batch, **cell.inputs):
                        term.each_gradient(sites, products.add)
        products.multiply()
        differences.release()
        return products.scores * graph.edges


class _Products:
    """The senders' differences times the receivers' gradients, by one matrix product a block.

    The gradients of several passes are summed first. Those of a single pass need not be kept.
    """

    def __init__(self, graph: Graph, differences: Differences, one_pass: bool) -> None:
        self._graph, self._differences, self._one_pass = graph, differences, one_pass
        self.scores = torch.zeros(graph.edges.shape, dtype=torch.float64)
        """`[sender, receiver]`."""
        self._sums: dict[range, Tensor] = {}
        self._seen: set[tuple[str, int | None]] = set()

    def add(self, site: str, gradient: Tensor, head: int | None) -> None:
        moved, block = self._differences.values, self._graph.blocks[site]
        assert moved is not None
        if block not in self._sums:
            if self._one_pass:
                self.multiply()
            self._sums[block] = moved.new_empty(len(block), *moved.shape[1:])
        first = self._graph.receiving[site].columns.start - block.start + (head or 0)
        gradient = _as_wide_as(gradient, moved.shape[2]).to(moved.device)
        gradient = gradient.movedim(2, 0) if gradient.ndim == 4 else gradient[None]
        sums = self._sums[block][first : first + len(gradient)]
        if (site, head) in self._seen:
            sums.add_(gradient)
        else:
            sums.copy_(gradient)
        self._seen.add((site, head))

    def multiply(self) -> None:
        moved = self._differences.values
        while self._sums and moved is not None:
            block, sums = self._sums.popitem()
            feeding = int(self._graph.edges[:, block[-1]].sum())
            product = moved[:feeding].flatten(1) @ sums.flatten(1).T
            self.scores[:feeding, block.start : block.stop] = product.cpu()


def _shifted(by: Tensor, x: Tensor, context: pk.Context) -> Tensor:
    return x + _as_wide_as(by, x.shape[1])


def _as_wide_as(x: Tensor, positions: int) -> Tensor:
    """Passes of one metric differ only after the prompts, where no difference counts."""
    more = positions - x.shape[1]
    return F.pad(x, (0, 0) * (x.ndim - 2) + (0, more)) if more else x


def ranked(artifact: pk.Artifact, most: int | None = None) -> list[tuple[str, str, float]]:
    """Each edge's sender, receiver and score, the largest in size first."""
    senders, receivers = names_in(artifact)
    pairs = ranking(artifact, helpful=False)[:most]
    values = artifact["scores"][pairs[:, 0], pairs[:, 1]].tolist()
    return [(senders[s], receivers[r], v) for (s, r), v in zip(pairs.tolist(), values, strict=True)]


def ranking(artifact: pk.Artifact, helpful: bool) -> Tensor:
    """`[edge, 2]` indices: the largest in size first, or if `helpful` the most negative."""
    scores = artifact["scores"][artifact["exists"]]
    return artifact["exists"].nonzero()[(scores if helpful else -scores.abs()).argsort(stable=True)]


def names_in(artifact: pk.Artifact) -> tuple[list[str], list[str]]:
    if "senders" not in artifact.about:
        raise pk.InputError(f"The artifact {artifact.name} was not made by edge_attribution.")
    return artifact.about["senders"], artifact.about["receivers"]


def score_edges(model: pk.Model, examples: Any, **options: Any) -> pk.Artifact:
    """The probe `edge_attribution`, on mappings with a `text`, without a recipe."""
    probe: EdgeAttribution = kit.validate(EdgeAttribution, "score_edges", options)
    cell = pk.Cell(model, pk.Data({"all": model.examples_of(examples)}))
    probe.check(cell)
    return kit.stamped(probe.score(cell), model, probe.fitted_on(cell))
