"""Removing a direction from every weight that writes to the residual stream."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from pydantic import NonNegativeInt
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_basics.edits.subspaces import orthonormal
from probekit_basics.edits.values import Vector, by_site, check_saved
from probekit_weights.formats import is_peft
from probekit_weights.layers import keep_out, without
from probekit_weights.writers import Axes, Writers, find_writers


class Orthogonalise(pk.Intervention):
    """Remove a direction from every weight that writes to the stream (Arditi et al., arXiv:2406.11717).

    Each becomes `W - r rᵀ W`, with r of length 1. Several rows span a subspace to remove.
    """

    direction: Vector
    """Numbers, a tensor in Python, or an artifact: `{from: find.direction}` or `{path: FILE}`."""
    random: NonNegativeInt | None = None
    """The control: remove the random direction or subspace of this number instead."""

    def check(self, model: pk.Model, data: pk.Data) -> None:
        check_saved(self.direction, model)
        if (runnable := kit.stand_in(model)) is not None:
            runnable.remember("writers", partial(find_writers, runnable))

    def build(
        self, model: pk.Model, data: pk.Data, generator: torch.Generator
    ) -> tuple[Writers, Tensor]:
        writers, rows = model.remember("writers", partial(find_writers, model)), self._rows(model)
        if rows.shape[-1:] != (writers.width,):
            raise pk.InputError(
                f"The direction has the shape {list(rows.shape)}, and the stream is {writers.width} "
                "wide. Was it found on another model, or at another kind of site?"
            )
        if not rows.any():
            raise pk.InputError(
                "The direction of orthogonalise is zero, so there is nothing to remove."
            )
        basis = orthonormal(rows.reshape(-1, writers.width))
        if self.random is not None:
            drawn = torch.randn(basis.shape, generator=kit.nth_draw(generator, self.random))
            basis = orthonormal(drawn)
        return writers, basis.to(model.device)

    def _rows(self, model: pk.Model) -> Tensor:
        if isinstance(self.direction, pk.ArtifactSource) and not self.direction.tensor:
            artifact = self.direction.load(model)
            if len(artifact) > 1:
                raise pk.InputError(
                    f"orthogonalise removes one direction from the whole model, and the artifact "
                    f'{artifact.name} has {len(artifact)}. Name one in `tensor`: "{min(artifact)}".'
                )
        [rows] = by_site(self.direction, model, ["blocks.0.hook_resid_pre"]).values()
        return rows

    def attach(self, hooks: pk.Hooks) -> None:
        # The projection is applied to what each layer returns, and to its weights only where they are
        # saved. So no copy is held, a tied head stays whole, and training cannot bring the direction back.
        writers, basis = hooks.built
        for path, axes in writers.layers.items():
            layer = hooks.model.traits.root.get_submodule(path)
            hooks.change(partial(keep_out, layer, basis))
            hooks.change(partial(kit.override, layer, "state_dict", partial(_saved, axes, basis)))
        if is_peft(root := hooks.model.traits.root):
            hooks.change(partial(kit.override, root, "save_pretrained", _refuse_adapter))
            if hooks.training and not hooks.stage:  # a trainer tries this before its first step
                hooks.change(partial(kit.override, root, "state_dict", _refuse_adapter))
        hooks.as_weights(partial(_as_weights, writers, basis))


def _refuse_adapter(save: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if options.get("keep_vars"):
        return save(*args, **options)
    raise pk.InputError(
        "PEFT saves only its adapter, which cannot hold orthogonalise. Write the whole model with "
        "probekit_weights.export, or save the adapter alone outside the block. In a trainer, set "
        '`save_strategy="no"`, or use the intervention `lora` in the place of PEFT\'s model.'
    )


def _projected(
    weights: Mapping[str, Tensor], prefix: str, axes: Axes, basis: Tensor
) -> dict[str, Tensor]:
    return {
        prefix + name: without(kit.whole(weights[prefix + name]), basis, axis).contiguous()
        for name, axis in axes.items()
    }


def _saved(axes: Axes, basis: Tensor, state_dict: Callable[..., Any], /, **options: Any) -> Any:
    state = state_dict(**options)
    if not options.get("keep_vars"):  # which asks for the very parameters
        state.update(_projected(state, options.get("prefix", ""), axes, basis.detach()))
    return state


def _as_weights(
    writers: Writers, basis: Tensor, weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    changed: dict[str, Tensor] = {}
    for path, axes in writers.layers.items():
        changed |= _projected(weights, f"{path}.", axes, basis)
    return changed
