"""How far the rounding of a 16-bit model moves what a claim measures.

Rounding is no noise that more examples average away: in bfloat16 it gives any edit, however
slight, a KL divergence near 0.001. So each cell of a claim is measured once more with its rounding
disturbed, and the claim's interval is widened by as much as that moves the mean.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from probekit.components.architectures import Live
from probekit.components.interventions import Intervention
from probekit.execution.resources import Resources
from probekit.ground.changes import Hook, Undo
from probekit.model import Hooks
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.recipe import Recipe


class Nudge(Intervention):
    """Move a quarter of what each 16-bit layer returns to a neighbouring number."""

    def attach(self, hooks: Hooks) -> None:
        hooks.change(partial(_hook_layers, hooks.model.module))
        hooks.as_weights()  # it is only rounding, so it keeps no model from being exported


def _hook_layers(root: nn.Module) -> Undo:
    layers = (module for module in root.modules() if next(module.children(), None) is None)
    hooked = ExitStack()
    for layer in layers:
        hooked.enter_context(layer.register_forward_hook(Hook(_nudged)))
    return hooked.close


def _nudged(module: nn.Module, arguments: Any, output: Any) -> Any:
    """A number's last bits decide, so no batch matters, and zero and the extremes stay."""
    if not isinstance(output, Tensor) or not output.is_floating_point() or output.itemsize != 2:
        return None
    value = output.detach()
    bits = value.view(torch.int16)
    step = (bits & 7 == 1).to(bits) - (bits & 7 == 6).to(bits)
    return output + ((bits + step).view(value.dtype) - value).where(step != 0, 0)


def with_nudged_cells(recipe: Recipe, resources: Resources) -> Recipe:
    """With one more cell for each cell and stage in which a claim measures a 16-bit model."""
    places = cast(list[tuple[CellSpec, str]], recipe.design.claimed_places())
    copies = [_nudged_copy(*place, resources) for place in places if _is_narrow(*place)]
    return replace(recipe, cells=[*recipe.cells, *copies])


def _is_narrow(spec: CellSpec, stage: str) -> bool:
    if spec.stages[stage].autocasts:
        return True
    if isinstance(spec.model, Live):
        narrow = any(weight.itemsize == 2 for weight in spec.model.model.parameters())
        return narrow or torch.is_autocast_enabled(spec.model.model.device.type)
    return spec.model is not None and spec.model.dtype not in ("float32", "float64")


def _nudged_copy(spec: CellSpec, stage: str, resources: Resources) -> CellSpec:
    """The cell up to that stage. In training it is nudged for the last step alone."""
    stages = {name: spec.stages[name] for name in [*spec.before(stage), stage]}
    acting = {name for earlier in stages for name in spec.acting(earlier)}
    kept = {name: item for name, item in spec.interventions.items() if name in acting}
    length = stages[stage].length(resources.data(spec, stage))
    nudge = Nudge(during=(stage,), after_steps=length - 1 if length else None)
    return replace(spec, stages=stages, interventions=kept | {"(nudge)": nudge}, nudged=stage)
