"""The few tokens of a trial, for calls that `model.trial` does not make itself."""

from typing import Any

from torch import nn

import probekit as pk


def trial_arguments(model: pk.Model) -> tuple[tuple[Any, ...], dict[str, Any]]:
    calls: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def keep(_: nn.Module, args: Any, named: Any) -> None:
        calls.append((args, dict(named)))

    with model.trial() as run, model.module.register_forward_pre_hook(keep, with_kwargs=True):
        run()
    return calls[0]
