"""How sparse can a layer be made? An intervention and a probe, in a package of their own."""

from collections.abc import Iterator

import torch
from pydantic import PositiveInt

import probekit as pk


class TopK(pk.Edit):
    """Keep each token's `k` largest channels, and zero the rest."""

    k: PositiveInt

    def edit(self, x: torch.Tensor, context: pk.Context) -> torch.Tensor:
        top = x.topk(min(self.k, x.shape[-1]))
        return torch.zeros_like(x).scatter(-1, top.indices, top.values)


class ActiveShare(pk.Probe):
    """The share of a site's channels that are not zero at each example's last token."""

    metrics = ("active_share",)
    columns = ("site",)

    site: str

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        for site, x in cell.model.activations(cell.examples, self.site).items():
            for example, share in zip(cell.examples, (x != 0).float().mean(-1), strict=True):
                yield {
                    "metric": "active_share",
                    "value": share,
                    "example": example["id"],
                    "site": site,
                }
