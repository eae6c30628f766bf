"""Seeded randomness that leaves the caller's own random state alone."""

import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from probekit.ground.changes import restored
from probekit.ground.digests import derive_seed
from probekit.ground.interrupts import restoring


def generator(*parts: object) -> torch.Generator:
    """A CPU generator that depends on `parts` alone, so its draws are the same for any device."""
    return torch.Generator().manual_seed(derive_seed(*parts))


def nth_draw(generator: torch.Generator, number: int) -> torch.Generator:
    """The generator of a control's `number`th random draw, whatever `generator` has drawn so far."""
    return torch.Generator().manual_seed(generator.initial_seed() + number)


def random_state() -> Callable[[], None]:
    """A function that brings back the global generators of torch, its devices, NumPy and Python."""
    states = [(known, known.get_state()) for known in _generators()]
    python, numpy = random.getstate(), np.random.get_state()
    device = _other_accelerator()
    on_device = device.get_rng_state() if device else None

    def restore() -> None:
        for known, state in states:
            known.set_state(state)
        if device:
            device.set_rng_state(on_device)
        random.setstate(python)
        np.random.set_state(numpy)

    return restore


def watch_for_draws() -> Callable[[], bool]:
    """A function that tells whether anything has drawn from those generators since this call."""

    def states() -> object:
        of_torch = [known.get_state() for known in _generators()]
        if device := _other_accelerator():
            of_torch.append(device.get_rng_state())
        others = pickle.dumps(np.random.get_state()), random.getstate()
        return [state.numpy().tobytes() for state in of_torch], others

    before = states()
    return lambda: states() != before


@restoring
def seeded(*parts: object) -> Iterator[None]:
    """Seed those generators for one block, then put them back."""
    with restored(random_state):
        reseed(*parts)
        yield


def reseed(*parts: object) -> None:
    """Only for use inside `seeded`, which puts the generators back."""
    seed = derive_seed(*parts)
    for known in _generators():
        known.manual_seed(seed)
    if device := _other_accelerator():
        (getattr(device, "manual_seed_all", None) or device.manual_seed)(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def _other_accelerator() -> Any:
    """The torch module of one that is not CUDA, such as `torch.mps`."""
    if torch.version.cuda or torch.version.hip or not torch.accelerator.is_available():
        return None
    return torch.get_device_module(torch.accelerator.current_accelerator())
