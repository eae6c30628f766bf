"""What others have attached to the model. Shared work must not change what it would do."""

from collections.abc import Iterable

from torch import nn

from probekit.ground.changes import Hook, Override
from probekit.internals import BRIDGE_CODE, RECORDERS, hooks_after, hooks_before, is_only_placed
from probekit.runner.runner import Runner

# Hooks that only take note, as a profiler's do, and those of which a TransformerLens model is made.
_HARMLESS = (RECORDERS, "torch.utils.module_tracker", BRIDGE_CODE)


def obstacle_to_sharing(runner: Runner) -> str | None:
    """A stranger's hook may treat rows differently, or count its calls, so it must see the plain
    batches. This says what there is of that kind."""
    if runner.manager.scopes():
        return "the run is inside a block of `intervene` or `capture`"
    if reason := runner.adapter.batch_mates_matter:
        return reason
    return foreign_code(runner)


def foreign_code(runner: Runner) -> str | None:
    """Where others' code runs in a pass, if it does."""
    if _any_foreign([*hooks_before(None).values(), *hooks_after(None).values()]):
        return "a hook is registered for all modules"
    for module in dict.fromkeys(runner.modules()):
        hooked = _any_foreign([*hooks_before(module).values(), *hooks_after(module).values()])
        if hooked or is_replaced(module):
            paths = {part: path for path, part in runner.adapter.root.named_modules()}
            path = paths.get(module, type(module).__name__)
            where = f'"{path}"' if path else "the model"
            return f"{where} has {'a hook' if hooked else 'a `forward`'} that is not probekit's"
    return None


def output_is_watched(modules: Iterable[nn.Module]) -> bool:
    """Whether others' code sees what one of these modules returns."""
    return _any_foreign(hooks_after(None).values()) or any(
        _any_foreign(hooks_after(module).values()) or _has_own_forward(module) for module in modules
    )


def is_replaced(module: nn.Module) -> bool:
    """Whether others' code runs in place of its `forward`, and does more than place its weights."""
    return _has_own_forward(module) and not is_only_placed(module)


def _any_foreign(hooks: Iterable[object]) -> bool:
    return any(not isinstance(hook, Hook) and not _of_a_library(hook) for hook in hooks)


def _of_a_library(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith(_HARMLESS)


def _has_own_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    while isinstance(forward, Override):
        forward = forward.original
    if forward is None or _of_a_library(forward):
        return False
    bound = getattr(forward, "__self__", None), getattr(forward, "__func__", None)
    return bound != (module, type(module).forward)
