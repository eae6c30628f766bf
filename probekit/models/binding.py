"""An intervention made ready for one model: its defaults filled in and its `build` run."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from probekit.data.data import Data
from probekit.errors import InputError
from probekit.hooks.scope import Hooks
from probekit.randomness import generator, seeded

if TYPE_CHECKING:
    from probekit.components.interventions import Intervention
    from probekit.models.model import Model


@dataclass(frozen=True, eq=False)
class Bound:
    name: str
    item: "Intervention"
    built: Any
    seed: int

    @property
    def adds_module(self) -> bool:
        return isinstance(self.built, nn.Module)

    def attach(
        self, model: "Model", stack: ExitStack, rows: slice | None = None, **scope: Any
    ) -> Hooks:
        hooks = Hooks(model._manager, self.name, self.built, self.seed, _rows=rows, **scope)
        hooks.structural = self.adds_module
        self.item.attach(stack.enter_context(hooks))
        return hooks


def with_defaults(model: "Model", item: "Intervention") -> "Intervention":
    """A copy, with what the model and the modules added to it supply for options left unsaid."""
    supplied: dict[str, Any] = {}
    for module in (model.adapter.root, *model.added.values()):
        supplied |= getattr(module, "probekit_defaults", {}).get(item.use, {})
    return item._with_defaults(supplied)


def bind(model: "Model", item: "Intervention", name: str, data: Data, seed: int) -> Bound:
    item = with_defaults(model, item)
    if not item._builds:
        return Bound(name, item, None, seed)
    with model.unedited(), model.evaluating(), seeded(seed, "build", name):
        built = item.build(model, data, generator(seed, "build", name))
    if isinstance(built, nn.Module):
        model.added[name] = built.to(model.device).train(model.module.training)
    return Bound(name, item, built, seed)


def name_all(items: Sequence[tuple[str | None, str]], taken: Sequence[str] = ()) -> list[str]:
    """Ids for (stated id, plugin name) pairs: the stated one, else the plugin's, then `_2`, `_3`."""
    stated = [name for name, _ in items if name]
    if repeated := [name for name in stated if stated.count(name) > 1]:
        raise InputError(f'Two interventions have the id "{repeated[0]}".')
    names: list[str] = []
    for name, use in items:
        used = {*names, *stated, *taken}
        options = (use if n == 1 else f"{use}_{n}" for n in range(1, len(used) + 2))
        names.append(name or next(option for option in options if option not in used))
    return names
