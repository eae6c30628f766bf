"""What modules hold besides the values of their parameters, and putting that back in place.

A model may count its steps in an attribute, make a buffer when it is first called, or append to a
list. Each thing that can change in place is a part: a module, a container, a tensor, a generator, or
an object or class of the user's own. Hooks and modes are left to whoever changes them.
"""

import random
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from operator import is_
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from probekit.ground.changes import Override
from probekit.ground.interrupts import uninterrupted
from probekit.internals import HAS_RECORDERS, HOOK_ATTRIBUTES, MEMBER_TABLES
from probekit.usercode.snapshot import is_local

PLAIN = str, int, float, type(None)
_CONTAINERS = dict, list, deque, set
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_SELF_ARRANGING = {"bitsandbytes", "transformer_lens"}
"""Their modules set themselves up when first run, in ways that must not be half undone."""
_LIBRARIES = {"probekit", "torch", "transformers", "peft", *_SELF_ARRANGING}
_NOT_STATE = {"training", "forward", HAS_RECORDERS, *HOOK_ATTRIBUTES}


class Part(NamedTuple):
    thing: Any
    held: Any
    """A shallow copy of what it held."""
    entries: dict[Any, Any] | None
    """A copy of a dict, or of a module's own, by which most parts are seen unchanged at a glance."""


class ModuleState:
    def __init__(self, roots: Mapping[str, nn.Module]) -> None:
        self.parts: dict[str, Part] = {}
        self.reached: dict[int, tuple[str, Any]] = {}
        """By identity, all that was reached and is not a plain value, with its path."""
        self._packages: set[str] = set()
        self._own: dict[type, bool] = {}
        for path, root in roots.items():
            self.include(path, root)

    @uninterrupted
    def include(self, path: str, root: nn.Module) -> None:
        """Note a further module as it is now, unless it is known."""
        if id(root) in self.reached:
            return
        self._packages.add(_package(type(root)))
        waiting: list[tuple[str, Any]] = [*root.named_buffers(path), (path, root)]
        while waiting:
            path, thing = waiting.pop()
            if id(thing) not in self.reached:
                self.reached[id(thing)] = path, thing
                members = self._note(path, thing)
                waiting += [(_joined(path, k), v) for k, v in members if not isinstance(v, PLAIN)]

    def changed(self) -> dict[str, Part]:
        return {path: part for path, part in self.parts.items() if not _is_unchanged(part)}

    @uninterrupted
    def restore(self) -> str | None:
        """Put it all back, any number of times. Returns the name of something that had changed."""
        changed, name = self.changed(), None
        for path, part in changed.items():
            if not name:
                keys = differing(read(part.thing), part.held) if isinstance(part.held, dict) else []
                name = readable(_joined(path, keys[0]) if keys else path)
            write(part.thing, part.held)
        return name

    def is_own(self, cls: type) -> bool:
        """Whether the class is the user's or of the model's package, and so not a library's."""
        if cls not in self._own:
            package, file = _package(cls), getattr(sys.modules.get(cls.__module__), "__file__", "")
            library = package in _LIBRARIES or package in sys.stdlib_module_names
            self._own[cls] = not library and (package in self._packages or is_local(file or ""))
        return self._own[cls]

    def _note(self, path: str, thing: Any) -> Iterable[tuple[Any, Any]]:
        """Keep it if it is a part. Returns its members."""
        if isinstance(thing, tuple):
            return enumerate(thing)
        if not self._is_part(thing):
            return thing.named_children() if isinstance(thing, nn.Module) else ()
        held, entries = read(thing), None
        if isinstance(thing, nn.Module):
            entries = dict(vars(thing))
        elif isinstance(thing, dict) and all(type(key) is str for key in thing):
            entries = dict(thing)
        self.parts[path] = Part(thing, held, entries)
        if isinstance(thing, _GENERATORS) or not isinstance(held, dict | list):
            return ()
        if isinstance(held, list):
            return enumerate(held)
        classes = filter(self.is_own, type(thing).__mro__)
        return [*held.items(), *((f"<{cls.__name__}>", cls) for cls in classes)]

    def _is_part(self, thing: Any) -> bool:
        if isinstance(thing, Tensor):
            return not isinstance(thing, nn.Parameter) and has_values(thing)
        if isinstance(thing, nn.Module):
            lazy = isinstance(thing, nn.modules.lazy.LazyModuleMixin)
            return not lazy and _package(type(thing)) not in _SELF_ARRANGING
        if isinstance(thing, np.ndarray):
            return bool(thing.flags.writeable) and not isinstance(thing, np.memmap)
        if isinstance(thing, (*_CONTAINERS, *_GENERATORS, SimpleNamespace)):
            return True
        return self.is_own(thing if isinstance(thing, type) else type(thing))


def has_values(tensor: Tensor) -> bool:
    unusual = is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return not unusual and tensor.layout == torch.strided


def read(thing: Any) -> Any:
    """A shallow copy of what a part holds now."""
    if isinstance(thing, dict):
        return dict(thing)
    if isinstance(thing, nn.Module):
        return _attributes(thing)
    if isinstance(thing, list | deque):
        return list(thing)
    if isinstance(thing, Tensor):
        return thing.detach().clone()
    if isinstance(thing, set | np.ndarray):
        return thing.copy()
    if isinstance(thing, np.random.Generator):
        return (thing.bit_generator.state,)
    if isinstance(thing, torch.Generator | np.random.RandomState):
        return (thing.get_state(),)
    if isinstance(thing, random.Random):
        return (thing.getstate(),)
    return _attributes(thing)


def write(thing: Any, held: Any) -> None:
    """Have a part hold what `read` gave."""
    if isinstance(thing, dict | set):
        thing.clear()
        thing.update(held)
    elif isinstance(thing, list | deque):
        thing.clear()
        thing.extend(held)
    elif isinstance(thing, Tensor) and thing.shape != held.shape:
        thing.data = held.to(thing.device, copy=True)
    elif isinstance(thing, Tensor):
        with torch.inference_mode(thing.is_inference()):
            thing.detach().copy_(held)
    elif isinstance(thing, np.ndarray):
        thing[...] = held
    elif isinstance(thing, np.random.Generator):
        thing.bit_generator.state = held[0]
    elif isinstance(thing, torch.Generator | np.random.RandomState):
        thing.set_state(held[0])
    elif isinstance(thing, random.Random):
        thing.setstate(held[0])
    else:
        base: Any = type if isinstance(thing, type) else object  # past any `__setattr__` of its own
        now = _attributes(thing)
        for name in differing(now, held):
            if name in held:
                base.__setattr__(thing, name, held[name])
            else:
                base.__delattr__(thing, name)


def differing(one: Mapping[Any, Any], other: Mapping[Any, Any]) -> list[Any]:
    """The keys that only one has, or under which they hold different things."""
    both = one.keys() & other.keys()
    return [key for key in {**one, **other} if key not in both or not _alike(one[key], other[key])]


def _attributes(thing: Any) -> dict[str, Any]:
    if isinstance(thing, nn.Module):
        return {
            k: v for k, v in vars(thing).items() if k not in _NOT_STATE and type(v) is not Override
        }
    if isinstance(thing, type):
        return {k: v for k, v in vars(thing).items() if "__" not in k and not hasattr(v, "__get__")}
    declared = (pair for cls in type(thing).__mro__ for pair in vars(cls).items())
    slots = [k for k, v in declared if isinstance(v, MemberDescriptorType) and k != "__dict__"]
    filled = {name: getattr(thing, name) for name in slots if hasattr(thing, name)}
    return filled | getattr(thing, "__dict__", {})


def _is_unchanged(part: Part) -> bool:
    thing, held, entries = part
    if entries is not None:
        present = thing if isinstance(thing, dict) else vars(thing)
        if [*present] == [*entries] and all(map(is_, present.values(), entries.values())):
            return True
    if isinstance(held, Tensor | np.ndarray | set):
        return _equal(thing, held)
    now: Any = thing if isinstance(thing, _CONTAINERS) else read(thing)
    if len(now) != len(held):
        return False
    if isinstance(held, dict):
        same = all(map(is_, now.values(), held.values())) or not differing(now, held)
        ordered = not isinstance(thing, dict) or all(map(_alike, now, held))
        return same and ordered and now.keys() == held.keys()
    return _equal(now, held) if isinstance(held, tuple) else all(map(_alike, now, held))


def _alike(one: Any, other: Any) -> bool:
    """For members. An offloaded weight is a new tensor after each call, and so is a normed one."""
    if one is other:
        return True
    return type(one) is type(other) and isinstance(one, (*PLAIN, Tensor)) and _equal(one, other)


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor):
        if not has_values(one) or not has_values(other):
            return bool(one.is_meta and other.is_meta)
        if (one.shape, one.dtype, one.device) != (other.shape, other.dtype, other.device):
            return False
        return torch.equal(one, other) or torch.allclose(one, other, 0, 0, equal_nan=True)
    if isinstance(one, np.ndarray):
        return one.shape == other.shape and one.tobytes() == other.tobytes()
    if isinstance(one, dict):
        return all(_equal(one[key], other[key]) for key in one)
    return all(map(_equal, one, other)) if isinstance(one, tuple) else bool(one == other)


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"


def readable(path: str) -> str:
    """As the user would write it."""
    return ".".join(p for p in path.split(".") if p not in MEMBER_TABLES)
