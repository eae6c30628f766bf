"""Where a recipe's model comes from."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator
from torch import nn

from probekit.adapters.placement import is_placed, move
from probekit.data.data import Data
from probekit.ground.digests import digest
from probekit.ground.errors import InputError
from probekit.ground.options import Component, describe
from probekit.loading.devices import DType, dtype_name, find_device, find_dtype
from probekit.model import Model, runner_of
from probekit.usercode.pins import asked_by
from probekit.wrapping import wrap


class Architecture(Component):
    """A kind of model. Implement `create`."""

    device: str = "cpu"
    """Where the model runs, such as `cpu`, `cuda` or `cuda:1`."""
    dtype: Annotated[DType, BeforeValidator(dtype_name)] = "float32"
    """The dtype of the weights. For mixed precision in training, see the stage's `autocast`."""

    def create(self, data: Data) -> nn.Module | Model:
        """The model, drawn from torch's global generator, which is seeded. A bare module is
        wrapped with `data.tokenizer`."""
        raise NotImplementedError(f"{type(self).__name__} must implement create(data).")

    def depends_on_seed(self) -> bool:
        """False says that `create` makes the same model for every seed, so seeds can share it."""
        return True

    def load_tokenizer(self) -> Any:
        """Its own tokenizer, if it has one."""
        return None

    def training(self) -> Mapping[str, Any]:
        """Defaults for the options of a `train` stage, written as in a recipe."""
        return {}

    def check_training(self, data: Data, batch_size: int, accumulate: int, autocast: bool) -> None:
        """Raise `InputError` if such a `train` stage is bound to run out of memory here."""

    def outline(self, data: Data) -> Model | None:
        """The model without weights, to check a recipe against; None if that cannot be had."""
        with torch.device("meta"):
            return _wrapped(self.create(data), data)

    def place(self, data: Data) -> Model:
        """The model on its device, in its dtype."""
        with asked_by(digest(describe(self))):
            model = _wrapped(self.create(data), data)
        stated = self.model_fields_set if is_placed(model.module) else {"device", "dtype"}
        device = find_device(self.device) if "device" in stated else None
        move(model.module, device, find_dtype(self.dtype) if "dtype" in stated else None)
        runner_of(model).added.follow()
        return model


def _wrapped(model: nn.Module | Model, data: Data) -> Model:
    return model if isinstance(model, Model) else wrap(model, data.tokenizer)


class Factory(Architecture):
    """A module's class, or a function without arguments, handed over from Python."""

    make: Callable[[], Any]

    def create(self, data: Data) -> nn.Module | Model:
        return self.make()

    def outline(self, data: Data) -> None:
        return None  # it may load weights


class Live(Architecture):
    """A model handed over from Python. A run leaves its weights as they were."""

    model: Model

    def depends_on_seed(self) -> bool:
        return False

    def load_tokenizer(self) -> Any:
        return self.model.tokenizer

    def outline(self, data: Data) -> Model:
        return self.place(data)

    def place(self, data: Data) -> Model:
        stated = "device" in self.model_fields_set
        if stated and find_device(self.device).type != self.model.device.type:
            raise InputError(
                f"The model is on {self.model.device}. Move it to {self.device} first."
            )
        if self.model.tokenizer is None and data.tokenizer is not None:
            return wrap(self.model, data.tokenizer)
        return self.model
