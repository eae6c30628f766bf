"""Seeded randomness that leaves the caller's own random state alone."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from probekit.digests import derive_seed


def generator(*parts: object) -> torch.Generator:
    """A CPU generator that depends on `parts` alone, so its draws are the same for any device."""
    return torch.Generator().manual_seed(derive_seed(*parts))


@contextmanager
def seeded(*parts: object) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and Python for one block, then put them back."""
    seed = derive_seed(*parts)
    generators = [torch.default_generator, *torch.cuda.default_generators]
    states = [each.get_state() for each in generators]
    python, numpy = random.getstate(), np.random.get_state()
    try:
        for each in generators:
            each.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed % 2**32)
        yield
    finally:
        for each, state in zip(generators, states, strict=True):
            each.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)
