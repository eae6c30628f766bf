"""From the names of devices and dtypes to torch's own, with plain errors."""

import os
from typing import Literal

import torch

from probekit.ground.errors import InputError

DType = Literal["float32", "bfloat16", "float16", "float64"]
_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def dtype_name(value: object) -> str:
    name = str(value).removeprefix("torch.")
    return _ALIASES.get(name, name)


def find_dtype(value: str | torch.dtype) -> torch.dtype:
    dtype = getattr(torch, dtype_name(value), None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f'"{value}" is not a dtype. Use float32, bfloat16 or float16.')
    return dtype


def find_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f'"{name}" is not a device. Use cpu, cuda, cuda:N or mps.') from None
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise InputError(f"PyTorch {torch.__version__} finds no MPS device. Use the device cpu.")
    if device.type != "cuda":
        return device
    count = torch.cuda.device_count()
    if (device.index or 0) >= count:
        raise InputError(
            f'The device "{name}" was asked for, and PyTorch {torch.__version__} finds '
            f"{count or 'no'} CUDA devices here. Use the device cpu."
        )
    if (allotted := allotted_gpus(count)) is None:
        return device
    if device.index not in (None, *allotted):
        raise InputError(f'Slurm gave this job the GPUs {allotted}, so it cannot use "{name}".')
    return torch.device("cuda", allotted[0] if device.index is None else device.index)


def allotted_gpus(visible: int) -> list[int] | None:
    """The GPUs of a Slurm job that can see others too. None if all that it sees are its own."""
    if "SLURM_JOB_ID" not in os.environ or "CUDA_VISIBLE_DEVICES" in os.environ:
        return None
    listed = os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", "")
    numbers = [int(number) for number in listed.split(",") if number.isdecimal()]
    return numbers if 0 < len(numbers) < visible else None
