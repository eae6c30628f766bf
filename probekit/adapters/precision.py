"""Turning off TF32 and its like, which round the factors of float32 products to 10 bits or fewer."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

import torch

from probekit.ground.interrupts import restoring


@restoring
def full_float32() -> Iterator[None]:
    """Trials compare two ways of computing one thing, and TF32 would blur both answers.

    torch has older settings and, from 2.9, newer ones. Both are set, because it raises where they
    disagree. If they do already, the user has chosen the newer ones, and the older are left alone.
    """
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        for operation in _operations():
            stack.callback(_put_back, operation, operation.fp32_precision)
        with suppress(RuntimeError):
            if (before := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            if torch.cuda.is_initialized() and cudnn.allow_tf32:
                stack.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        for operation in _operations():
            if operation.fp32_precision not in ("ieee", "none"):
                operation.fp32_precision = "ieee"
        yield


def _operations() -> list[Any]:
    """The holders of the newer settings."""
    backends: Any = torch.backends
    if not hasattr(backends, "fp32_precision"):
        return []
    on_cpu = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    of_cudnn = [backends.cudnn.conv, backends.cudnn.rnn] if torch.cuda.is_initialized() else []
    return [backends.cuda.matmul, *on_cpu, *of_cudnn]


def _put_back(operation: Any, precision: str) -> None:
    """One that followed a more general setting goes on following it."""
    if operation.fp32_precision != precision:
        operation.fp32_precision = "none"
    if operation.fp32_precision != precision:
        operation.fp32_precision = precision
