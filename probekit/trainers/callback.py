"""`pk.callback`: following a schedule inside transformers' `Trainer` and its subclasses.

A trainer's events are not enough. None tells of an error, and it loads a checkpoint and makes its
optimizer before the first. So the callback also wraps public methods of the trainer that it is
given to: `train` and `save_model` for good, and a few more while `train` runs.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import TrainerCallback

from probekit.components.interventions import Intervention
from probekit.ground.callers import caller
from probekit.ground.changes import Hook, assign, override, restored
from probekit.ground.errors import InputError
from probekit.ground.interrupts import gated, interruptibly, restoring, uninterrupted
from probekit.ground.randomness import random_state
from probekit.hooks.scope import Scope
from probekit.model import Model, loop_of, preparer_of, runner_of
from probekit.runner import ranks
from probekit.runner.building import BuiltIntervention
from probekit.runner.schedule import Schedule, window, write_nothing
from probekit.stages.orthogonal import householder_parameters, keeping_diagonals
from probekit.stages.record import Record
from probekit.trainers import checkpoints
from probekit.trainers.joining import Joined, require_supported


def callback(model: Model, *items: Intervention, data: Any = None, seed: int = 0) -> Any:
    """A callback for `Trainer(model.module, callbacks=[...])`, which applies interventions in the
    steps that their schedules name. `data` and `seed` are as in `model.intervene`."""
    if not isinstance(model, Model):
        raise InputError(
            f"pk.callback first takes what pk.wrap returns, not a {type(model).__name__}."
        )
    if wrong := [item for item in items if not isinstance(item, Intervention)]:
        raise InputError(
            f"pk.callback takes interventions, one by one, not {wrong[0]!r:.60}. Make each with "
            "pk.intervention."
        )
    return Intervening(model, items, data, seed)


class Intervening(TrainerCallback):  # type: ignore[misc]
    def __init__(self, model: Model, items: Sequence[Intervention], data: Any, seed: int) -> None:
        self._model, self._given = model, (items, data, seed)
        self._prepare()
        self._overwritten: set[str] = set()
        """The interventions whose overwrites the weights have."""
        self._run: _Run | None = None
        self._latest: _Run | None = None
        """It stays when `train` has ended."""
        self._joined: Joined | None = None

    def _prepare(self) -> None:
        self._origins = preparer_of(self._model).with_origins(*self._given)
        self._device = self._model.device
        self._bound = list(self._origins)

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        from transformers import Trainer

        trainer: Any = caller(Trainer, "__init__")
        require_supported(trainer, self._model, self._bound)
        if any(isinstance(c, Intervening) and c is not self for c in _callbacks(trainer)):
            raise InputError("Give all the interventions to one pk.callback, in their order.")
        if self._model.device != self._device:  # the trainer has moved it
            self._prepare()

        def train(original: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
            if self in _callbacks(trainer):
                return self._train(trainer, original, *args, **options)
            if self._joined is not None and self._joined.hides_frozen:
                raise InputError(
                    "This trainer keeps equal on all ranks only the weights that it trained under "
                    "pk.callback. To train without the callback, make a new trainer."
                )
            return original(*args, **options)

        def save(original: Callable[..., Any], /, *args: Any, **options: Any) -> None:
            if self not in _callbacks(trainer):
                original(*args, **options)
                return
            folder = (args[0] if args else options.get("output_dir")) or trainer.args.output_dir
            self._save(partial(original, *args, **options), Path(folder), trainer.args.should_save)

        override(trainer, "train", train)
        override(trainer, "save_model", save)

    def _train(
        self,
        trainer: Any,
        train: Callable[..., Any],
        /,
        resume_from_checkpoint: Any = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        resumed = checkpoints.folder_of(resume_from_checkpoint, trainer.args.output_dir)
        if resumed:
            checkpoints.require_modules(resumed, self._bound)
        with gated(), ExitStack() as stack:
            self._joined = joined = Joined(trainer, self._model, self._bound, stack)
            run = _Run(self._model, self._bound, joined, resumed, self._overwritten)
            self._latest = run
            stack.callback(self._hand_over, run)
            stack.callback(assign(self, "_run", run))
            stack.callback(assign(runner_of(self._model).manager.calls, "step", 0))
            stack.callback(run.close)
            return interruptibly(train, resume_from_checkpoint, *args, **options)

    def _hand_over(self, run: "_Run") -> None:
        if run.step:
            loop_of(self._model).take_over(self._origins, run.step, self._overwritten)

    def _save(self, save_model: Callable[[], Any], folder: Path, writes: bool) -> None:
        if self._run is None:  # a run replaces an earlier one's checkpoints, as the trainer does
            checkpoints.require_nothing_lost(folder, self._model, self._bound)
        with self._latest.as_evaluated() if self._latest else nullcontext():
            interruptibly(save_model)
            checkpoints.save_modules(folder, self._model, self._bound, writes)
            if self._run is not None:
                tensors = self._run.own_tensors()  # every rank helps to gather them
                if writes:
                    checkpoints.save_progress(folder, tensors, self._overwritten)

    @property
    def _running(self) -> "_Run":
        if self._run is None:
            raise InputError(
                "pk.callback must be there when the trainer is made, to see it load a checkpoint and "
                "make its optimizer. Pass it as `callbacks=[...]`, and not to `add_callback`."
            )
        return self._run

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        a_pass = _steps_a_pass(given["train_dataloader"], args.gradient_accumulation_steps)
        saves = args.save_strategy != "no"
        self._running.begin(state.global_step, a_pass, state.max_steps, saves)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._running.go_to(state.global_step + 1)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._running.before_update()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._running.after_update()

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """The totals are logged after the last evaluation, and before the best weights are loaded."""
        if self._run is not None and "train_runtime" in given["logs"]:
            self._run.detach()

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.load_best_model_at_end and (best := state.best_model_checkpoint):
            self._running.load(Path(best))
            self._running.step = state.best_global_step
        self._running.end()


def _callbacks(trainer: Any) -> list[Any]:
    return list(trainer.callback_handler.callbacks)


def _steps_a_pass(batches: Any, accumulate: int) -> int | None:
    try:
        return -(-len(batches) // accumulate)
    except TypeError:  # the data is a stream
        return None


class _Run:
    """One call of `train`."""

    def __init__(
        self,
        model: Model,
        bound: Sequence[BuiltIntervention],
        joined: Joined,
        resumed: Path | None,
        overwritten: set[str],
    ) -> None:
        self._model, self._runner, self._bound = model, runner_of(model), bound
        self._joined, self._resumed, self._overwritten = joined, resumed, overwritten
        self._schedule = Schedule(self._runner, {})
        self._attached, self._updating = ExitStack(), ExitStack()
        self._acting: list[BuiltIntervention] | None = None
        self._scopes: list[Scope] = []
        self._record = Record()
        self._householder: list[Any] = []
        self._first_step = ExitStack()
        self._awaiting_head: list[str] = []
        """The interventions with a site at the output head, until training has called that."""
        self.step = 0
        """The step that the weights are from, or that is under way."""

    def begin(self, done: int, a_pass: int | None, length: int, saves: bool) -> None:
        """An evaluation before the next step sees the interventions of the last, or of the first."""
        self.detach()
        windows = {bound: window(bound.item, a_pass, length) for bound in self._bound}
        self._schedule = Schedule(self._runner, windows)
        self._overwritten.clear()
        if self._resumed:
            self.load(self._resumed)
        for bound in self._bound:  # what cannot be attached or saved is refused before training
            with restored(random_state), ExitStack() as stack:
                scope = bound.attach(self._runner, stack, write=write_nothing)
                if saves:
                    self._model.state_dict(added=True)
            self._await_head(scope)
        trained = {p: p for p in self._model.parameters() if p.requires_grad}
        self._householder = householder_parameters(self._runner.modules(), trained)  # type: ignore[arg-type]
        self.go_to(max(done, 1))
        self._runner.begin_step(done)

    def _await_head(self, scope: Scope) -> None:
        """A trainer may compute its loss from the head's weight, and never call the head."""

        def called(*_: Any) -> None:
            if torch.is_grad_enabled():
                self._awaiting_head.clear()

        head = getattr(self._model.traits.root, "get_output_embeddings", lambda: None)()
        if head is not None and any(site.module in head.modules() for site in scope.sites):
            self._awaiting_head.append(scope.name)
            self._first_step.push(head.register_forward_pre_hook(Hook(called)))

    def load(self, folder: Path) -> None:
        """Add what the trainer does not load of a checkpoint."""
        self.detach()
        checkpoints.load_modules(folder, self._model, self._bound)
        step, tensors, overwritten = checkpoints.load_progress(folder)
        self._overwritten.clear()
        self._overwritten.update(overwritten)
        if tensors:
            named = checkpoints.named_tensors(self._model)
            for name, value in tensors.items():
                ranks.write(named[name], value)
            with restored(random_state), ExitStack() as stack:
                # Loading tells the interventions that these weights were trained under them.
                self._schedule.attach(stack, step)
                self._model.module.load_state_dict(self._model.module.state_dict(keep_vars=True))
                self._model.added.load_state_dict(self._model.added.state_dict())

    def own_tensors(self) -> dict[str, Tensor]:
        return checkpoints.saved_in_another_form(self._model) if self._bound else {}

    @restoring
    def as_evaluated(self) -> Iterator[None]:
        """With the interventions of its step, unless the run or a user's block has some attached."""
        with restored(random_state), ExitStack() as stack:
            if not any(scope.intervenes for scope in self._runner.manager.scopes()):
                self._schedule.attach(stack, self.step)
            yield

    def go_to(self, step: int) -> None:
        self.step = step
        self._runner.begin_step(step)
        acting = self._schedule.acting(step)
        if acting == self._acting:
            return
        self.detach()
        self._acting, earlier = acting, set(self._overwritten)

        def write(bound: BuiltIntervention, tensor: Tensor, value: Tensor) -> None:
            if bound.name not in earlier:
                self._overwritten.add(bound.name)
                ranks.write(tensor, value)

        with restored(random_state):
            self._scopes = self._schedule.attach(self._attached, step, write)

    @uninterrupted
    def detach(self) -> None:
        self._attached.close()
        for scope in self._scopes:
            self._record.count(scope.name, scope.counts())
        self._acting, self._scopes = None, []

    def close(self) -> None:
        self._first_step.close()
        self.detach()

    def before_update(self) -> None:
        self._first_step.close()
        if self._awaiting_head:
            raise InputError(
                f"{self._awaiting_head[0]} has a site at the output head, and this trainer computes "
                "its loss without calling the head. Use the final norm's output as the site, or give "
                "the trainer a `compute_loss_func`, which gets the edited logits."
            )
        for scope in self._scopes:
            scope.require_heeded()
        self._joined.before_update()
        self._updating.enter_context(keeping_diagonals(self._householder))

    def after_update(self) -> None:
        self._updating.close()
        self._joined.after_update()

    def end(self) -> None:
        self.detach()
        self._record.require_fired()
