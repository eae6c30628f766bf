"""The sites of a model that really fire, with their shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from probekit.errors import InputError
from probekit.hooks.scope import Hooks
from probekit.hooks.taps import first_tensor
from probekit.models import lookup

if TYPE_CHECKING:
    from probekit.models.model import Model


@dataclass(frozen=True)
class SiteInfo:
    name: str
    shape: tuple[int, ...]
    calls: int
    """How often it fires in one pass."""


class SiteList(list[SiteInfo]):
    def __repr__(self) -> str:
        width = max((len(site.name) for site in self), default=0)
        return "\n".join(f"{site.name:{width}}  {_shape(site)}" for site in self)

    def _repr_html_(self) -> str:
        cell = '<td style="text-align:left">'
        rows = (
            f"<tr>{cell}<code>{escape(s.name)}</code></td>{cell}{_shape(s)}</td></tr>" for s in self
        )
        return f"<table><tr><th>Site</th><th>Shape</th></tr>{''.join(rows)}</table>"


def _shape(site: SiteInfo) -> str:
    return f"{list(site.shape)}" + (f"  ({site.calls} calls)" if site.calls > 1 else "")


def example_for(model: "Model") -> Any:
    if model.tokenizer is not None:
        return ["The cat sat on the"]
    root = model.adapter.root
    if getattr(root, "main_input_name", None) == "pixel_values":
        size = getattr(root.config, "image_size", 224)
        shape = (size, size) if isinstance(size, int) else size
        return next(model.parameters()).new_zeros(
            1, getattr(root.config, "num_channels", 3), *shape
        )
    if any(isinstance(module, nn.Embedding) for module in model.adapter.modules()):
        return [[1, 2, 3, 4, 5]]
    raise InputError("This model reads no tokens, so give an example input: model.sites(batch).")


def list_sites(model: "Model", example: Any, inputs: Mapping[str, Any]) -> SiteList:
    """Named sites first, then module paths, each in the order of their first firing."""
    named: dict[str, list[Tensor]] = {}
    paths: dict[str, list[Tensor]] = {}
    with model.unedited(), model.evaluating(), Hooks(model._manager) as hooks:
        for name in model.adapter.site_names():
            hooks.observe(name, lambda x, c: named.setdefault(c.site, []).append(_outline(x)))
        for path, module in lookup.module_paths(model.adapter, model.added).items():

            def seen(_: nn.Module, args: Any, output: Any, path: str = path) -> None:
                if (x := first_tensor(output)) is not None and path not in named:
                    paths.setdefault(path, []).append(_outline(x))

            hooks.change(lambda m=module, s=seen: m.register_forward_hook(s).remove)  # type: ignore[misc]
        model(example, **inputs)
    found = (named | {k: v for k, v in paths.items() if k not in named}).items()
    return SiteList(SiteInfo(name, tuple(calls[0].shape), len(calls)) for name, calls in found)


def _outline(x: Tensor) -> Tensor:
    return torch.empty(x.shape, device="meta")
