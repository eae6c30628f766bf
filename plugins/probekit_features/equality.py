"""The hierarchical equality task, (w = x) = (y = z), of Geiger et al. (arXiv:2303.02536)."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

import probekit as pk
from probekit import kit

_OBJECT_WIDTH = 4


class HierarchicalEquality(pk.Dataset):
    """Four random vectors, with the `label` (w = x) = (y = z). Held-out rows have new vectors.

    `source` is another such input, and `counterfactual` the label if w = x were as it is there.
    `arbitrary` is a random label, as a control.
    """

    train: PositiveInt = 8000
    """How many rows to train on."""
    validation: PositiveInt = 500
    """How many rows to validate on."""
    test: PositiveInt = 500
    """How many rows to test on."""

    def load(self, tokenizer: Any, cache: kit.Cache) -> pk.Data:
        generator = torch.Generator().manual_seed(0)
        splits = {name: _rows(getattr(self, name), generator) for name in type(self).model_fields}
        return pk.Data({name: pk.Examples(rows) for name, rows in splits.items()})


def _rows(count: int, generator: torch.Generator) -> list[dict[str, Any]]:
    def inputs() -> tuple[Tensor, list[list[bool]]]:
        pairs = torch.rand(count, 2, 2, _OBJECT_WIDTH, generator=generator) - 0.5
        equal = torch.rand(count, 2, generator=generator) < 0.5
        pairs[:, :, 1] = pairs[:, :, 0].where(equal[..., None], pairs[:, :, 1])
        return pairs.flatten(1), equal.tolist()

    (bases, equal), (sources, equal_in_source) = inputs(), inputs()
    arbitrary = torch.randint(2, (count,), generator=generator).tolist()
    return [
        {
            "input": bases[n].clone(),
            "source": sources[n].clone(),
            "label": int(equal[n][0] == equal[n][1]),
            "counterfactual": int(equal_in_source[n][0] == equal[n][1]),
            "arbitrary": arbitrary[n],
        }
        for n in range(count)
    ]


class EqualityNet(pk.Architecture):
    """Three hidden layers for `hierarchical_equality`. Their outputs are the sites `0`, `1` and `2`."""

    width: PositiveInt = 16
    """The units in each hidden layer."""

    def create(self, data: pk.Data) -> nn.Module:
        widths = 4 * _OBJECT_WIDTH, self.width, self.width
        hidden = (nn.Sequential(nn.Linear(width, self.width), nn.ReLU()) for width in widths)
        return nn.Sequential(*hidden, nn.Linear(self.width, 2))
