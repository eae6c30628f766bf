"""The five checks that every intervention should pass. Each raises `AssertionError` with the cause.

    def test_clamp():
        pk.testing.check(
            model,
            ["The cat sat on", "Hi"],
            Clamp(site="transformer.h.1.mlp", limit=0.01),
            neutral=Clamp(site="transformer.h.1.mlp", limit=1e9),
            oracle=lambda module: module.transformer.h[1].mlp.register_forward_hook(
                lambda _, args, out: out.clamp(-0.01, 0.01)
            ),
        )

`model` is a small float32 model, wrapped or not. `inputs` are texts, mappings (with `ids`, `input`
or other columns), token rows or a `Split`; unequal lengths test more. `data` is what the
intervention's `build` gets, by default the inputs. `keywords` are passed to the model.
"""

import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from probekit.adapters.precision import full_float32
from probekit.components.cell import Cell
from probekit.components.interventions import Edit, Intervention
from probekit.components.probes import Reading, Readout, Row
from probekit.data.data import Data
from probekit.ground.changes import assign, override
from probekit.ground.errors import InputError
from probekit.ground.randomness import generator
from probekit.hooks.state_view import NeedsSteps
from probekit.internals import CALL_WITH_HOOKS, HOOK_ATTRIBUTES
from probekit.model import Model, preparer_of, runner_of
from probekit.runner.batching import BATCH_TOKENS
from probekit.runner.building import BuiltIntervention
from probekit.stages.forward import Forward
from probekit.stages.measuring import measure_cells
from probekit.stages.reporting import after_prompts, record_state
from probekit.stages.shared_batch import Member
from probekit.tokens.containers import first_tensor
from probekit.tokens.feed import Feed
from probekit.wrapping import wrap

__all__ = [
    "check",
    "check_identity",
    "check_invariance",
    "check_liveness",
    "check_oracle",
    "check_restoration",
]

Oracle = Callable[[Any], AbstractContextManager[Any]]
"""Makes the same change by hand to the user's module, for one block. A torch hook's handle will do."""

TOLERANCE = 1e-4
"""Rounding: the largest difference allowed, relative to the largest value."""
_LOGIT = "a logit"


@contextmanager
def _without_tf32() -> Iterator[None]:
    with full_float32():
        yield


def check(
    model: nn.Module | Model,
    inputs: Any,
    strong: Intervention,
    *,
    neutral: Intervention,
    oracle: Oracle,
    **options: Any,
) -> None:
    """All five. `strong` is a setting that changes the output, and `neutral` one that must not."""
    model = wrap(model)
    check_identity(model, inputs, neutral, **options)
    check_liveness(model, inputs, strong, **options)
    check_invariance(model, inputs, strong, **options)
    check_restoration(model, inputs, strong, **options)
    check_oracle(model, inputs, strong, oracle, **options)


def check_identity(
    model: nn.Module | Model, inputs: Any, neutral: Intervention, **options: Any
) -> None:
    """A neutral setting gives the unedited output."""
    trial = _Trial(model, inputs, **options)
    plain = trial.outputs()
    with trial.under(neutral):
        _require_close(trial.outputs(), plain, "Identity: the neutral setting")


def check_liveness(
    model: nn.Module | Model, inputs: Any, strong: Intervention, **options: Any
) -> None:
    """A strong setting fires, and changes the output or, as a freeze does, the gradients."""
    trial = _Trial(model, inputs, **options)
    plain = trial.outputs()
    with trial.under(strong):
        if _distance(trial.outputs(), plain) > TOLERANCE:
            return
        gradients = trial.gradients()
    if not _distance(gradients, trial.gradients()) > TOLERANCE:
        raise AssertionError("Liveness: the strong setting changes neither output nor gradients.")


@_without_tf32()
def check_invariance(
    model: nn.Module | Model, inputs: Any, item: Intervention, **options: Any
) -> None:
    """Batch mates, padding side, the key/value cache, gradient checkpointing, sharing and the
    order of cells change nothing beyond rounding, wherever the model has them."""
    trial = _Trial(model, inputs, **options)
    model, rows = trial.model, trial.rows
    with trial.under(item):
        together = trial.outputs()
        alone = [trial.outputs([row])[0] for row in rows]
        _require_close(alone, together, "Invariance: running each input alone")
        _require_close(trial.outputs(rows[::-1])[::-1], together, "Invariance: the order of rows")
        if runner_of(model).adapter.pads_left:
            _require_close(trial.outputs(left=True), together, "Invariance: padding on the left")
        if model.traits.causal and together[0].ndim == 2 and trial.feed(rows).main:
            with_cache = trial.decoded(True, item.state_metrics)
            with suppress(NeedsSteps):  # a refusal is fine
                without = trial.decoded(False, item.state_metrics)
                for one, other in zip(with_cache, without, strict=True):
                    _require_close(one, other, "Invariance: the cache")
        prefix = runner_of(model).manager.prefix()
        cached = prefix is not None and prefix.cache is not None  # checkpointing drops any cache
        if getattr(model.traits.root, "supports_gradient_checkpointing", False) and not cached:
            plain = trial.gradients()
            with _checkpointing(model.traits.root), suppress(InputError):  # a refusal is fine
                _require_close(trial.gradients(), plain, "Invariance: gradient checkpointing")
    if item.state_metrics:
        reports = [trial.reported(item, tokens) for tokens in (1, BATCH_TOKENS)]
        for one, other in zip(*reports, strict=True):
            _require_close([one], [other], "Invariance: reporting on each input alone")
    if (isinstance(item, Edit) or trial.shares(item)) and trial.has_logits():
        cells: list[list[Intervention]] = [[item], [], [item], [item]]
        apart = [trial.swept([cell])[0] for cell in cells[:2]]
        expected = [apart[0], apart[1], apart[0], apart[0]]
        _require_close(trial.swept(cells), expected, "Invariance: sharing a batch with other cells")
        _require_close(trial.swept(cells[::-1])[::-1], expected, "Invariance: the order of cells")


def check_restoration(
    model: nn.Module | Model, inputs: Any, item: Intervention, **options: Any
) -> None:
    """Hooks, weights, modes, `requires_grad`, attributes and random state are as before, also
    after an error or Ctrl-C in the middle of a pass."""
    trial = _Trial(model, inputs, **options)
    plain, before = trial.outputs(), _state(trial.model)
    for ending in (None, RuntimeError, KeyboardInterrupt):
        stop = type("Stop", (ending or Exception,), {})

        def interrupt(*_: object, stop: type[BaseException] = stop) -> None:
            raise stop

        with suppress(stop), trial.under(item), ExitStack() as stack:
            trial.outputs()
            if ending:
                root = trial.model.traits.root
                stack.enter_context(root.register_forward_hook(interrupt, prepend=True))
                trial.outputs()
        after, when = _state(trial.model), f"after {ending.__name__ if ending else 'the block'}"
        if changed := [key for key in before | after if before.get(key) != after.get(key)]:
            raise AssertionError(f"Restoration: {when}, {changed[0]} is not as it was.")
        _require_close(trial.outputs(), plain, f"Restoration: {when}, what was left behind")


def check_oracle(
    model: nn.Module | Model, inputs: Any, item: Intervention, oracle: Oracle, **options: Any
) -> None:
    """It equals the same change made by hand, on one batch that is padded on the right."""
    trial = _Trial(model, inputs, **options)
    plain = trial.outputs()
    with trial.under(item):
        outputs = trial.outputs()
        gradients = None if _distance(outputs, plain) > TOLERANCE else trial.gradients()
    with oracle(trial.model.module):
        _require_close(outputs, trial.outputs(), "Oracle: making the change by hand")
        if gradients:
            _require_close(gradients, trial.gradients(), "Oracle: making the change by hand")


class _LastOutput(Readout):
    def read(self, reading: Reading) -> Iterator[Row]:
        logits = reading.logits[:, 0].flatten(1)
        for column in logits[:, :: 1 + logits.shape[1] // 32].T:
            yield {"metric": _LOGIT, "value": column}


class _Trial:
    def __init__(
        self, model: Any, inputs: Any, data: Any = None, keywords: Mapping[str, Any] | None = None
    ) -> None:
        self.model, self.inputs, self.keywords = wrap(model), Data.of(inputs), keywords or {}
        self.data = self.inputs if data is None else Data.of(data)
        self.examples = self.inputs.split()
        self.rows = list(range(len(self.examples)))

    @contextmanager
    def under(self, item: Intervention) -> Iterator[None]:
        """A module that it builds is dropped afterwards, so that each check starts alike."""
        with runner_of(self.model).added.temporary(), self.model.intervene(item, data=self.data):
            yield

    def feed(self, rows: list[int], left: bool = False) -> Feed:
        feed = self.model.feed(self.examples.take(rows), left=left)
        feed.place = rows, len(self.examples)
        return feed

    def outputs(self, rows: list[int] | None = None, left: bool = False) -> list[Tensor]:
        with self.model.evaluating():
            return self._run(rows or self.rows, left)

    def _run(self, rows: list[int], left: bool = False) -> list[Tensor]:
        """Each row's output, without its padding."""
        feed = self.feed(rows, left)
        whole = self.model(feed, **self.keywords)
        output = first_tensor([getattr(whole, "logits", None), whole])
        assert output is not None, "The model returns no tensor."
        if feed.main and output.ndim > 2 and output.shape[:2] == feed.main.mask.shape:
            return [row[mask] for row, mask in zip(output, feed.main.mask, strict=True)]
        return list(output)

    def gradients(self) -> list[Tensor]:
        """Of a fixed random projection of the outputs, for the module's own parameters."""
        with ExitStack() as stack:
            for parameter in self.model.parameters():
                stack.callback(assign(parameter, "grad", None))
            with self.model.in_mode(training=False), torch.enable_grad():
                output = torch.cat([row.flatten() for row in self._run(self.rows)])
                if output.requires_grad:
                    weights = torch.randn(len(output), generator=generator("testing"))
                    output.backward(weights.to(output))
            own = self.model.module.parameters()
            return [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in own]

    def has_logits(self) -> bool:
        with self.model.evaluating(), suppress(InputError):
            return self.model.logits(self.feed([0]), **self.keywords).ndim in (2, 3)
        return False

    @contextmanager
    def in_cell(self, item: Intervention) -> Iterator[tuple[Cell, Member]]:
        with runner_of(self.model).added.temporary(), self.model.evaluating():
            member = Member([preparer_of(self.model).bind(item, item.use, self.data, 0)])
            yield Cell(self.model, self.inputs, inputs=self.keywords), member

    def shares(self, item: Intervention) -> bool:
        """Whether a recipe would put its cell into one batch with others."""
        with self.in_cell(item) as (cell, member):
            return member.why_alone(cell) is None

    def reported(self, item: Intervention, tokens: int) -> list[Tensor]:
        """For each metric in its state, the inputs' values, in batches of so many tokens."""
        with self.in_cell(item) as (cell, member):
            record_state(cell, member, after_prompts(cell, member, tokens))
        return list(
            torch.tensor([row["value"] for row in member.record.rows]).split(len(self.rows))
        )

    def swept(self, cells: list[list[Intervention]]) -> list[Tensor]:
        """Each cell's last output for each input, as a recipe's `forward` stage computes it."""
        stage = Forward(probes=(_LastOutput(),))
        cell = Cell(self.model, self.inputs, inputs=self.keywords)

        def binder(items: list[Intervention]) -> AbstractContextManager[list[BuiltIntervention]]:
            bind = preparer_of(self.model).bind
            return nullcontext([bind(item, item.use, self.data, 0) for item in items])

        with runner_of(self.model).added.temporary():
            binders = [partial(binder, items) for items in cells]
            outcomes = dict(measure_cells(stage, cell, binders))
        values = []
        for _, outcome in sorted(outcomes.items()):
            if isinstance(outcome, Exception):
                raise outcome
            logits = [row["value"] for row in outcome.rows if row["metric"] == _LOGIT]
            values.append(torch.tensor(logits))
        return values

    def decoded(self, cache: bool, metrics: Sequence[str]) -> list[list[Tensor]]:
        """The likeliest probabilities at a few steps, and then each of the state's `metrics`.

        Sampling keeps clear of greedy near-ties.
        """
        longest = int(self.feed(self.rows).text.prompt.max())
        steps = min(3, (self.model.traits.context_length or longest + 3) - longest + 1)
        settings: dict[str, Any] = {"temperature": 1, "stop_at_eos": False, "candidates": 5}
        generations = self.model.generate_ids(
            self.examples, steps, inputs=self.keywords, cache=cache, **settings
        )
        likeliest = [torch.tensor(generation.steps["top"])[..., 1] for generation in generations]
        states = [state for generation in generations for state in generation.state.values()]
        reports = ([state[name] for state in states if name in state] for name in metrics)
        return [likeliest, *([torch.tensor(values)] for values in reports if values)]


def _distance(actual: list[Tensor], expected: list[Tensor]) -> float:
    """NaN if either holds one, so that it counts as neither close nor changed."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return float("inf")
    one, other = (
        torch.cat([x.flatten().cpu().double() for x in side]) for side in (actual, expected)
    )
    scale = other.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-12)
    return float((one - other).where(one != other, 0).abs().max() / scale)


def _require_close(actual: list[Tensor], expected: list[Tensor], what: str) -> None:
    if not (distance := _distance(actual, expected)) <= TOLERANCE:
        raise AssertionError(f"{what} changes the result by {distance:.2g} of its largest value.")


@contextmanager
def _checkpointing(root: Any) -> Iterator[None]:
    """Checkpoint each block directly: Hugging Face's own switch works only with dropout on."""
    from torch.utils.checkpoint import checkpoint
    from transformers.modeling_layers import GradientCheckpointingLayer

    recomputed = partial(checkpoint, use_reentrant=False)
    with ExitStack() as stack:
        for block in root.modules():
            if isinstance(block, GradientCheckpointingLayer):
                # Around the call and not `forward`, so that its hooks are recomputed with it.
                stack.callback(override(block, CALL_WITH_HOOKS, recomputed))
        yield


def _state(model: Model) -> dict[str, object]:
    state: dict[str, object] = {
        "torch's random state": torch.get_rng_state().numpy().tobytes(),
        "NumPy's random state": pickle.dumps(np.random.get_state()),
        "Python's random state": random.getstate(),
    }
    for path, module in model.module.named_modules():
        for name, value in vars(module).items():
            where = f"{path}.{name}".lstrip(".")
            if name in HOOK_ATTRIBUTES and isinstance(value, dict):
                state[where] = list(value)
            elif isinstance(value, str | int | float | None) or name == "forward":
                state[where] = repr(value)
        state[f"{path or 'the model'}'s children"] = list(map(id, module.children()))
    for name, tensor in (*model.module.named_parameters(), *model.module.named_buffers()):
        content = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        state[name] = id(tensor), hash(content.tobytes())
        state[f"{name}.requires_grad"] = tensor.requires_grad
    return state
