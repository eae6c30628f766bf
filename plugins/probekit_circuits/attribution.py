"""Attribution patching: the effect of every patch, estimated from one backward pass."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, compress
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_basics.edits.patching import Patch
from probekit_circuits.largest import SHOWN, largest
from probekit_circuits.names import layer_of
from probekit_circuits.pairs import check_metric, require_slope, wide
from probekit_circuits.replacing import AblatePrompt, Means, Replacing

_AXES = "position", "head", "unit"
_Place = tuple[int, int, int]


class _Scores(NamedTuple):
    """Of one site. An axis of `_AXES` that is summed over has length 1."""

    values: Tensor
    """`[example, position, head, unit]`; by unit, one row that sums the examples."""
    present: Tensor
    """`[example, position]`, false where an example is too short for a position."""

    def mean(self) -> Tensor:
        return self.values.sum(0) / self.present.sum(0).clamp(min=1)[:, None, None]


class Attribution(Replacing, pk.Probe):
    """`attribution`: an estimate of how the metric changes when a site takes its value on `source`,
    as under the intervention `patch`. It is the difference of the two values times the gradient.
    With `method`, the site is ablated instead, in the prompt.

    The artifact `attribution` has each site's means. There is a row for each example, but by `unit`
    only the mean, which `result.rows` reads from that artifact.
    """

    metrics: ClassVar = ("attribution", "patching_effect")
    metric_definitions: ClassVar = {
        "attribution": (
            "An estimate of how the scored metric changes when one part is patched or ablated: "
            "the change in its activation times the gradient."
        ),
        "patching_effect": (
            "How the scored metric changes when one part is really patched or ablated."
        ),
    }
    columns: ClassVar = ("at_site", "at_layer", "at_position", "at_head", "at_unit")
    makes: ClassVar = ("attribution",)

    site: Annotated[pk.Many[str], Field(min_length=1)]
    """The sites to score, named as for `patch`."""
    source: str | None = None  # type: ignore[assignment]
    """The column of paired inputs. With `method: mean`, the column that the reference examples are
    read from, and not their text."""
    metric: pk.Metric = Field(default="logit_diff", validate_default=True)
    """The readout whose change is estimated, written as a probe is. `value` picks one of
    several metrics that the probe gives."""
    by: pk.Many[Literal["position", "head", "unit"]] = ()
    """What gets scores of its own. The rest is summed over."""
    positions: Annotated[pk.Many[kit.Position], Field(min_length=1)] | None = None
    """Only these tokens of the prompt. By `position`, each entry gets one score. Default: every token."""
    verify: NonNegativeInt = 0
    """Really patch this many of the largest scores, for the rows `patching_effect` and a chart."""
    rows: NonNegativeInt | None = None
    """Give rows to only this many scores, the largest in size. Default: all."""
    batch_tokens: PositiveInt = 1024
    """The most tokens in one pass, unless the stage allows fewer. It bounds memory."""

    def _patch(
        self, site: Sequence[str], positions: Any, fill: Means | None, **options: Any
    ) -> pk.Edit:
        positions = positions or ("all",)
        if self.method:
            return AblatePrompt(site=tuple(site), means=fill, positions=positions, **options)
        return Patch(site=tuple(site), source=self.source, positions=positions, **options)

    def fitted_on(self, cell: pk.Cell) -> Sequence[pk.Split]:
        return self.with_sources(super().fitted_on(cell))

    def check(self, cell: pk.Cell) -> None:
        check_metric(self.metric, cell)
        if {"generated", "prefix"} & set(self.positions or ()):
            raise pk.InputError("attribution scores only the positions of the prompt.")
        patch = self._patch(self.site, self.positions, None)
        patch.check(cell.model, pk.Data({"test": cell.examples}))
        if self.method:
            self.ablation(self.site, self.positions).check(cell.model, cell.data)
        for site in cell.model.find_sites(kit.not_added(self.site)):
            if "head" in self.by and not site.has_heads:
                raise pk.InputError(f'"{site.name}" has no heads: use attn.hook_z or hook_result.')
            if "unit" in self.by and site.pattern:
                raise pk.InputError(
                    f'The last axis of "{site.name}" is its keys, which are no units.'
                )

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row | pk.Artifact | pk.Finding]:
        require_slope(self.metric, cell, "Use another metric, or measure it under `patch`.")
        sites = self._sites(cell.model)
        fill = self.means(cell.model, cell.data, cell.generator(), self.site, self.positions)
        examples, scores = self._scores(cell, sites, fill)
        means = {name: table.mean() for name, table in scores.items()}
        summed = [axis for axis, name in enumerate(_AXES) if name not in self.by]
        by = [name for name in _AXES if name in self.by]
        about: dict[str, Any] = {"by": by, "metric": self.metric.name}
        if "position" in self.by:
            about["shares"] = {n: x.present.double().mean(0).tolist() for n, x in scores.items()}
        as_matrix = "unit" in self.by and self.rows is None and cell.step is None
        if as_matrix:
            about["as_rows"] = [self._matrix(sites[name], x.shape) for name, x in means.items()]
        yield pk.Artifact("attribution", {n: x.squeeze(summed) for n, x in means.items()}, about)
        sizes = torch.cat([x.flatten() for x in means.values()]).abs()
        order = sizes.argsort(descending=True, stable=True)
        if as_matrix:
            shown = [
                self._columns(sites[name], *at) | {"attribution": float(means[name][at])}
                for name, at in _places(means, order[:SHOWN])
            ]
            yield largest("attribution", shown, len(order))
        for name, at in _places(means, order[: 0 if as_matrix else self.rows].sort().values):
            row = {"metric": "attribution"} | self._columns(sites[name], *at)
            if "unit" in self.by:
                yield row | {"value": means[name][at]}
                continue
            values = zip(examples, scores[name].values[:, *at].tolist(), strict=True)
            for example, value in compress(values, scores[name].present[:, at[0]].tolist()):
                yield row | {"example": example, "value": value}
        if not self.verify:
            return
        ids, before, pairs = cell.examples.column("id"), self._measured(cell, cell.examples), []
        for name, at in _places(means, order[: self.verify]):
            columns = self._columns(sites[name], *at)
            having = set(compress(examples, scores[name].present[:, at[0]]))
            chosen = cell.examples.take([n for n, example in enumerate(ids) if example in having])
            with cell.model.intervene(self._real_patch(sites[name], columns, at, fill)):
                after = self._measured(cell, chosen)
            effects = {example: value - before[example] for example, value in after.items()}
            for example, effect in effects.items():
                yield columns | {"metric": "patching_effect", "example": example, "value": effect}
            axes = [f"{axis} {columns[f'at_{axis}']}" for axis in _AXES if axis in self.by]
            real = sum(effects.values()) / len(effects)
            pairs.append((", ".join([name, *axes]), float(means[name][at]), real, len(effects)))
        yield _chart(pairs, self.metric.name)

    def _sites(self, model: pk.Model) -> dict[str, Any]:
        """By head, a head that is named beside its whole site would get the same rows twice."""
        sites = model.find_sites(self.site)
        if "head" in self.by:
            whole = {(site.tensor, site.units) for site in sites if site.head is None}
            sites = [s for s in sites if s.head is None or (s.tensor, s.units) not in whole]
        return {site.name: site for site in sites}

    def _measured(self, cell: pk.Cell, examples: pk.Split) -> dict[str, float]:
        by_id: dict[str, float] = {}
        for batch in self.metric.batches(cell.model, examples, self.batch_tokens):
            values = self.metric(cell.model, batch, **cell.inputs).tolist()
            by_id |= zip(batch.column("id"), values, strict=True)
        return by_id

    def _scores(
        self, cell: pk.Cell, sites: dict[str, Any], fill: Means | None
    ) -> tuple[list[str], dict[str, _Scores]]:
        """The examples' ids in the order of their batches, and each site's scores."""
        examples: list[str] = []
        values: dict[str, list[Tensor]] = {name: [] for name in sites}
        present: dict[str, list[Tensor]] = {name: [] for name in sites}
        for batch in self.metric.batches(cell.model, cell.examples, self.batch_tokens):
            examples += batch.column("id")
            for name, part in self._batch(cell, batch, sites, fill).items():
                values[name].append(part.values)
                present[name].append(part.present)
                if "unit" in self.by:
                    values[name] = [_joined(values[name]).sum(0, keepdim=True)]
        return examples, {n: _Scores(_joined(values[n]), _joined(present[n])) for n in sites}

    def _columns(self, site: Any, position: int, head: int, unit: int) -> dict[str, Any]:
        written = self.positions[position] if self.positions else position
        at = {
            "position": written if isinstance(written, int) else str(written),
            "head": head if site.head is None else site.head,
            "unit": site.units[unit] if site.units else unit,
        }
        pattern, layer = self._where(site)
        chosen = {f"at_{axis}": at[axis] for axis in _AXES if axis in self.by}
        return {"at_site": pattern, "at_layer": layer} | chosen

    def _where(self, site: Any) -> tuple[str, int | None]:
        """`at_site` and `at_layer`. One head's number is in the former, unless `at_head` has it."""
        name = site.long_name
        if site.head is not None and "head" in self.by:
            name = name.replace(f".h{site.head}", "")
        return layer_of(name)

    def _matrix(self, site: Any, shape: Sequence[int]) -> dict[str, Any]:
        """How a site's tensor in the artifact is read as rows."""
        positions = [self._columns(site, n, 0, 0).get("at_position") for n in range(shape[0])]
        heads = None if site.head is None else [site.head]
        names = {"position": positions, "head": heads, "unit": list(site.units or ()) or None}
        pattern, layer = self._where(site)
        return {
            "metric": "attribution",
            "tensor": site.name,
            "axes": [(f"at_{axis}", names[axis]) for axis in _AXES if axis in self.by],
            "columns": {"at_site": pattern, "at_layer": layer},
            "probe": self.name or self.use,
        }

    def _real_patch(
        self, site: Any, columns: dict[str, Any], at: _Place, fill: Means | None
    ) -> pk.Edit:
        name, position = site.name, at[0]
        options = {"heads": columns.get("at_head") if site.head is None else None}
        if "unit" in self.by and self.method:
            options["unit"] = at[2]
        elif "unit" in self.by:
            name = name.rpartition("[")[0] or name
            if site.has_heads and site.head is None:
                name = f"{name.removesuffix('.h*')}.h*"
            name = f"{name}[{columns['at_unit']}]"
        positions = self.positions
        if "position" in self.by:
            positions = (self.positions[position] if self.positions else position,)
        return self._patch([name], positions, fill, **options)

    def _batch(
        self, cell: pk.Cell, batch: pk.Split, sites: dict[str, Any], fill: Means | None
    ) -> dict[str, _Scores]:
        scores: dict[str, _Scores] = {}
        for term in self.metric.terms(cell.model, batch, **cell.inputs):
            seen: dict[str, tuple[list[Tensor], Tensor | None]] = {}
            with cell.model.attaching("attribution_probe") as hooks:
                hooks.observe(list(sites), partial(self._note, seen, fill))
                gradients = term.gradients(list(sites))
            for name, (changes, numbers) in seen.items():
                products = [wide(change) * gradients[name] for change in changes]
                products = [_by_axis(x, sites[name], numbers) for x in products]
                values, present = self._reduced(products, numbers)
                if name in scores:
                    values = values + scores[name].values
                scores[name] = _Scores(values, present)
        return scores

    def _note(
        self, seen: dict[str, Any], fill: Means | None, x: Tensor, context: pk.Context
    ) -> None:
        """The change that a patch would make: one for each position that gets a score."""
        if context.call:
            raise pk.InputError(f'attribution cannot read "{context.site}": it fires repeatedly.')
        if not context.has_positions and (self.positions or "position" in self.by):
            raise pk.InputError(f'"{context.site}" is not laid out as [batch, position, ...].')
        x, changes = x.detach(), []
        groups = [self.positions]
        if self.positions and "position" in self.by:
            groups = [(position,) for position in self.positions]
        for positions in groups:
            patched = self._patch([context.site], positions, fill).edit(x, context)
            if positions:
                patched = context.where(context.chosen(positions), patched, x)
            changes.append(patched - x)
        numbers = None
        if context.has_positions:
            numbers = context.positions.where(context.chosen("prompt"), -1).to(x.device)
        seen[context.site] = changes, numbers

    def _reduced(self, products: list[Tensor], numbers: Tensor | None) -> tuple[Tensor, Tensor]:
        summed = [axis for axis, name in ((2, "head"), (3, "unit")) if name not in self.by]
        if summed:
            products = [x.sum(summed, keepdim=True) for x in products]
        if "position" not in self.by or self.positions or numbers is None:
            values = torch.cat([x.sum(1, keepdim=True) for x in products], 1).cpu()
            return values, torch.ones(values.shape[:2], dtype=torch.bool)
        slots = F.one_hot(numbers + 1)[..., 1:].to(products[0])
        return torch.einsum("bsp,bshu->bphu", slots, products[0]).cpu(), slots.any(1).cpu()


def _places(means: dict[str, Tensor], indices: Tensor) -> Iterator[tuple[str, _Place]]:
    """The site and the place in it, for indices into all the sites' scores laid end to end."""
    names, starts = list(means), list(accumulate((x.numel() for x in means.values()), initial=0))
    for index in indices.tolist():
        number = bisect_right(starts, index) - 1
        _, heads, units = means[names[number]].shape
        rest, unit = divmod(index - starts[number], units)
        yield names[number], (rest // heads, rest % heads, unit)


def _by_axis(x: Tensor, site: Any, numbers: Tensor | None) -> Tensor:
    """As `[batch, position, head, unit]`. Any further axes are summed over."""
    if site.pattern:
        return x.transpose(1, 2)
    if numbers is None:
        x = x[:, None]
    return x.reshape(*x.shape[:2], -1, x.shape[-1] if x.ndim > 2 else 1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Batches of unequal numbers of positions."""
    most = max(x.shape[1] for x in parts)
    return torch.cat([F.pad(x, (0, 0) * (x.ndim - 2) + (0, most - x.shape[1])) for x in parts])


def _chart(pairs: Sequence[tuple[str, float, float, int]], metric: str) -> pk.Chart:
    import altair as alt
    import pandas as pd

    methods = {"estimated": "attribution", "real": "real patching"}
    table = pd.DataFrame(pairs, columns=["patch", *methods, "examples"])
    patches = alt.Scale(domain=table["patch"].tolist())
    base = alt.Chart().encode(alt.Y("patch:N", title=None, scale=patches, axis=alt.Axis(grid=True)))
    across = {"title": f"change in {metric}", "axis": alt.Axis(tickCount=6, labelFlush=False)}
    gaps = base.mark_rule(color="#7a8594", strokeWidth=2)
    layers = [gaps.encode(alt.X("estimated:Q", **across), x2="real")]
    key = {"type": "nominal", "legend": alt.Legend(orient="top", title=None)}
    for column, method in methods.items():
        dots = base.mark_point(filled=True, size=70, opacity=1).encode(
            alt.X(f"{column}:Q", **across)
        )
        layers.append(dots.encode(alt.ColorDatum(method, **key), alt.ShapeDatum(method, **key)))
    chart = alt.layer(*layers, data=table, width=440, height=alt.Step(22))
    label, estimated, real, _ = max(pairs, key=lambda pair: abs(pair[1] - pair[2]))
    caption = f"Means over examples. The estimate is furthest off at {label}: {estimated:.3g} for {real:.3g}."
    changes = {column: f"change in {metric} by {method}" for column, method in methods.items()}
    fields = {"patch": "patch", **changes, "examples": "examples"}
    return pk.Chart("Attribution beside real patching", chart, caption, fields=fields)
