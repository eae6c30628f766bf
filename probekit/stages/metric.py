"""A readout as a differentiable function of the model: an objective, or a target of attribution."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import ValidationInfo, model_validator
from torch import Tensor

from probekit.components.cell import Cell
from probekit.components.probes import Combined, Readout, Row
from probekit.components.registry import Registry
from probekit.data.splits import Split
from probekit.ground.errors import InputError, suggest
from probekit.ground.options import Options
from probekit.model import Model, runner_of
from probekit.runner.capturing import under_each_name
from probekit.runner.gradients import Show, each_gradient, gradients
from probekit.stages.readouts import Want, wanted_logits


class Metric(Options):
    """A readout that gives one value for each example, written as a probe is: `logit_diff`, or
    `{use: probability, distractor: wrong, value: prob_diff}`."""

    probe: Readout
    """The readout whose values it takes."""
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
        probe: type = registry.find("probes", use)
        if not issubclass(probe, Readout):
            raise ValueError(f"{use} is no pk.Readout, so it has no gradient")
        if probe.runs_code and not context.get("trusted", True):
            raise ValueError(f"{use} runs code that the recipe names, which needs --trust-code")
        if (value := chosen["value"]) and probe.metrics and value not in probe.metrics:
            raise ValueError(f'{use} gives no "{value}". {suggest(value, probe.metrics)}')
        return {"probe": registry.create("probes", use, options, context)} | chosen

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        return {"type": ["string", "object"]}

    @property
    def name(self) -> str:
        """What to call it in a row or an artifact: its `value`, or else the probe's name."""
        return self.value or self.probe.use

    def check(self, cell: Cell) -> None:
        """Raise `InputError` if it cannot be read in this cell. Call it in your plugin's `check`."""
        self.probe.check(cell)

    def __call__(self, model: Model, examples: Any, **keywords: Any) -> Tensor:
        """`[example]`, under whatever is attached to the model, and with its graph."""
        split = model.examples_of(examples)
        if not (parts := self._parts(model, split)):
            return Term(self.probe, model, split, keywords, self)()
        values = torch.stack([Term(part, model, split, keywords)() for part in parts], 1)
        return self._combined(model, split, values)

    def terms(self, model: Model, examples: Any, **keywords: Any) -> list["Term"]:
        """The passes whose gradients add up to the metric's, under what is attached now.

        There is one, unless answers of several tokens each take a pass of their own. For each, call
        `term.gradients(sites)` or `term.each_gradient(sites, show)`, and sum what you derive.
        """
        split = model.examples_of(examples)
        if not (parts := self._parts(model, split)):
            return [Term(self.probe, model, split, keywords, self)]
        with model.evaluating():
            values = torch.stack([Term(part, model, split, keywords)() for part in parts], 1)
        with torch.inference_mode(False), torch.enable_grad():
            values = values.clone().requires_grad_()
            if not (total := self._combined(model, split, values).sum()).requires_grad:
                raise InputError(f"The metric {self.name} has no gradient.")
            [slopes] = torch.autograd.grad(total, values)
        weighted = zip(parts, slopes.unbind(1), strict=True)
        return [Term(part, model, split, keywords, _weight=slope) for part, slope in weighted]

    def gradients(
        self, model: Model, examples: Any, sites: str | Sequence[str], **keywords: Any
    ) -> dict[str, Any]:
        """By site, the gradient of the examples' summed values, as `Model.gradients` gives it."""
        [term, *others] = self.terms(model, examples, **keywords)
        if others:
            raise InputError(
                f"For these examples {self.name} takes {len(others) + 1} passes over different "
                "tokens. Each of `metric.terms(model, examples)` has its own `gradients(sites)`."
            )
        return term.gradients(sites)

    def _parts(self, model: Model, split: Split) -> Sequence[Readout]:
        return self.probe.parts(model, split) if isinstance(self.probe, Combined) else ()

    def _combined(self, model: Model, split: Split, values: Tensor) -> Tensor:
        assert isinstance(self.probe, Combined)
        combined = _pick(self, self.probe.combine(model, split, values.cpu().double()))
        return combined.to(values.dtype).to(values.device)  # in one step, MPS loses the gradient


@dataclass(eq=False, repr=False)
class Term:
    """One pass of a metric over a batch of examples. `Metric.terms` makes them."""

    _readout: Readout
    _model: Model
    _examples: Split
    _keywords: Mapping[str, Any]
    _metric: Metric | None = None
    """It picks among the readout's rows. A part of a probe has one row, and needs none."""
    _weight: Tensor | int = 1

    def __call__(self) -> Tensor:
        """Make the pass, and return its values `[example]`, weighted by their part in the metric."""
        model, runner, name = self._model, runner_of(self._model), self._readout.use
        request = self._readout.request(model)
        examples = self._examples.reading(request.text) if request.text else self._examples
        feed = model.feed(examples, target=request.target)
        runner.require_blind_to_pads(feed, self._keywords)
        want, unedited = Want(model, feed, name, self._readout, request), None
        if request.baseline:
            with runner.baseline(), torch.no_grad():
                [unedited] = wanted_logits(feed, self._keywords, [want])
        with want.capturing() as activations:
            [logits] = wanted_logits(feed, self._keywords, [want])
        rows = want.read(logits, activations, unedited)
        values: Tensor = _pick(self._metric, rows) if self._metric else next(iter(rows))["value"]
        if values.shape != (len(examples),):
            raise InputError(f"{name} must give one value for each example.")
        return values * self._weight

    def gradients(self, sites: str | Sequence[str]) -> dict[str, Any]:
        """Make the pass, and return its gradient at each site, as `Model.gradients` does."""
        runner = runner_of(self._model)
        return gradients(runner, under_each_name(runner, sites), self)

    def each_gradient(self, sites: str | Sequence[str], show: Show) -> None:
        """Make the pass, and call `show(site, gradient, head)` with one gradient at a time, which
        takes less memory than `gradients`. `show` must not change the tensor.

        `head` is None when the gradient is the whole site's. At the inputs of heads, such as
        `hook_q_input`, it may be a head's number, and the gradient is then that head's alone.
        """
        runner = runner_of(self._model)
        each_gradient(runner, under_each_name(runner, sites), self, show)


def _pick(metric: Metric, rows: Iterable[Row]) -> Tensor:
    """The metric's values, out of the rows that the probe yields."""
    chosen, use = list(rows), metric.probe.use
    names = list(dict.fromkeys(row["metric"] for row in chosen))
    if metric.value or len(names) > 1:
        chosen = [row for row in chosen if row["metric"] == metric.name]
    if not chosen:
        raise InputError(f"{use} gives {', '.join(names)}. Name one in `value`.")
    if len(chosen) > 1:
        raise InputError(f"{use} gives several values of {metric.name} for an example.")
    return torch.as_tensor(chosen[0]["value"])
