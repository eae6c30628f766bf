"""What interventions have built, so that an edit which changes it counts as a model with a state."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from probekit.adapters.module_state import ModuleState
from probekit.runner.building import BuiltIntervention

_MOST_MEMBERS, _MOST_NUMBERS = 256, 1 << 18


class BuiltState(ModuleState):
    """Added modules are in the model's own state. What is large at the start is not watched, since
    every cell would pay for a copy. Nor are the contents of private attributes, which hold caches."""

    def __init__(self, bound: Iterable[BuiltIntervention] = ()) -> None:
        super().__init__({})
        watched = tuple(one.built for one in bound if one.built is not None and not one.adds_module)
        if watched:
            holder = nn.Module()
            vars(holder)["built"] = watched
            self.include("interventions", holder)

    def _note(self, path: str, thing: Any) -> Iterable[tuple[Any, Any]]:
        members = super()._note(path, thing)
        if isinstance(thing, dict | nn.Module):
            return members
        return [(name, member) for name, member in members if not str(name).startswith("_")]

    def _is_part(self, thing: Any) -> bool:
        if not super()._is_part(thing):
            return False
        if isinstance(thing, Tensor):
            return thing.numel() <= _MOST_NUMBERS
        if isinstance(thing, np.ndarray):
            return thing.size <= _MOST_NUMBERS
        return not isinstance(thing, dict | list | deque | set) or len(thing) <= _MOST_MEMBERS
