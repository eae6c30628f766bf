"""The two things that an export can be: a whole model of transformers, or an adapter of PEFT."""

import copy
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_weights.lora import Merge

_NOT_COMPUTED_WITH = ("name_or_path", "_token_id", "dtype", "version", "use_cache", "architectures")


def is_peft(root: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(root, peft.PeftModel)


def pretrained_in(root: Any) -> Any:
    """The model of transformers, under any wrapper of PEFT."""
    from transformers import PreTrainedModel

    inner = root.get_base_model() if is_peft(root) else root
    if not isinstance(inner, PreTrainedModel):
        raise pk.InputError(
            f"export writes models of transformers, and this is a {type(inner).__name__}. Save its "
            "`state_dict` with torch, and an added module with pk.save_added."
        )
    return inner


def is_quantized(root: nn.Module) -> bool:
    return bool(getattr(pretrained_in(root), "is_quantized", False))


def has_trained_lora(model: pk.Model) -> bool:
    """Ours or PEFT's. Until it is trained, its second matrices are zero."""
    attached = [model.added[name] for name in model.weight_forms() if name in model.added]
    named = (pair for part in (model.traits.root, *attached) for pair in part.named_parameters())
    return any("lora_B" in name.split(".") and bool(parameter.any()) for name, parameter in named)


def load(like: Any, name: str | Path) -> Any:
    """On the CPU, with the class and dtype of `like`. Nothing is downloaded."""
    options = {"attn_implementation": "eager", "local_files_only": True}
    return type(like).from_pretrained(name, dtype=like.dtype, **options).eval()


# A whole model


def write_model(root: Any, forms: Sequence[kit.WeightForm], folder: Path) -> None:
    if is_quantized(root):
        raise pk.InputError(
            "The weights of a quantized model cannot be changed or merged, so only an adapter can be "
            "exported from it. Load the model without `quantize`."
        )
    stored = root.state_dict(keep_vars=True)  # without what the forms are about to do
    # PEFT merges in place, so it must not get the model's own tensors.
    weights = {name: x.detach().to("cpu", copy=is_peft(root)) for name, x in stored.items()}
    # A LoRA is part of its layers, so every other change acts on the sum.
    for form in sorted(forms, key=lambda form: not isinstance(form, Merge)):
        weights |= _checked(form(weights), weights)
    net = _with_weights(root, weights)
    if is_peft(net):
        if net.active_peft_config.is_prompt_learning:
            raise pk.InputError("A learnt prompt has no form as weights, so it cannot be merged.")
        net = net.merge_and_unload()
        vars(net).pop("peft_config", None)
    table, head = net.get_input_embeddings(), net.get_output_embeddings()
    if head is not None and getattr(table, "weight", None) is not head.weight:
        for config in (net.config, net.config.get_text_config()):
            config.tie_word_embeddings = False
    net.save_pretrained(folder)


def _checked(changed: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    for name, tensor in changed.items():
        if name not in weights or weights[name].shape != tensor.shape:
            raise pk.InputError(
                f'A form as weights gives "{name}" of the shape {list(tensor.shape)}, and the model '
                f"has no such tensor. {kit.suggest(name, weights)}"
            )
    return {name: tensor.detach().to(weights[name]) for name, tensor in changed.items()}


def _with_weights(root: nn.Module, weights: Mapping[str, Tensor]) -> Any:
    """A copy that holds these very tensors. A tie stays where both sides are still equal."""
    empty = {id(p): nn.Parameter(torch.empty(0), requires_grad=False) for p in root.parameters()}
    net = copy.deepcopy(root, empty)
    first: dict[Tensor, nn.Parameter] = {}
    for name, original in root.named_parameters(remove_duplicate=False):
        made = nn.Parameter(weights.get(name, original).detach(), requires_grad=False)
        tied = first.setdefault(original, made)
        _put(net, name, tied if tied is made or torch.equal(tied, made) else made)
    for name, _ in root.named_buffers(remove_duplicate=False):
        if name in weights:
            _put(net, name, weights[name])
    return net


def _put(net: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, last = name.rpartition(".")
    setattr(net.get_submodule(path), last, tensor)


# An adapter


@dataclass(frozen=True)
class Adapter:
    config: Any
    tensors: Mapping[str, Tensor]

    @classmethod
    def of(cls, root: Any, forms: Sequence[kit.WeightForm]) -> "Adapter | None":
        """None unless one adapter is all that is on the model."""
        if is_peft(root) and not forms and len(root.active_adapters) == 1:
            import peft

            tensors = peft.get_peft_model_state_dict(
                root, adapter_name=root.active_adapter, save_embedding_layers=False
            )
            return cls(copy.deepcopy(root.active_peft_config), tensors)
        if not is_peft(root) and len(forms) == 1 and isinstance(forms[0], Merge):
            return cls(*forms[0].as_adapter())
        return None

    def write(self, model: pk.Model, folder: Path) -> None:
        inner = pretrained_in(model.traits.root)
        config, kind = self.config, type(inner)
        config.inference_mode = True
        config.base_model_name_or_path, config.revision = _on_the_hub(inner.name_or_path)
        if config.task_type is None and inner.can_generate():
            config.task_type = "SEQ_2_SEQ_LM" if model.traits.encoder_decoder else "CAUSAL_LM"
        mapping = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        if isinstance(getattr(config, "target_modules", None), set):  # so that the order repeats
            config.target_modules = sorted(config.target_modules)
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else mapping)
        tensors = {name: x.detach().cpu().contiguous().clone() for name, x in self.tensors.items()}
        safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


def _on_the_hub(name: str) -> tuple[str | None, str | None]:
    """A model's name and commit. Where a folder lies is its owner's business."""
    from huggingface_hub import try_to_load_from_cache

    if name and not Path(name).exists():
        with suppress(ValueError):  # it is no name of the hub
            if isinstance(file := try_to_load_from_cache(name, "config.json"), str):
                return name, Path(file).parent.name
    return None, None


def stored_base(root: nn.Module) -> Any:
    """The model that this one was loaded from, read again. None if there is none on this machine."""
    inner = pretrained_in(root)
    with suppress(OSError, ValueError, RuntimeError):
        return load(inner, inner.name_or_path) if inner.name_or_path else None
    return None


def difference(root: nn.Module, base: Any) -> str | None:
    """A weight or setting in which the model, without its adapter, is no longer its stored base."""
    inner = pretrained_in(root)
    ours = {
        name.replace(".base_layer.", ".").replace(".original_module.", "."): tensor
        for name, tensor in inner.state_dict().items()
    }
    for name, stored in base.state_dict().items():
        if name not in ours:
            return name
        packed = ours[name].itemsize == 1
        if not packed and not torch.equal(ours[name].cpu(), stored.to(ours[name].dtype)):
            return name
    now, then = (_settings(net.config.to_dict()) for net in (inner, base))
    return next((key for key in chain(now, then) if now.get(key) != then.get(key)), None)


def _settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not str(key).endswith((*_NOT_COMPUTED_WITH, "quantization_config"))
    }
