"""Models and tokenizers from the Hugging Face hub or a folder, with plain errors."""

import copy
import importlib.util
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from probekit.adapters.counts import stated_counts
from probekit.ground.errors import InputError, suggest
from probekit.loading.devices import find_dtype
from probekit.loading.peft_folders import SavedAdapter
from probekit.usercode.pins import held_digest, pinned
from probekit.usercode.snapshot import in_run


@dataclass(frozen=True)
class Pretrained:
    """A model by its hub name or folder. Only `module` reads weights. None runs remote code."""

    name: str
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Values that replace those of its configuration."""
    weights: bool = True
    """If False, `name` may also be a model type, such as `llama`."""
    adapter: str | None = None
    """A PEFT adapter's hub name or folder. A `name` that is such a folder brings its base model."""

    def __post_init__(self) -> None:
        settings = Path(self.name, "adapter_config.json")
        if settings.is_file() and not Path(self.name, "config.json").exists():
            if self.adapter and Path(self.adapter).resolve() != Path(self.name).resolve():
                raise InputError(
                    f'"{self.name}" is an adapter itself, so it cannot take the `adapter` '
                    f'"{self.adapter}". Name a base model.'
                )
            with self._loading():
                base = json.loads(settings.read_bytes()).get("base_model_name_or_path")
            if not base:
                raise InputError(
                    f"{settings} names no base model. Name that, and this as its `adapter`."
                )
            object.__setattr__(self, "adapter", self.name)
            object.__setattr__(self, "name", base)

    @property
    def _is_type(self) -> bool:
        from transformers import CONFIG_MAPPING

        return not self.weights and self.name in CONFIG_MAPPING

    @cached_property
    def config(self) -> Any:
        """transformers' configuration, with the `overrides`."""
        from transformers import AutoConfig

        with self._loading():
            if self._is_type:
                if self.revision:
                    raise InputError(f'"{self.name}" is a type of model, which has no `revision`.')
                make: Any = partial(AutoConfig.for_model, self.name)
            else:
                make = partial(AutoConfig.from_pretrained, self.name, **self._options)
            config = make()
            for key in self.overrides:
                if not hasattr(config, key) and not key.endswith("_token_id"):
                    hint = suggest(key, [*config.to_dict(), *config.attribute_map])
                    raise InputError(f'The configuration of {self.name} has no "{key}". {hint}')
            # By their own names, so that values derived from them follow.
            stated = {config.attribute_map.get(k, k): v for k, v in self.overrides.items()}
            config = make(**stated) if stated else config
            if getattr(config, "attn_logit_softcapping", None):  # SDPA would leave the cap out
                config = make(**stated, attn_implementation="eager")
        if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
            config.decoder_start_token_id = (config.pad_token_id or 0) if self._is_type else None
        return config

    def part_counts(self) -> dict[str, int]:
        """The numbers of `blocks` and `heads` that its configuration states."""
        return stated_counts(self.config)

    def fingerprint(self) -> str:
        """The commit that is loaded, or the digest of a folder. In a run it is always the same."""
        base = self.name if self._is_type else self._commit or held_digest(Path(self.name))
        if (saved := self._saved_adapter) is None:
            return base
        return f"{base}+{saved.commit or held_digest(Path(saved.name))}"

    def used_libraries(self) -> list[str]:
        """The optional packages through which it is loaded."""
        libraries = []
        if self.adapter or Path(self.name, "adapter_config.json").is_file():
            libraries.append("peft")
        if quantized := getattr(self.config, "quantization_config", None):
            libraries.append(str(dict(quantized).get("quant_method", "bitsandbytes")))
        return libraries

    @cached_property
    def _commit(self) -> str | None:
        with self._loading():
            settings = self._saved_adapter.settings if self._saved_adapter else {}
            revision = self.revision
            if not revision and settings.get("base_model_name_or_path") == self.name:
                revision = settings.get("revision")  # the one that the adapter was trained on
            files = "config.json", "tokenizer_config.json", "tokenizer.json"  # or a tokenizer alone
            return _find_commit(self.name, revision, files)

    @cached_property
    def _saved_adapter(self) -> SavedAdapter | None:
        if not self.adapter:
            return None
        with self._loading():
            commit = _find_commit(self.adapter, None, ["adapter_config.json"])
        return SavedAdapter(self.adapter, commit)

    def _from_adapter(self, loader: Any, *files: str) -> Any:
        """What was saved with the adapter comes before its base's. None if it has none of `files`."""
        with self._loading():
            if (saved := self._saved_adapter) is None or not any(map(saved.find, files)):
                return None
            options = {"revision": saved.commit, "trust_remote_code": False}
            return loader.from_pretrained(saved.name, config=self.config, **options)

    def processor(self) -> Any:
        """None for a model that reads text, or a folder that holds no processor."""
        if model_class(self.config).main_input_name == "input_ids":
            return None
        folder = Path(self.name)
        absent = folder.is_dir() and not any(folder.glob("*processor_config.json"))
        with self._loading(), suppress(ImportError):  # tensors can still be given
            from transformers import AutoProcessor

            files = "preprocessor_config.json", "processor_config.json"
            of_adapter = self._from_adapter(AutoProcessor, *files)
            if of_adapter is not None or absent or self._is_type:
                return of_adapter
            return AutoProcessor.from_pretrained(self.name, **self._options)
        return None

    def tokenizer(self, required: bool = False) -> Any:
        """None for a model that reads no text, or a folder that holds no tokenizer. If it is
        `required`, that is an error."""
        from transformers import AutoTokenizer

        if (of_adapter := self._adapter_tokenizer()) is not None or self._is_type:
            return of_adapter
        folder = Path(self.name)
        saved = not folder.is_dir() or any(folder.glob("tokenizer*")) or any(folder.glob("vocab*"))
        if not required and not (saved and hasattr(self.config.get_text_config(), "vocab_size")):
            return None
        with self._loading():
            return AutoTokenizer.from_pretrained(self.name, **self._options)

    def _adapter_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        return self._from_adapter(AutoTokenizer, "tokenizer_config.json", "tokenizer.json")

    def module(
        self,
        dtype: str | torch.dtype = "float32",
        quantize: Literal["4bit", "8bit"] | None = None,
        **placement: Any,
    ) -> nn.Module:
        """In float32 unless told otherwise, whatever it was saved in. `placement` is transformers'
        `device_map`, `max_memory` and `offload_folder`."""
        with self._loading():
            module, report = self._class.from_pretrained(
                self.name,
                config=self.config,
                dtype=find_dtype(dtype),
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **_quantizing(quantize, find_dtype(dtype)) | placement | self._options,
            )
        unfilled = [*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])]
        saved = self._saved_adapter
        brought = set(getattr(saved.config, "modules_to_save", None) or ()) if saved else set()
        unfilled = sorted(key for key in unfilled if not brought & set(key.split(".")))
        if unfilled:
            raise InputError(
                f'"{self.name}" has no weights that fit {len(unfilled)} of the model\'s parameters, '
                f'such as "{unfilled[0]}", so they would be random.'
            )
        if saved:
            with self._loading():
                module = saved.applied(module)
        if in_run():
            self.fingerprint()  # which raises if a folder is no longer the one that was keyed
        return module

    def untrained(self) -> nn.Module:
        """The same architecture with random weights."""
        with self._loading():
            config, tokenizer = copy.deepcopy(self.config), self._adapter_tokenizer()
            if tokenizer is not None:  # it may have added tokens
                text = config.get_text_config()
                text.vocab_size = max(text.vocab_size, len(tokenizer))
            module: nn.Module = self._class(config)
            if self._saved_adapter:
                import peft

                module = peft.get_peft_model(module, self._saved_adapter.config)
        return module.float().eval()

    @property
    def _class(self) -> Any:
        saved_as = model_class(self.config)
        if self._saved_adapter is None:
            return saved_as
        _require("peft")
        return self._saved_adapter.base_class(saved_as, self.config)

    @property
    def _options(self) -> dict[str, Any]:
        return {"revision": self._commit, "trust_remote_code": False}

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


def _find_commit(name: str, revision: str | None, files: Sequence[str]) -> str | None:
    """None for a folder. The repository must hold one of `files`."""
    if Path(name).is_dir():
        return None

    def resolve() -> str:
        from transformers.utils.hub import cached_file

        errors = []
        for file in files:
            try:
                if path := cached_file(name, file, revision=revision):
                    return Path(path).parent.name  # a snapshot's folder is named by its commit
            except OSError as error:
                errors.append(error)
        raise errors[0] if errors else OSError(f"{name} has no {files[0]}")

    return pinned(f"{name}@{revision or 'main'}", resolve)


def _quantizing(quantize: str | None, dtype: torch.dtype) -> dict[str, Any]:
    if quantize is None:
        return {}
    _require("bitsandbytes")
    from transformers import BitsAndBytesConfig

    four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
    options = four if quantize == "4bit" else {"load_in_8bit": True}
    return {"quantization_config": BitsAndBytesConfig(**options)}


def _require(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise InputError(f'That needs {package}. In the checkout, run: pip install ".[large]"')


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
