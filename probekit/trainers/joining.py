"""Having a trainer treat added modules as part of its model, which does not hold them."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from probekit.adapters.ranks.shards import in_process_group, is_shard
from probekit.ground.changes import assign, override
from probekit.ground.errors import InputError
from probekit.internals import uncompiled
from probekit.model import Model, runner_of
from probekit.runner.building import BuiltIntervention, scheduled
from probekit.runner.ranks import cheapest
from probekit.runner.schedule import write_nothing


def require_supported(trainer: Any, model: Model, bound: Sequence[BuiltIntervention]) -> None:
    args, state = trainer.args, trainer.accelerator.state
    if trainer.model_init or uncompiled(trainer.model) is not uncompiled(model.module):
        raise InputError(
            "The trainer trains another module than the one that pk.callback was given. Pass it "
            "`model.module`. In the place of `peft_config`, use the intervention `lora`, or wrap "
            "what `get_peft_model` returns."
        )
    cut = getattr(state, "parallelism_config", None)
    refused = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP1": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        "DataParallel, which the trainer uses for several GPUs in one process": args.n_gpu > 1,
        "context or sequence parallelism": cut and (cut.cp_enabled or cut.sp_enabled),
    }
    for name, used in refused.items():
        if used:
            raise InputError(
                f"Interventions cannot be applied under {name}. Start one process for each device "
                "with torchrun, and use DistributedDataParallel or FSDP2."
            )
    if not (adding := [one.name for one in bound if one.adds_module]):
        return
    if "layerwise" in args.optim or "lomo" in args.optim:
        raise InputError(
            f"An optimizer that steps during the backward pass would not train {adding[0]}. "
            "Choose another `optim`."
        )
    if trainer.is_fsdp_enabled and args.save_strategy != "no" and not args.save_only_model:
        raise InputError(
            f"Under `fsdp` the trainer cannot save the optimizer's state for {adding[0]}. Set "
            "`save_only_model=True`, or use DistributedDataParallel."
        )


class Joined:
    """It lasts for one call of `train`, whose end closes `stack`."""

    def __init__(
        self, trainer: Any, model: Model, bound: Sequence[BuiltIntervention], stack: ExitStack
    ) -> None:
        self._trainer, self._model, self._bound, self._stack = trainer, model, bound, stack
        runner_of(model).added.follow()
        for one in bound:
            if one.adds_module and dict(model.added.items()).get(one.name) is not one.built:
                raise InputError(
                    f"The module of {one.name} has been dropped or built anew since pk.callback was "
                    "called. Make the callback and the trainer again."
                )
        self._added = nn.ModuleDict({one.name: one.built for one in bound if one.adds_module})
        self._trained = [p for p in self._added.parameters() if p.requires_grad]
        self._clipped = False
        self.hides_frozen = False
        """The trainer's DDP has been made without some parameters."""
        if in_process_group() and not trainer.is_fsdp_enabled:
            stack.callback(override(trainer, "create_optimizer", self._then_hide_frozen))
        if not self._added:
            return
        self._added.train(model.module.training).zero_grad()
        stack.callback(self._added.zero_grad)
        stack.callback(override(model.module, "train", self._set_mode))
        stack.callback(override(trainer, "create_scheduler", self._join_optimizer_first))
        stack.callback(override(trainer.accelerator, "clip_grad_norm_", self._clip))
        for parameter in self._trained:
            stack.push(parameter.register_post_accumulate_grad_hook(_make_dense))

    def _set_mode(self, train: Callable[[bool], Any], mode: bool = True) -> Any:
        self._added.train(mode)
        return train(mode)

    def _join_optimizer_first(self, create: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        """By now the optimizer is final, and its state has not been loaded."""
        trainer, groups = self._trainer, self._trainer.optimizer.param_groups
        held = {parameter for group in groups for parameter in group["params"]}
        missing = {n: p for n, p in self._added.named_parameters() if p.requires_grad}
        missing = {name: p for name, p in missing.items() if p not in held}
        if missing and trainer.lr_scheduler is not None:
            raise InputError(
                f'Your optimizer lacks "added.{next(iter(missing))}". Make it after you call '
                "pk.callback, and give it `model.parameters()`, which includes added modules."
            )
        decaying = set(trainer.get_decay_parameter_names(self._added))
        settings = {key: value for key, value in groups[0].items() if key != "params"}
        for decays, change in ((True, {}), (False, {"weight_decay": 0.0})):
            if chosen := [p for name, p in missing.items() if (name in decaying) == decays]:
                trainer.optimizer.add_param_group({**settings, **change, "params": chosen})
        return create(*args, **named)

    def _clip(
        self, clip: Callable[..., Any], parameters: Iterable[Tensor], /, *args: Any, **named: Any
    ) -> Any:
        self._clipped = True
        return clip([*parameters, *self._trained], *args, **named)

    def before_update(self) -> None:
        if self._trained and self._trainer.args.max_grad_norm > 0 and not self._clipped:
            raise InputError(
                "This trainer clips gradients in a way that leaves out added modules. Set "
                "`max_grad_norm=0`."
            )

    def after_update(self) -> None:
        self._clipped = False
        for parameter in self._trained:
            parameter.grad = None

    def _then_hide_frozen(self, create: Callable[..., Any], /, *args: Any, **named: Any) -> Any:
        """DDP is made next. It would compute and send gradients also for the parameters that are
        frozen in every step, as under LoRA. It needs one parameter, so the smallest stays."""
        optimizer, module = create(*args, **named), self._model.module
        free = [parameter for parameter in module.parameters() if parameter.requires_grad]
        if any(map(is_shard, free)):
            return optimizer
        with ExitStack() as stack:
            for bound in self._bound:
                if not scheduled(bound.item) and bound.adds_module:
                    bound.attach(runner_of(self._model), stack, write=write_nothing)
            frozen = [parameter for parameter in free if not parameter.requires_grad]
        if frozen and len(frozen) == len(free):
            stays = cheapest(frozen)
            frozen = [parameter for parameter in frozen if parameter is not stays]
        self.hides_frozen = bool(frozen)
        for parameter in frozen:
            self._stack.callback(assign(parameter, "requires_grad", False))
        return optimizer


def _make_dense(parameter: Tensor) -> None:
    """The trainer's optimizers and its clipping take no sparse gradient."""
    if parameter.grad is not None and parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_dense()
