"""An optimizer that was made for a module which has since been built anew would train nothing."""

import gc
from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from probekit.ground.errors import InputError


def guard_optimizers(modules: nn.ModuleDict, name: str, earlier: Iterable[Tensor | None]) -> None:
    """Have those that hold a replaced parameter refuse a step that would miss the new module.

    `earlier` has None for a parameter that nothing holds any more. That is the usual case, and
    spares the search: a parameter does not know its optimizer.
    """
    replaced = {p for p in earlier if p is not None} - _present(modules, name)
    if not replaced:
        return
    for thing in gc.get_objects():
        if issubclass(type(thing), Optimizer) and replaced & _held(thing):
            thing.register_step_pre_hook(partial(_require_current, modules, name, replaced))


def _present(modules: nn.ModuleDict, name: str) -> set[Tensor]:
    return set(modules[name].parameters()) if name in modules else set()


def _held(optimizer: Optimizer) -> set[Tensor]:
    """Nothing of an object that only passes calls on to an optimizer, which is found by itself."""
    return {p for group in vars(optimizer).get("param_groups", ()) for p in group["params"]}


def _require_current(
    modules: nn.ModuleDict, name: str, replaced: set[Tensor], optimizer: Optimizer, *_: object
) -> None:
    present, held = _present(modules, name), _held(optimizer)
    if (replaced - present) & held and any(p.grad is not None for p in present - held):
        raise InputError(
            f"This optimizer would not train {name}: it holds the parameters of an earlier module. "
            "The module has been built anew since, as an untrained one is for another `seed`, "
            "`data` or option. Keep those the same in every block, or make the optimizer again."
        )
