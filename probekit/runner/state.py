"""The model and its added modules as one set of weights."""

from collections.abc import Mapping
from typing import Any

from probekit.ground.errors import InputError
from probekit.runner.runner import Runner

FOR_ADDED_TOO = {
    *("to", "cpu", "cuda", "float", "double", "half", "bfloat16"),
    *("zero_grad", "requires_grad_"),
}
"""The methods of a module that the wrapper calls on the added modules as well."""


def state_dict(runner: Runner, added: bool, *args: Any, **options: Any) -> dict[str, Any]:
    state: dict[str, Any] = runner.module.state_dict(*args, **options)
    if added:
        own: dict[str, Any] = options | {
            "destination": state,
            "prefix": options.get("prefix", "") + "added.",
        }
        runner.added.modules.state_dict(**own)
    return state


def load_state_dict(
    runner: Runner, state: Mapping[str, Any], strict: bool = True, assign: bool = False
) -> Any:
    modules, known = runner.added.modules, runner.module.state_dict()
    extra = [key for key in state if key.startswith("added.") and key not in known]
    if not extra:
        return runner.module.load_state_dict(state, strict, assign)
    names = dict.fromkeys(key.split(".")[1] for key in extra)
    if absent := [name for name in names if name not in modules]:
        raise InputError(
            f'These weights hold the added module "{absent[0]}", which this model does not have. '
            "Load them inside the `with model.intervene(...)` block that builds it."
        )
    rest = {key: value for key, value in state.items() if key not in set(extra)}
    report = runner.module.load_state_dict(rest, strict, assign)
    for name in names:
        prefix = f"added.{name}."
        own = {key.removeprefix(prefix): state[key] for key in extra if key.startswith(prefix)}
        for keys, more in zip(
            report, modules[name].load_state_dict(own, strict, assign), strict=True
        ):
            keys += [prefix + key for key in more]
    return report
