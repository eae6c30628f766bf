"""Training 16-bit weights without rounding their updates away."""

from collections.abc import Mapping

import torch
from torch import nn

LOSS_SCALES = 2.0**12, 2.0**6, 1.0
"""For float16, whose small gradients would be zero: each is tried until none overflows."""


class Masters:
    """For each 16-bit parameter a float32 copy, which the optimizer gets in its place."""

    def __init__(self) -> None:
        self.of: dict[nn.Parameter, nn.Parameter] = {}

    def stepped(self, parameters: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
        """For each of these, what the optimizer gets: a new master, or the parameter itself."""
        for parameter in parameters.values():
            if parameter.itemsize == 2:
                self.of[parameter] = nn.Parameter(parameter.detach().float())
        return {name: self.of.get(parameter, parameter) for name, parameter in parameters.items()}

    @property
    def need_scaling(self) -> bool:
        return any(parameter.dtype == torch.float16 for parameter in self.of)

    def gather(self) -> None:
        """Move the gradients over, so that the parts of a batch add up in float32."""
        for parameter, master in self.of.items():
            if parameter.grad is not None:
                gradient, parameter.grad = parameter.grad.float(), None
                master.grad = gradient if master.grad is None else master.grad + gradient

    @torch.no_grad()
    def follow(self) -> None:
        """Take over the entries that something else has written, such as an intervention."""
        for parameter, master in self.of.items():
            master.copy_(master.where(master.to(parameter.dtype) == parameter, parameter))

    @torch.no_grad()
    def write_back(self) -> None:
        for parameter, master in self.of.items():
            if master.grad is not None:
                parameter.copy_(master)
