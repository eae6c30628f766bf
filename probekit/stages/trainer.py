"""The training loop. It can stop after any step and go on elsewhere, with the same bits.

A step's examples, rates and random draws are functions of its number, so what the model and
the optimizers hold is all that a fork has to carry.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from probekit.components.cell import Cell
from probekit.components.training import Optimizer
from probekit.ground.changes import assign
from probekit.ground.errors import InputError, ProbekitError
from probekit.ground.notes import collected
from probekit.ground.patterns import ADDED
from probekit.ground.randomness import seeded
from probekit.model import runner_of
from probekit.runner.budget import if_out_of_memory
from probekit.runner.building import BuiltIntervention
from probekit.runner.schedule import Schedule
from probekit.stages.checkpoint import Checkpoint
from probekit.stages.learning import FROZEN, Learning
from probekit.stages.orthogonal import householder_parameters, keeping_diagonals
from probekit.stages.precision import LOSS_SCALES, Masters
from probekit.stages.record import Record
from probekit.stages.shared_batch import Batch, Member
from probekit.stages.train import Order, Train
from probekit.stages.weights import Weights

_MASTER = "float32"
_SECONDS_UNREAD = 5


class Trainer:
    def __init__(
        self, stage: Train, cell: Cell, bound: list[BuiltIntervention], weights: Weights, more: bool
    ) -> None:
        """`more`: interventions that start later are left out, and may bring parameters."""
        self.stage, self.cell, self.model, self.weights = stage, cell, cell.model, weights
        self.step, self.record, self._learning = 0, Record(), False
        self.length, self._a_pass = stage.length(cell.data), stage.steps_a_pass(cell.data)
        windows = {built: stage.window(built.item, cell.data) for built in bound}
        self._schedule = Schedule(runner_of(self.model), windows, cell.stage)
        self._order = Order(stage, cell)
        self._trained: dict[str, nn.Parameter] = {}
        self._optimizers: list[tuple[Optimizer, torch.optim.Optimizer, list[nn.Parameter]]] = []
        self._masters, self._notes = Masters(), list[str]()
        self._stepped: dict[str, nn.Parameter] = {}
        """What the optimizers hold for each trained parameter: itself, or its master."""
        self._unread: list[Tensor] = []
        """The losses of the latest steps, while they are still on the device."""
        self._read_by = time.monotonic() + _SECONDS_UNREAD
        for options in stage.optimizers:
            self._add_optimizer(options, more)
        if not self._trained and not more:
            raise InputError("No optimizer has a parameter that requires a gradient.")
        steps: dict[Tensor, nn.Parameter] = {self._trained[n]: p for n, p in self._stepped.items()}
        self._householder = householder_parameters(runner_of(self.model).modules(), steps)
        self._added = Learning(bound, steps, weights)
        weights.watch()

    def left_out(self) -> dict[str, str]:
        """By id, why an added module cannot be trained. It is known before the first step."""
        return self._added.left_out()

    def untrained(self) -> dict[str, str]:
        """By id, why no step so far has trained an added module."""
        reasons = self._added.untrained()
        return reasons if self.length else dict.fromkeys(reasons, "there are no steps")

    def _add_optimizer(self, options: Optimizer, more: bool) -> None:
        matched = self.model.find_parameters(options.parameters, not (options.optional or more))
        free = {n: p for n, p in matched.items() if p.requires_grad and n not in self._trained}
        if offloaded := [name for name, parameter in free.items() if parameter.is_meta]:
            raise InputError(f'"{offloaded[0]}" is offloaded, so it cannot be trained.')
        if free:
            stepped = self._masters.stepped(free)
            self._trained |= free
            self._stepped |= stepped
            with collected([] if more else self._notes):
                self._optimizers.append((options, options.create(stepped), list(stepped.values())))

    def checkpoint(self) -> Checkpoint:
        """It shares tensors with the model, so save it before the next step."""
        self._read_losses()
        finished = self.step == self.length
        saves = self.stage.save_weights if finished else False
        weights = self.weights.whole() if saves is True else self.weights.changed()
        if saves == "trained":
            weights |= self.model.added.state_dict(prefix=ADDED)
        state = {} if finished else self._optimizer_state()
        tied = self.weights.tied() if saves is True else {}
        attributes = self.weights.attributes()
        as_saved = self._as_saved() if saves else {}
        weights |= {name: self.weights.named()[name] for name in as_saved}
        return Checkpoint(
            self.step,
            self.record,
            weights,
            state,
            tied,
            self._learning,
            attributes,
            as_saved,
            dict(self._added.gradients),
        )

    def _as_saved(self) -> dict[str, Tensor]:
        """The tensors that an intervention of the last step has `state_dict` give in another form."""
        before = self.weights.state_dict()
        with ExitStack() as stack:
            self._schedule.attach(stack, self.length)
            own, stored = self.weights.named(), self.weights.state_dict()
        names = (name for name in stored if name in own and before.get(name) is own[name])
        return {name: stored[name] for name in names if stored[name] is not own[name]}

    def _optimizer_state(self) -> dict[str, dict[str, Any]]:
        names: dict[Tensor, str] = {parameter: name for name, parameter in self._stepped.items()}
        states = {names[p]: state for _, o, _ in self._optimizers for p, state in o.state.items()}
        for name, parameter in self._trained.items():
            if parameter in self._masters.of:
                states[name] = {**states.get(name, {}), _MASTER: self._stepped[name]}
        return states

    def resume(self, checkpoint: Checkpoint) -> None:
        self.step, self.record = checkpoint.step, checkpoint.record
        self._learning, self._added.gradients = checkpoint.learning, checkpoint.gradients
        self.weights.load(checkpoint.weights, checkpoint.attributes)
        owners = {p: optimizer for _, optimizer, held in self._optimizers for p in held}
        for name, state in checkpoint.optimizer.items():
            stepped = self._stepped[name]
            if _MASTER in state:
                stepped.detach().copy_(state.pop(_MASTER))
            if state:
                owners[stepped].state[stepped] = state

    def run(self, stop: int, pause: Callable[[], object]) -> None:
        """Train up to step `stop`, or until `pause`, which is asked after each step, returns True."""
        began, paused = time.perf_counter(), False
        self.record.notes += [note for note in self._notes if note not in self.record.notes]
        if self.stage.save_weights:
            self._as_saved()  # what cannot be saved is refused before it is trained
        with self._training(), collected(self.record.notes):
            if not self.length:
                with self._attached():
                    self._probe(replace(self.cell, step=0))
            while self.step < stop and not paused:
                end = min(stop, self._schedule.next_change(self.step))
                with self._attached():
                    while self.step < end and not paused:
                        self._take_step()
                        paused = pause() is True
            self._read_losses()
        self.record.seconds += time.perf_counter() - began
        if self.step == self.length:
            self.record.require_fired()
            if self.length and not self._learning:
                raise InputError(
                    "No trained parameter got a gradient in any step, so nothing was learnt. The "
                    "loss does not depend on them, or only through a step that has no gradient, "
                    "such as a comparison, argmax or detach."
                )
            self._note_untrained()

    def _note_untrained(self) -> None:
        """No error, since a control may leave a module out, or give it no strength."""
        for name, reason in self.untrained().items():
            if self.length and reason != FROZEN:
                message = f'The module of {name} was not trained in "{self.cell.stage}": {reason}.'
                self.record.notes.append(message)

    @contextmanager
    def _training(self) -> Iterator[None]:
        model = self.model
        with ExitStack() as stack:
            stack.enter_context(model.in_mode(training=self.stage.mode == "train"))
            stack.enter_context(torch.enable_grad())
            stack.callback(assign(runner_of(model), "inputs", self.cell.inputs))
            for name, parameter in model.named_parameters():
                stack.callback(assign(parameter, "grad", None))
                stack.callback(assign(parameter, "requires_grad", name in self._trained))
            modules = [site.module for site in model.find_sites(self.stage.compile)]
            stack.enter_context(runner_of(model).training(modules))
            for module in modules:
                stack.callback(assign(module, "forward", torch.compile(module.forward)))
            yield

    @contextmanager
    def _attached(self) -> Iterator[None]:
        """The interventions of the next step, in the order written. An overwrite is made once."""
        step = self.step + 1

        def write(bound: BuiltIntervention, tensor: Tensor, value: Tensor) -> None:
            if self._schedule.starts(bound, step):
                self.weights.write(tensor, value)

        with ExitStack() as stack:
            scopes = self._schedule.attach(stack, step, write)
            yield
            for scope in scopes:
                scope.require_heeded()
                self.record.count(scope.name, scope.counts())

    def _take_step(self) -> None:
        step = self.step + 1
        runner_of(self.model).begin_step(step)
        cell = replace(self.cell, step=step, last_step=step == self.length)
        with seeded(cell.seed, cell.stage, step), self._changing_only_added():
            self._unread.append(self._gradients(cell))
            self._update(step)
        self.step = step
        probes = self.stage.probes_at(step, self._a_pass, self.length)
        if probes or self._unread[0].is_cpu or time.monotonic() > self._read_by:
            loss = self._read_losses()
            if probes:
                self._probe(replace(cell, loss=loss))

    @contextmanager
    def _changing_only_added(self) -> Iterator[None]:
        """With `save_weights: added`, the first step shows whether the model changes its buffers."""
        if self.step or not self.stage.saves_added:
            yield
            return
        before = self.weights.own_buffers()
        yield
        for name, value in self.weights.own_buffers().items():
            if before.get(name) != value:
                raise _not_saved(name, "Give the stage `mode: eval`")

    def _read_losses(self) -> float | None:
        """The latest. Reading makes the host wait for the device, so it is done for many steps."""
        losses, self._unread = self._unread, []
        self._read_by = time.monotonic() + _SECONDS_UNREAD
        totals = [sum(parts) for parts in torch.stack(losses).tolist()] if losses else []
        for step, loss in enumerate(totals, self.step - len(totals) + 1):
            if not math.isfinite(loss):
                raise ProbekitError(
                    f"The loss is {loss} at step {step}. Try a lower learning rate."
                )
        return totals[-1] if totals else None

    @if_out_of_memory(
        "A training step runs out of memory. Raise the stage's `accumulate`, which cuts each batch "
        "into parts, or lower its `batch_size`."
    )
    def _gradients(self, cell: Cell) -> Tensor:
        """Returns each part's share of the loss."""
        if not self._masters.need_scaling:
            return self._backward(cell, 1)
        for scale in LOSS_SCALES:
            for parameter in self._stepped.values():
                parameter.grad = None
            with seeded(cell.seed, cell.stage, cell.step):
                losses = self._backward(cell, scale)
            gradients = [p.grad.div_(scale) for p in self._stepped.values() if p.grad is not None]
            if not gradients or torch.stack([g.sum() for g in gradients]).isfinite().all():
                return losses
        raise ProbekitError(f"The gradients overflow float16 at step {cell.step}. Use bfloat16.")

    def _backward(self, cell: Cell, scale: float) -> Tensor:
        batch, objective = self._order.batch(self.step + 1), self.stage.objective
        parts = list(batch.batches(-(-len(batch) // self.stage.accumulate)))
        counts = [objective.count_terms(cell, part) for part in parts] if len(parts) > 1 else [1]
        losses = torch.zeros(self.stage.accumulate, device=self.model.device)
        for index, (part, count) in enumerate(zip(parts, counts, strict=True)):
            if any(counts) and not count:
                continue
            with self._autocast():
                loss = objective.loss(cell, part)
            if len(parts) > 1:
                loss = loss * (count / (sum(counts) or 1))
            if loss.requires_grad:  # with everything frozen it does not
                (loss if scale == 1 else loss * scale).backward()
            elif not self._schedule.windows and self._trained:
                raise InputError("The loss does not depend on any parameter that is trained.")
            self._masters.gather()
            losses = losses.to(torch.promote_types(losses.dtype, loss.dtype))
            losses[index] = loss.detach().reshape(())
        return losses

    def _update(self, step: int) -> None:
        self._added.observe()
        for name, parameter in self._trained.items():
            learns = self._stepped[name].grad is not None
            if learns and self.stage.saves_added and not name.startswith(ADDED):
                raise _not_saved(name, "Give the optimizers `parameters: added`")
            if learns:
                self.weights.touch(name, parameter)
            self._learning |= learns or not parameter.requires_grad
        for options, _, parameters in self._optimizers:
            for parameter in parameters:
                if parameter.grad is not None and parameter.grad.is_sparse and not options.sparse:
                    parameter.grad = parameter.grad.to_dense()
        if self.stage.clip:
            _clip(list(self._stepped.values()), self.stage.clip)
        self._masters.follow()
        with keeping_diagonals(self._householder):
            for options, optimizer, _ in self._optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = options.rate(step, self.length)
                optimizer.step()
        self._masters.write_back()
        for parameter in self._stepped.values():
            parameter.grad = None

    def _probe(self, cell: Cell) -> None:
        record, runner = Record(), runner_of(self.model)
        limited = runner.budget.limited(self.stage.batch_tokens)
        with self.model.evaluating(), runner.leaving_no_trace(), self._autocast(), limited:
            with seeded(cell.seed, cell.stage, cell.step, "readouts"):
                batch = Batch(cell, [Member(record=record)], self.stage.batch_tokens)
                self.stage.exercise(cell, batch)
            self.stage.measure(cell, record)
        if not self.stage.probes and self.step:
            record.add("train", {"metric": "batch_loss", "value": cell.loss})
        self.stage.label(cell, record)
        when = {"step": self.step, "epoch": self.step / self._a_pass}
        self.record.artifacts |= record.artifacts
        self.record.findings = record.findings
        self.record.rows += [row | when for row in record.rows]

    def _autocast(self) -> Any:
        device, enabled = self.model.device.type, self.stage.autocasts
        return torch.autocast(device, torch.bfloat16, enabled, cache_enabled=False)


def _not_saved(name: str, fix: str) -> InputError:
    return InputError(
        f'Training changes the model\'s own "{name}", which `save_weights: added` would not keep. '
        f"{fix}, or write `save_weights: trained`."
    )


def _clip(parameters: list[nn.Parameter], limit: float) -> None:
    """`clip_grad_norm_` takes no sparse gradient, whose repeated rows must be summed first."""
    values: list[Tensor] = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
            values.append(parameter.grad.values())
        elif parameter.grad is not None:
            values.append(parameter.grad)
    if values:
        factor = (limit / (nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1)
        for gradient in values:
            gradient.mul_(factor)
