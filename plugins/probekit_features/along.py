"""How far activations reach along a direction."""

from torch import Tensor

import probekit as pk


def along(direction: Tensor, x: Tensor, site: str) -> Tensor:
    """`[n]` float64 values from `[n, ...]` on the CPU, with the direction taken at length 1."""
    flat = direction.detach().cpu().double().flatten()
    if len(flat) != x.shape[1:].numel():
        raise pk.InputError(
            f'The direction has the shape {list(direction.shape)}, and "{site}" needs '
            f"{list(x.shape[1:])}."
        )
    if not flat.any():
        raise pk.InputError(f'The direction for "{site}" is zero.')
    values: Tensor = x.flatten(1).double() @ flat / flat.norm()
    return values
