"""transformers' models take any keyword, and drop those that they do not know."""

import inspect
from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import nn

from probekit.ground.errors import InputError, suggest


def known_keywords(model: nn.Module) -> frozenset[str] | None:
    """What some layer reads. None if the user wrote the model, which may then read anything."""
    from transformers.utils import TransformersKwargs

    if not type(model).__module__.startswith("transformers."):
        return None
    kinds: set[Any] = {type(layer) for layer in model.modules()}
    common = frozenset({"return_dict", *TransformersKwargs.__annotations__})
    return common.union(*map(_parameters, kinds))


def require_known(names: Iterable[str], known: frozenset[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(
                f'The model would ignore "{name}" in `inputs`. {suggest(name, sorted(known))}'
            )


@cache
def _parameters(layer: Any) -> list[str]:
    return list(inspect.signature(layer.forward).parameters)[1:]
