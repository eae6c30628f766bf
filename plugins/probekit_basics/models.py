"""Models that come from elsewhere: Hugging Face, or the user's own Python code."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, ValidationInfo, model_validator
from torch import nn

import probekit as pk
from probekit import kit
from probekit_basics.hub_names import HubName


class Reads(pk.Architecture):
    """The options that say how a model reads text."""

    tokenizer: Literal["data"] | HubName | None = None
    """A hub name or folder; or `data`, for the tokenizer that the data set brings."""
    bos: bool | None = None
    """True starts each prompt with exactly one BOS, false with none. Default: as the tokenizer does."""
    chat: bool | dict[str, Any] = False
    """Send each text as a user's turn, through the tokenizer's chat template. A mapping also gives
    the template options: `{enable_thinking: false}`."""
    system: str | None = None
    """A system prompt, for texts and for chats. It implies `chat`."""
    anatomy: dict[str, Any] | None = None
    """Where its `blocks` are, and in them `hook_attn_out` and `hook_mlp_out`, if the search for these
    finds nothing. They are verified."""

    @model_validator(mode="after")
    def _system_needs_chat(self) -> Self:
        if self.system and self._says_no_chat:
            raise ValueError("`system` is a turn of a chat, so it cannot go with `chat: false`")
        return self

    @property
    def _says_no_chat(self) -> bool:
        return self.chat is False and "chat" in self.model_fields_set

    def load_tokenizer(self) -> Any:
        if self.tokenizer is None or self.tokenizer == "data":
            return None
        return kit.Pretrained(self.tokenizer).tokenizer(required=True)

    def with_tokenizer(self, fingerprint: str) -> str:
        if self.tokenizer is None or self.tokenizer == "data":
            return fingerprint
        return f"{fingerprint}+{kit.Pretrained(self.tokenizer).fingerprint()}"

    def wrapped(
        self, module: nn.Module | pk.Model, tokenizer: Any, processor: Any = None
    ) -> pk.Model:
        reading = {"bos": self.bos, "chat": self.chat, "system": self.system}
        return pk.wrap(module, tokenizer, anatomy=self.anatomy, processor=processor, **reading)  # type: ignore[arg-type]


class HuggingFace(Reads):
    """A Hugging Face model with the head that it was saved with. Remote code is never run."""

    name: HubName
    """A hub name or a folder. With `pretrained: false`, also a model type such as `gpt2` or
    `llama`, which downloads nothing and takes the data's tokenizer."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    pretrained: bool = True
    """False draws the weights from the cell's seed, with the tokenizer's vocabulary."""
    config: dict[str, Any] = {}
    """Values that replace those of its configuration: `{n_layer: 2, n_embd: 64}`."""
    adapter: HubName | None = None
    """A PEFT adapter, such as LoRA, by hub name or folder. Training then changes only its weights."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Load the weights through bitsandbytes: NF4, or LLM.int8."""
    device_map: str | dict[str, str | int] | None = None
    """In place of `device`: `auto`, or for each module a GPU's number, `cpu` or `disk`."""
    max_memory: dict[str, str] | None = None
    """For `device_map: auto`, such as `{0: 20GiB, cpu: 60GiB}`."""
    offload_folder: str | None = None
    """Where weights that go to `disk` are written."""
    language: str | None = None
    """For Whisper: the language that is spoken, such as `en`. For a multilingual translator: the one to
    write, by its tokenizer's code, such as `deu_Latn`."""

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.pretrained and self.tokenizer == "data":
            raise ValueError(
                "pretrained weights do not know the data's tokens; set pretrained: false"
            )
        if not self.pretrained and (self.quantize or self.device_map):
            raise ValueError("`quantize` and `device_map` are ways of loading pretrained weights")
        if self.device_map and self.device != "cpu":
            raise ValueError("give `device` or `device_map`, not both")
        if self.revision and Path(self.name, "config.json").is_file():
            raise ValueError(
                "`revision` chooses among the versions of a hub name, and a folder has none"
            )
        if self.max_memory and not isinstance(self.device_map, str):
            raise ValueError("`max_memory` has no effect without `device_map: auto`")
        if self.offload_folder and not self.device_map:
            raise ValueError("`offload_folder` has no effect without `device_map`")
        for key in ("dtype", "torch_dtype"):
            if key in self.config:
                raise ValueError(
                    f"`{key}` in `config` has no effect; give the model itself `dtype`"
                )
        return self

    def _pretrained(self, **config: Any) -> kit.Pretrained:
        return kit.Pretrained(
            self.name, self.revision, config | self.config, self.pretrained, self.adapter
        )

    def depends_on_seed(self) -> bool:
        return not self.pretrained or type(self).create is not HuggingFace.create

    def fingerprint(self) -> object:
        return self.with_tokenizer(self._pretrained().fingerprint())

    def used_libraries(self) -> list[str]:
        libraries = self._pretrained().used_libraries()
        return [*libraries, "bitsandbytes"] if self.quantize else libraries

    def load_tokenizer(self) -> Any:
        tokenizer = super().load_tokenizer() if self.tokenizer else self._pretrained().tokenizer()
        if self.language and hasattr(tokenizer, "set_prefix_tokens"):
            tokenizer.set_prefix_tokens(language=self.language, task="transcribe")
        elif self.language and hasattr(tokenizer, "tgt_lang"):
            if not {self.language, f"__{self.language}__"} & tokenizer.get_vocab().keys():
                raise pk.InputError(f'The tokenizer has no language "{self.language}".')
            tokenizer.tgt_lang = self.language
        elif self.language:
            raise pk.InputError(f"`language` is for Whisper and translators, and not {self.name}.")
        return tokenizer

    def place(self, data: pk.Data) -> pk.Model:
        """The loader has chosen each weight's dtype, and perhaps its device."""
        if not self.pretrained:
            return super().place(data)
        model = self.create(data)
        return model if self.device_map else pk.wrap(model, device=self.device)

    def _placement(self) -> dict[str, Any]:
        device_map: Any = self.device_map
        quantized = self.quantize or hasattr(self._pretrained().config, "quantization_config")
        if quantized and not device_map:
            device_map = {"": self.device}
        limits = {int(k) if k.isdecimal() else k: v for k, v in (self.max_memory or {}).items()}
        options = {
            "device_map": device_map,
            "max_memory": limits,
            "offload_folder": self.offload_folder,
        }
        return {name: value for name, value in options.items() if value}

    def create(self, data: pk.Data) -> pk.Model:
        return self._make(data, weights=self.pretrained)

    def outline(self, data: pk.Data) -> pk.Model:
        with torch.device("meta"):
            return self._make(data, weights=False)

    def _make(self, data: pk.Data, weights: bool) -> pk.Model:
        loaded = self.load_tokenizer()
        tokenizer = data.tokenizer if loaded is None else loaded
        vocabulary = {}
        if not self.pretrained and (loaded is None or self.tokenizer):
            vocabulary = _vocabulary(tokenizer, data)
        pretrained = self._pretrained(**vocabulary)
        if weights:
            module = pretrained.module(self.dtype, self.quantize, **self._placement())
        else:
            module = pretrained.untrained()
        return self.wrapped(module, tokenizer, pretrained.processor())


def _vocabulary(tokenizer: Any, data: pk.Data) -> dict[str, Any]:
    """The values of a configuration that fit a new model to its tokens."""
    names = "vocab_size", "pad_token_id", "bos_token_id", "eos_token_id"
    if tokenizer is not None:
        codec = kit.Codec.of(tokenizer)
        return dict(zip(names, (codec.size, codec.pad, codec.bos, codec.eos), strict=True))
    return dict.fromkeys(names) | {"vocab_size": data.vocab_size} if data.vocab_size else {}


class Python(Reads):
    """A model that your own function returns: any `nn.Module`, or the result of `pk.wrap`."""

    runs_code: ClassVar[bool] = True

    factory: Annotated[str, Field(pattern=r"^.+:[\w.]+$")]
    """`package.module:function` or `file.py:function`, beside the recipe or installed."""
    arguments: dict[str, Any] = {}
    """Keywords for the function. Stored work is redone when a file or folder that they name changes."""
    files: pk.Many[Path] = ()
    """Other files that the function reads. Stored work is redone when they change too."""
    _function: pk.NamedFunction
    _folder: Path

    @model_validator(mode="after")
    def _locate(self, info: ValidationInfo) -> Self:
        if not hasattr(self, "_function"):  # an instance is validated again inside a recipe
            self._function = pk.NamedFunction.locate(self.factory, info)
            self._folder = kit.beside_recipe("recipe", info).parent
        return self

    def fingerprint(self) -> object:
        return [self.with_tokenizer(self._function.fingerprint()), self._digest_files()]

    def used_libraries(self) -> set[str]:
        return self._function.used_libraries()

    def _digest_files(self) -> str:
        return self._function.digest_files([self.arguments, self.files], self._folder)

    def create(self, data: pk.Data) -> pk.Model:
        model = self._function(**_copied(self.arguments))
        self._digest_files()  # it raises if one is no longer the file that was keyed
        if not isinstance(model, nn.Module | pk.Model):
            raise pk.InputError(f"{self.factory} returned a {type(model).__name__}, not a module.")
        if isinstance(model, pk.Model) and model.traits.chat and self._says_no_chat:
            raise pk.InputError(
                f"{self.factory} wraps its model for chats, which `chat: false` cannot undo. "
                "Return the bare module."
            )
        if self.tokenizer == "data" and data.tokenizer is None:
            raise pk.InputError(
                "The model has `tokenizer: data`, and the data brings no tokenizer."
            )
        tokenizer = self.load_tokenizer()
        if tokenizer is None and (self.tokenizer or getattr(model, "tokenizer", None) is None):
            tokenizer = data.tokenizer
        return self.wrapped(model, tokenizer)

    def outline(self, data: pk.Data) -> None:
        """None: the function may load weights, which cannot be done without memory for them."""


def _copied(value: Any) -> Any:
    """So that a model which changes a list that it was given does not change the next one's."""
    if type(value) is dict:
        return {key: _copied(member) for key, member in value.items()}
    return [_copied(member) for member in value] if type(value) is list else value
