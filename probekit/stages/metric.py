"""A readout as a differentiable function of the model: an objective, or a target of attribution."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from pydantic import ValidationInfo, model_validator
from torch import Tensor

from probekit.components.cell import Cell
from probekit.components.probes import Combined, Reading, Readout, Row
from probekit.components.registry import Registry
from probekit.data.splits import Split
from probekit.ground.errors import InputError, suggest
from probekit.ground.options import Options
from probekit.model import Model, runner_of
from probekit.runner.capturing import reading_at, under_each_name
from probekit.runner.gradients import Show, each_gradient, gradients
from probekit.stages.wants import Asked, want_of, wanted_logits


class Metric(Options):
    """A readout that gives one value for each example, written as a probe is: `logit_diff`, or
    `{use: probability, distractor: wrong, value: prob_diff}`."""

    probe: Readout
    value: str | None = None
    """Which of the probe's metrics it is, where there are several."""

    @model_validator(mode="before")
    @classmethod
    def _written_as_a_probe(cls, written: Any, info: ValidationInfo) -> Any:
        options = dict(written) if isinstance(written, Mapping) else {"use": written}
        if "probe" in options and "use" not in options:
            return options
        use, context = options.pop("use", None), info.context or {}
        chosen = {"value": options.pop("value", None)}
        if isinstance(use, Readout):
            return {"probe": use} | chosen | options
        registry = context.get("registry") or Registry()
        found: type = registry.find("probes", use)
        if not issubclass(found, Readout):
            raise ValueError(f"{use} is no pk.Readout, so it has no gradient")
        if found.runs_code and not context.get("trusted", True):
            raise ValueError(f"{use} runs code that the recipe names, which needs --trust-code")
        if (value := chosen["value"]) and found.metrics and value not in found.metrics:
            raise ValueError(f'{use} gives no "{value}". {suggest(value, found.metrics)}')
        return {"probe": registry.create("probes", use, options, context)} | chosen

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        return {"type": ["string", "object"]}

    @property
    def name(self) -> str:
        return self.value or self.probe.use

    def check(self, cell: Cell) -> None:
        self.probe.check(cell)

    def __call__(self, model: Model, examples: Any, **keywords: Any) -> Tensor:
        """`[example]`, under whatever is attached to the model, and with its graph."""
        split = model.examples_of(examples)
        if not (parts := self._parts(model, split, keywords)):
            return Term(self, self.probe, model, split, keywords)()
        return self._combined(model, split, torch.stack([part() for part in parts], 1))

    def terms(self, model: Model, examples: Any, **keywords: Any) -> list["Term"]:
        """Passes whose gradients add up to the metric's, under what is attached now.

        There is one, unless answers of several tokens each take a pass of their own.
        """
        split = model.examples_of(examples)
        if not (parts := self._parts(model, split, keywords)):
            return [Term(self, self.probe, model, split, keywords)]
        with model.evaluating():
            values = torch.stack([part() for part in parts], 1)
        with torch.inference_mode(False), torch.enable_grad():
            values = values.clone().requires_grad_()
            if not (total := self._combined(model, split, values).sum()).requires_grad:
                raise InputError(f"The metric {self.name} has no gradient.")
            [slopes] = torch.autograd.grad(total, values)
        return [replace(part, weight=slopes[:, n]) for n, part in enumerate(parts)]

    def gradients(
        self, model: Model, examples: Any, sites: str | Sequence[str], **keywords: Any
    ) -> dict[str, Any]:
        """See `Model.gradients`."""
        [term, *others] = self.terms(model, examples, **keywords)
        if others:
            raise InputError(
                f"For these examples {self.name} takes {len(others) + 1} passes over different "
                "tokens. Each of `metric.terms(model, examples)` has its own `gradients(sites)`."
            )
        return term.gradients(sites)

    def _parts(self, model: Model, split: Split, keywords: Mapping[str, Any]) -> list["Term"]:
        parts = self.probe.parts(model, split) if isinstance(self.probe, Combined) else ()
        return [Term(None, part, model, split, keywords) for part in parts]

    def _combined(self, model: Model, split: Split, values: Tensor) -> Tensor:
        assert isinstance(self.probe, Combined)
        return _pick(self, self.probe.combine(model, split, values.cpu().double())).to(values)


@dataclass(frozen=True)
class Term:
    """One pass of a metric over a batch of examples."""

    metric: Metric | None
    """None for a part, which yields one row."""
    readout: Readout
    model: Model
    examples: Split
    keywords: Mapping[str, Any]
    weight: Tensor | int = 1

    def __call__(self) -> Tensor:
        model, request = self.model, self.readout.request(self.model)
        examples = self.examples.reading(request.text) if request.text else self.examples
        feed = model.feed(examples, target=request.target)
        runner_of(model).require_blind_to_pads(feed, self.keywords)
        want = want_of(model, feed, examples, Asked(self.readout.use, None, self.readout, request))
        before = None
        if request.baseline:
            with runner_of(model).baseline(), torch.no_grad():
                [before] = wanted_logits(model, feed, self.keywords, [want], 1)
        with reading_at(
            runner_of(model), request.sites, feed, want.slots, self.readout.use
        ) as seen:
            [logits] = wanted_logits(model, feed, self.keywords, [want], 1)
        parts = logits, want.valid, want.labels, want.candidates, seen, before
        rows = self.readout.read(Reading(model, examples, *parts))
        values: Tensor = _pick(self.metric, rows) if self.metric else next(iter(rows))["value"]
        if values.shape != (len(examples),):
            raise InputError(f"{self.readout.use} must give one value for each example.")
        return values * self.weight

    def gradients(self, sites: str | Sequence[str]) -> dict[str, Any]:
        return gradients(runner_of(self.model), under_each_name(runner_of(self.model), sites), self)

    def each_gradient(self, sites: str | Sequence[str], show: Show) -> None:
        """To save memory, `show(site, gradient, head)` is given one at a time, only to read. `head` is
        None, but that a head's input may come one head at a time."""
        each_gradient(
            runner_of(self.model), under_each_name(runner_of(self.model), sites), self, show
        )


def _pick(metric: Metric, rows: Iterable[Row]) -> Tensor:
    """The metric's values, out of the rows that the probe yields."""
    found = list(rows)
    names = list(dict.fromkeys(row["metric"] for row in found))
    chosen = [r for r in found if r["metric"] == metric.name or not (metric.value or names[1:])]
    if not chosen:
        raise InputError(f"{metric.probe.use} gives {', '.join(names)}. Name one in `value`.")
    if chosen[1:]:
        raise InputError(
            f"{metric.probe.use} gives several values of {metric.name} for an example."
        )
    return torch.as_tensor(chosen[0]["value"])
