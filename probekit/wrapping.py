"""`wrap`: choosing the adapter for a model."""

import sys
from collections.abc import Mapping
from os import PathLike
from typing import Any

import torch
from torch import nn

from probekit.adapters.adapter import Adapter
from probekit.adapters.convention import PlainConvention
from probekit.adapters.discovery.survey import Declared
from probekit.adapters.families import FAMILIES
from probekit.adapters.huggingface.hf_adapter import HuggingFaceAdapter, PromptedAdapter
from probekit.adapters.huggingface.hf_convention import HuggingFaceConvention
from probekit.adapters.huggingface.tabled import TabledAdapter
from probekit.adapters.placement import move
from probekit.adapters.quantized import keep_gradients
from probekit.adapters.ranks.support import require_supported, unwrapped
from probekit.adapters.transformer_lens import LensAdapter, LensConvention
from probekit.data.chat_templates import ChatTemplate
from probekit.encoding.inputs import InputEncoder
from probekit.ground.errors import InputError
from probekit.ground.options import validate
from probekit.loading.devices import find_device, find_dtype
from probekit.loading.peft_settings import check_adapters
from probekit.loading.pretrained import Pretrained
from probekit.model import Model, runner_of
from probekit.runner.runner import Runner


def wrap(
    model: "str | PathLike[str] | nn.Module | Model",
    tokenizer: Any = None,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    bos: bool | None = None,
    chat: bool | Mapping[str, Any] = False,
    system: str | None = None,
    anatomy: Mapping[str, Any] | Declared | None = None,
    processor: Any = None,
) -> Model:
    """Make any module, TransformerLens model, or Hugging Face name or folder ready for experiments.

    The module is not changed, unless `device` or `dtype` moves it. `bos=True` starts each text with
    exactly one BOS. `chat=True` sends each text as a user's turn. A mapping does the same, and gives
    the chat template those options. `system` is the first turn of each text or chat.
    `anatomy` names the model's `blocks` or branches, where they are not found by themselves.
    `processor` turns pictures or sound into its input; a name brings its own.
    """
    _check_types(bos, chat, system, anatomy)
    declared = validate(Declared, "anatomy", anatomy) if isinstance(anatomy, Mapping) else anatomy
    added, options = None, dict(chat) if isinstance(chat, Mapping) else None
    chat = chat is True or options is not None or system is not None
    if isinstance(model, Model):
        stated = tokenizer, device, dtype, bos, system, anatomy, processor
        if not chat and all(value is None for value in stated):
            return model
        old, added, model = runner_of(model).encoder, runner_of(model).added, model.module
        declared = old.adapter.anatomy.survey.declared if declared is None else declared
        processor = old.processor if processor is None else processor
        tokenizer = old.tokenizer if tokenizer is None else tokenizer
        bos = old.bos if bos is None else bos
        system = old.system if system is None else system
        options = dict(old.template_options) if options is None else options
        chat = chat or old.chat
    target = None if device is None else find_device(device)
    if isinstance(tokenizer, str):
        tokenizer = Pretrained(tokenizer).tokenizer(required=True)
    if isinstance(model, str | PathLike):
        pretrained = Pretrained(str(model))
        model = pretrained.module(dtype or "float32")
        tokenizer = pretrained.tokenizer() if tokenizer is None else tokenizer
        processor = pretrained.processor() if processor is None else processor
    elif not isinstance(model, nn.Module):
        raise InputError(f"wrap() takes a torch module or a model's name, not {model!r}.")
    root, ddp = unwrapped(model)
    require_supported(root)
    check_adapters(root)
    keep_gradients(model)
    move(model, target, None if dtype is None else find_dtype(dtype))
    convention = _adapted(root, declared)
    adapter = convention.adapter
    adapter.ranks.ddp = ddp
    if tokenizer is None and isinstance(adapter, LensAdapter):
        tokenizer = getattr(root, "tokenizer", None)
    tokenizer = getattr(processor, "tokenizer", None) if tokenizer is None else tokenizer
    if options and tokenizer is not None:
        ChatTemplate.of(tokenizer, options)  # it refuses those that it does not read
    encoder = InputEncoder(
        tokenizer, bos, chat, system, options or {}, adapter=adapter, processor=processor
    )
    runner = Runner(model, encoder, convention, added)
    runner.added.follow()
    return Model(runner)


def stand_in(model: Model) -> Model | None:
    """What a `check` can run: the model itself, or a tiny random one of its architecture if it has
    no weights. None if there is neither."""
    if not model.traits.weightless:
        return model
    small = runner_of(model).adapter.stand_in
    if small is None:
        return None
    declared = small.anatomy.survey.declared
    return model.remember(("stand-in", small), lambda: wrap(small.root, anatomy=declared))


def _check_types(bos: object, chat: object, system: object, anatomy: object) -> None:
    if bos not in (None, True, False):
        raise InputError(f"`bos` is True, False or None, not {bos!r:.60}.")
    if not isinstance(chat, bool | Mapping | None):
        raise InputError(
            f"`chat` is True, or a mapping of options for the chat template, not {chat!r:.60}."
        )
    if not isinstance(system, str | None):
        raise InputError(f"`system` is the text of a system prompt, not {system!r:.60}.")
    if not isinstance(anatomy, Mapping | Declared | None):
        raise InputError(f"`anatomy` is a mapping, such as {{blocks: ...}}, not {anatomy!r:.60}.")


def _adapted(root: nn.Module, declared: Declared | None) -> PlainConvention:
    """A library that was never imported cannot have made the model, and is slow to import."""
    lens = sys.modules.get("transformer_lens")
    if lens and isinstance(root, lens.TransformerBridge | lens.HookedRootModule):
        if declared is not None:
            raise InputError(
                "A TransformerLens model names its own sites, so it takes no `anatomy`."
            )
        return LensConvention(LensAdapter(root))
    modeling = sys.modules.get("transformers.modeling_utils")
    peft, inner = sys.modules.get("peft"), root
    if peft and isinstance(root, peft.PeftModel):
        if root.active_peft_config.is_prompt_learning:
            return PlainConvention(PromptedAdapter(root, declared))
        inner = root.get_base_model()
    if not modeling or not isinstance(inner, modeling.PreTrainedModel):
        return PlainConvention(Adapter(root, declared))
    if declared is None and inner.config.model_type in FAMILIES:
        return HuggingFaceConvention(TabledAdapter(root))
    return HuggingFaceConvention(HuggingFaceAdapter(root, declared))
