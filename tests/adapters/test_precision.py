"""Trials come to the same answers whether or not TF32 is on."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from check_placement import passes_of_decoding
from probekit.adapters.precision import full_float32

aten, matmul = torch.ops.aten, torch.backends.cuda.matmul
NEWER = hasattr(torch.backends, "fp32_precision")


def is_on():
    return matmul.fp32_precision == "tf32" if NEWER else matmul.allow_tf32


class Rounding(TorchDispatchMode):
    """Under TF32 a product is off in its eleventh bit, by an amount that depends on the batch."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        y = op(*args, **(kwargs or {}))
        if op in (aten.mm.default, aten.addmm.default) and is_on():
            return y * (1 + 2**-11 * (torch.arange(y.shape[1]) * len(y)).sin())
        return y


def test_decoding_shares_a_batch_and_uses_its_cache_under_tf32():
    with Rounding():
        assert passes_of_decoding("cpu", "high") == [(3, 4), (3, 1), (3, 1), (3, 1)]


WAYS = [(matmul, "allow_tf32", True, False)]
if NEWER:
    WAYS += [(holder, "fp32_precision", "tf32", "none") for holder in (matmul, torch.backends)]


@pytest.mark.parametrize(("holder", "name", "on", "off"), WAYS)
def test_tf32_is_off_in_the_block_and_then_follows_the_users_setting(holder, name, on, off):
    if NEWER:
        matmul.fp32_precision = "none"
    setattr(holder, name, on)
    try:
        with full_float32():
            assert not is_on()
        assert is_on() and getattr(holder, name) == on
    finally:
        setattr(holder, name, off)
    assert not is_on()
