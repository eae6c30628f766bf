"""The tables' optimizer: RMSProp that touches only the rows in the batch, and is exact."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

import probekit as pk

__all__ = ["RowRMSProp"]


class RowRMSProp(torch.optim.Optimizer):
    """Equals `torch.optim.Adam(betas=(0, beta2))` on the dense gradient, and takes sparse ones.

    A row without gradient does not move under that rule, and only its v decays. So each row
    remembers when it was last touched, and its decay is made up when it is next touched.
    `torch.optim.SparseAdam` leaves that decay out, and is a different optimizer.
    """

    def __init__(
        self, params: Iterable[Any], lr: float = 0.0768, beta2: float = 0.99, eps: float = 1e-10
    ) -> None:
        super().__init__(params, {"lr": lr, "beta2": beta2, "eps": eps})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, group["lr"], group["beta2"], group["eps"])
        return loss

    def _update(self, parameter: Tensor, lr: float, beta2: float, eps: float) -> None:
        state, gradient = self.state[parameter], parameter.grad
        assert gradient is not None
        weight = torch.atleast_1d(parameter)
        if not state:
            state["step"] = 0
            precise = torch.promote_types(weight.dtype, torch.float32)
            state["v"] = torch.zeros_like(weight, dtype=precise)
            state["touched"] = torch.zeros(len(weight), dtype=torch.int32, device=weight.device)
        state["step"] = step = int(state["step"]) + 1
        if gradient.is_sparse and gradient.sparse_dim() == 1:
            gradient = gradient.coalesce()
            rows, g = gradient.indices()[0], gradient.values()
        else:
            rows = torch.arange(len(weight), device=weight.device)
            g = torch.atleast_1d(gradient.to_dense())
        v = state["v"].index_select(0, rows)
        g = g.to(v.dtype)
        idle = step - state["touched"][rows]
        decay = beta2 ** (idle.double() if idle.is_cpu else idle.float())  # not all have float64
        v.mul_(decay.to(v.dtype).view(-1, *[1] * (v.ndim - 1))).addcmul_(g, g, value=1 - beta2)
        state["v"].index_copy_(0, rows, v)
        state["touched"].index_fill_(0, rows, step)
        v.clamp_(min=torch.finfo(v.dtype).tiny)  # far below eps; the root of zero is slow on CPUs
        scale = v.sqrt_().div_((1 - beta2**step) ** 0.5).add_(eps)
        weight.index_copy_(0, rows, weight.index_select(0, rows).addcdiv_(g, scale, value=-lr))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would cast the state to the weights' dtype, and round the step numbers."""
        super().load_state_dict(state_dict | {"state": {}})
        numbers = (number for group in state_dict["param_groups"] for number in group["params"])
        weights = (weight for group in self.param_groups for weight in group["params"])
        for number, weight in zip(numbers, weights, strict=True):
            for name, value in state_dict["state"].get(number, {}).items():
                copied = value.to(weight.device, copy=True) if torch.is_tensor(value) else value
                self.state[weight][name] = copied


class TableRMSProp(pk.Optimizer):
    """RMSProp with bias correction, for tables. A step costs only the rows that the batch reads."""

    sparse: ClassVar[bool] = True

    lr: NonNegativeFloat = 0.0768
    """The learning rate."""
    beta2: Annotated[float, Field(ge=0, lt=1)] = 0.99
    """The decay, at each step, of the mean squared gradient."""
    eps: PositiveFloat = 1e-10
    """Added to the root of that mean, so that nothing is divided by zero."""

    def create(self, parameters: Mapping[str, nn.Parameter]) -> torch.optim.Optimizer:
        return RowRMSProp(parameters.values(), self.lr, self.beta2, self.eps)
