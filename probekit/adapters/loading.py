"""Models and tokenizers from the Hugging Face hub or a folder, with plain errors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from probekit.digests import digest_path
from probekit.errors import InputError, suggest

DType = Literal["float32", "bfloat16", "float16", "float64"]
_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def dtype_name(value: object) -> str:
    name = str(value).removeprefix("torch.")
    return _ALIASES.get(name, name)


def find_dtype(value: str | torch.dtype) -> torch.dtype:
    dtype = getattr(torch, dtype_name(value), None)
    if not isinstance(dtype, torch.dtype):
        raise InputError(f'"{value}" is not a dtype. Use float32, bfloat16 or float16.')
    return dtype


def find_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f'"{name}" is not a device. Use cpu, cuda or cuda:N.') from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f'The device "{name}" was asked for, and PyTorch {torch.__version__} finds '
            f"{torch.cuda.device_count() or 'no'} CUDA devices here. Use the device cpu."
        )
    return device


@dataclass(frozen=True)
class Pretrained:
    """A model by its hub name or folder. Only `module` reads weights. None runs remote code."""

    name: str
    revision: str | None = None
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Values that replace those of its configuration."""
    weights: bool = True
    """If False, `name` may also be a model type, such as `llama`."""

    @property
    def _is_type(self) -> bool:
        from transformers import CONFIG_MAPPING

        return not self.weights and self.name in CONFIG_MAPPING

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        with self._loading():
            if self._is_type:
                make: Any = partial(AutoConfig.for_model, self.name)
            else:
                make = partial(AutoConfig.from_pretrained, self.name, **self._options)
            config = make()
            unknown = [key for key in self.overrides if not hasattr(config, key)]
            if unknown := [key for key in unknown if not key.endswith("_token_id")]:
                hint = suggest(unknown[0], [*config.to_dict(), *config.attribute_map])
                raise InputError(f'The configuration of {self.name} has no "{unknown[0]}". {hint}')
            # By their own names, so that values derived from them follow.
            stated = {config.attribute_map.get(k, k): v for k, v in self.overrides.items()}
            config = make(**stated) if stated else config
            if getattr(config, "attn_logit_softcapping", None):  # SDPA would leave the cap out
                config = make(**stated, attn_implementation="eager")
        if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = config.pad_token_id or 0 if self._is_type else None
        return config

    def fingerprint(self) -> str:
        if self._is_type:
            return self.name
        if Path(self.name).is_dir():
            return digest_path(Path(self.name))
        from transformers.utils.hub import cached_file

        with self._loading():  # a snapshot's folder is named by its commit
            return Path(
                str(cached_file(self.name, "config.json", revision=self.revision))
            ).parent.name

    def tokenizer(self, required: bool = False) -> Any:
        """None for a model that reads no text, or a folder that holds no tokenizer."""
        if self._is_type:
            return None
        folder = Path(self.name)
        saved = not folder.is_dir() or any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
        if not required and not (saved and hasattr(self.config.get_text_config(), "vocab_size")):
            return None
        with self._loading():
            from transformers import AutoTokenizer

            return AutoTokenizer.from_pretrained(self.name, **self._options)

    def module(self, dtype: str | torch.dtype = "float32") -> nn.Module:
        """In float32 unless told otherwise, whatever it was saved in."""
        with self._loading():
            module, report = model_class(self.config).from_pretrained(
                self.name,
                config=self.config,
                dtype=find_dtype(dtype),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self._options,
            )
        if unfilled := sorted(
            [*report["missing_keys"], *(k[0] for k in report["mismatched_keys"])]
        ):
            raise InputError(
                f'"{self.name}" has no weights that fit {len(unfilled)} of the model\'s parameters, '
                f'such as "{unfilled[0]}", so they would be random.'
            )
        return module

    def untrained(self) -> nn.Module:
        """The same architecture with random weights."""
        with self._loading():
            module: nn.Module = model_class(self.config)(self.config)
        return module.float().eval()

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": False}

    @contextmanager
    def _loading(self) -> Iterator[None]:
        from huggingface_hub.errors import StrictDataclassError
        from transformers.utils import logging

        shown = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, StrictDataclassError) as error:
            raise InputError(
                f'Could not load "{self.name}". Check the name or folder, and the network if it has '
                f"not been downloaded before. Hugging Face says: {' '.join(str(error).split()):.300}"
            ) from error
        finally:
            if shown:
                logging.enable_progress_bar()


def model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, so that its head comes with it."""
    import transformers

    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    seq2seq = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    for mapping in (seq2seq, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    return transformers.MODEL_MAPPING[type(config)]
