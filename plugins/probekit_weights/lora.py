"""LoRA as an added module. PEFT makes its matrices, and the model's own layers stay in place."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_weights.layers import (
    is_linear,
    is_transposed,
    keep_unfused,
    removed_from,
    require_called,
    without,
)

ALL_LINEAR = "all-linear"


class Lora(pk.Intervention):
    """LoRA (Hu et al., arXiv:2106.09685): train a low-rank update of linear layers, made by PEFT.

    The model's own weights are frozen while it acts, and are never changed by it.
    """

    knobs: ClassVar = ("strength",)
    shown_options: ClassVar = ("modules",)

    rank: PositiveInt = 8
    """The rank of each update."""
    modules: Annotated[pk.Many[str], Field(min_length=1)] = (ALL_LINEAR,)
    """The ends of the layers' paths, such as `q_proj` or `layers.[4:8].mlp.*`. `all-linear` is every
    linear layer but the unembedding."""
    alpha: PositiveFloat = 8
    """The update is scaled by `alpha / rank`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """Of the update's input, in training."""
    strength: float = 1
    """A further factor on the update, which may change after training. 0 turns it off."""

    def used_libraries(self) -> list[str]:
        return ["peft"]

    def check(self, model: pk.Model, data: pk.Data) -> None:
        require_peft("lora")
        self._layers(model)

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> nn.Module:
        require_peft("lora")
        import peft

        # PEFT replaces the layers that it adapts, so it is given empty ones of the same sizes.
        layers = self._layers(model)
        outline = nn.Sequential(*map(_empty_like, layers.values()))
        made = peft.inject_adapter_in_model(self.peft_config(ALL_LINEAR), outline).children()
        return Updates(dict(zip(layers, map(Update, made), strict=True)))

    def peft_config(self, targets: str | list[str], transposed: bool = False) -> Any:
        import peft

        options: dict[str, Any] = {"lora_alpha": self.alpha, "lora_dropout": self.dropout}
        return peft.LoraConfig(
            r=self.rank, target_modules=targets, fan_in_fan_out=transposed, **options
        )

    def attach(self, hooks: pk.Hooks) -> None:
        root = hooks.model.traits.root
        for path, update in hooks.built.by_path().items():
            layer = root.get_submodule(path)
            hooks.change(partial(_adapt, layer, update, self.strength))
            parent = root.get_submodule(path.rpartition(".")[0])
            if isinstance(parent, nn.TransformerEncoderLayer):
                hooks.change(partial(keep_unfused, layer))
            elif self.modules != (ALL_LINEAR,):
                hooks.change(partial(require_called, layer, parent, _never_called(path)))
        if hooks.training or not hooks.stage:  # frozen weights make generation slower
            hooks.freeze(root.parameters())
        hooks.as_weights(Merge(self, root, hooks.built.by_path()))

    def _layers(self, model: pk.Model) -> dict[str, nn.Module]:
        """By path, in the model's order."""
        linear = _linear_layers(model.traits.root)
        head = model.traits.unembedding
        modules = model.traits.root.modules()
        uncalled = [part.out_proj for part in modules if isinstance(part, nn.MultiheadAttention)]
        if self.modules == (ALL_LINEAR,):
            chosen = {path for path, layer in linear.items() if layer not in (head, *uncalled)}
        else:
            chosen = {path for name in self.modules for path in _named(name, linear)}
        if not chosen:
            raise pk.InputError("lora adapts linear layers, and this model has none.")
        for path in sorted(chosen):
            if linear[path] in uncalled:
                raise pk.InputError(_never_called(path))
            if linear[path] is head:
                raise pk.InputError(
                    f'lora cannot adapt the unembedding "{path}". Take it out of `modules`.'
                )
        return {path: layer for path, layer in linear.items() if path in chosen}


def require_peft(user: str) -> None:
    if find_spec("peft") is None:
        raise pk.InputError(f"{user} needs peft, which is not installed. Run: pip install peft")


def _never_called(path: str) -> str:
    return (
        f'lora cannot adapt "{path}": the module that holds this layer does not call it, and at most '
        "reads its weight. Take it out of `modules`."
    )


def _linear_layers(root: nn.Module) -> dict[str, nn.Module]:
    """Of a layer that PEFT has adapted already, only the one that it wraps."""
    modules = dict(root.named_modules())
    wrappers = tuple(p.removesuffix("base_layer") for p in modules if p.endswith(".base_layer"))
    return {
        path: module
        for path, module in modules.items()
        if path and is_linear(module)
        if path.endswith(".base_layer") or not path.startswith(wrappers)
    }


def _named(name: str, linear: Mapping[str, nn.Module]) -> list[str]:
    if found := [path for path in linear if kit.covers(path, f"**.{name}")]:
        return found
    ends = {re.sub(r"\.base_layer$", "", path).rpartition(".")[2] for path in linear}
    raise pk.InputError(
        f'`modules` of lora names "{name}", which is no linear layer of the model. '
        f"{kit.suggest(name, [*sorted(ends), ALL_LINEAR])}"
    )


def _empty_like(layer: Any) -> nn.Linear:
    sizes = layer.weight.shape if is_transposed(layer) else (layer.in_features, layer.out_features)
    empty = nn.Linear(sizes[0], sizes[1], bias=False, device="meta")
    empty.weight = nn.Parameter(torch.zeros(()).expand(empty.weight.shape))
    return empty


class Update(nn.Module):
    """What one of PEFT's LoRA layers adds to the output of the layer that it wraps."""

    def __init__(self, made: Any) -> None:
        super().__init__()
        self.dropout, self.scaling = made.lora_dropout["default"], made.scaling["default"]
        self.lora_A, self.lora_B = made.lora_A["default"], made.lora_B["default"]

    def forward(self, x: Tensor) -> Tensor:
        return self.lora_B(self.lora_A(self.dropout(x.to(self.lora_A.weight)))) * self.scaling


class Updates(nn.Module):
    """Each update lies at the path of its layer."""

    def __init__(self, updates: Mapping[str, Update]) -> None:
        super().__init__()
        for path, update in updates.items():
            *above, name = path.split(".")
            parent: nn.Module = self
            for part in above:
                if not hasattr(parent, part):
                    parent.add_module(part, nn.Module())
                parent = parent.get_submodule(part)
            parent.add_module(name, update)

    def by_path(self) -> dict[str, Update]:
        return {path: part for path, part in self.named_modules() if isinstance(part, Update)}

    def to(self, *args: Any, **options: Any) -> Self:
        """It stays in float32 beside a bfloat16 model, as in PEFT. Small steps would be rounded away."""
        kept: list[Any] = [torch.float32 if given is torch.bfloat16 else given for given in args]
        return super().to(*kept, **options)


def _adapt(layer: nn.Module, update: Update, strength: float) -> Callable[[], object]:
    adapted = partial(_adapted, layer, update, strength, removed_from(layer))
    return kit.override(layer, "forward", adapted)


def _adapted(
    layer: nn.Module,
    update: Update,
    strength: float,
    removed: list[Tensor],
    forward: Callable[..., Tensor],
    x: Tensor,
) -> Tensor:
    """`removed` are the bases that `forward` keeps out. Later ones act on the sum."""
    output = forward(x)
    if not isinstance(output, Tensor):  # as from some routers
        raise pk.InputError(
            f"lora cannot adapt a {type(layer).__name__}, which returns several tensors. Name the "
            "other layers in `modules`."
        )

    def change_for(x: Tensor) -> Tensor:
        change = update(x).to(output.device)
        if strength != 1:
            change = change * strength
        for basis in removed:
            change = without(change, basis)
        return change

    return kit.with_update(layer, x, output, change_for)


@dataclass(frozen=True)
class Merge:
    """A LoRA's form as weights."""

    lora: Lora
    root: nn.Module
    updates: Mapping[str, Update]

    def __call__(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        merged = {}
        for path, update in self.updates.items():
            weight = weights[f"{path}.weight"]
            change = update.lora_B.weight.float() @ update.lora_A.weight.float()
            if is_transposed(self.root.get_submodule(path)):
                change = change.T
            change = change.to(weight.device) * (update.scaling * self.lora.strength)
            merged[f"{path}.weight"] = (weight + change).to(weight.dtype)
        return merged

    def as_adapter(self) -> tuple[Any, dict[str, Tensor]]:
        """PEFT's configuration, and the tensors under the names that it saves them by."""
        transposed = all(is_transposed(self.root.get_submodule(path)) for path in self.updates)
        tensors = {}
        for path, update in self.updates.items():
            name = f"base_model.model.{path}"
            tensors[f"{name}.lora_A.weight"] = update.lora_A.weight
            tensors[f"{name}.lora_B.weight"] = update.lora_B.weight * self.lora.strength
        return self.lora.peft_config(list(self.updates), transposed), tensors
