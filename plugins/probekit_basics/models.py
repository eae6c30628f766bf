"""Models that come from elsewhere: Hugging Face, or the user's own Python code."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, ValidationInfo, field_validator, model_validator
from torch import nn

import probekit as pk


def folder_or_name(name: str, info: ValidationInfo) -> str:
    """A folder beside the recipe wins over a hub name."""
    found = pk.beside_recipe(name, info)
    return str(found) if found.is_dir() else name


class Reads(pk.Architecture):
    """The options that say how a model reads text."""

    tokenizer: str | None = None
    """A hub name or folder; or `data`, for the tokenizer that the data set brings."""
    bos: bool | None = None
    """True starts each prompt with exactly one BOS, false with none. Default: as the tokenizer does."""
    chat: bool = False
    """Send each text as a user's turn, through the tokenizer's chat template."""
    system: str | None = None
    """A system prompt. It implies `chat`."""

    @field_validator("tokenizer")
    @classmethod
    def _local_tokenizer(cls, name: str | None, info: ValidationInfo) -> str | None:
        return name if name in (None, "data") else folder_or_name(str(name), info)

    def load_tokenizer(self) -> Any:
        if self.tokenizer is None or self.tokenizer == "data":
            return None
        return pk.Pretrained(self.tokenizer).tokenizer(required=True)

    def wrapped(self, module: nn.Module | pk.Model, tokenizer: Any) -> pk.Model:
        return pk.wrap(module, tokenizer, bos=self.bos, chat=self.chat, system=self.system)


class HuggingFace(Reads):
    """A Hugging Face model with the head that it was saved with. Remote code is never run."""

    name: str
    """A hub name or a folder. With `pretrained: false`, also a model type such as `gpt2` or
    `llama`, which downloads nothing and takes the data's tokenizer."""
    revision: str | None = None
    pretrained: bool = True
    """False draws the weights from the cell's seed, with the tokenizer's vocabulary."""
    config: dict[str, Any] = {}
    """Values that replace those of its configuration: `{n_layer: 2, n_embd: 64}`."""

    @field_validator("name")
    @classmethod
    def _local(cls, name: str, info: ValidationInfo) -> str:
        return folder_or_name(name, info)

    @model_validator(mode="after")
    def _weights_need_their_tokens(self) -> Self:
        if self.pretrained and self.tokenizer == "data":
            raise ValueError(
                "pretrained weights do not know the data's tokens; set pretrained: false"
            )
        return self

    def _source(self, **config: Any) -> pk.Pretrained:
        return pk.Pretrained(self.name, self.revision, config | self.config, self.pretrained)

    def fingerprint(self) -> object:
        return self._source().fingerprint()

    def load_tokenizer(self) -> Any:
        return super().load_tokenizer() if self.tokenizer else self._source().tokenizer()

    def create(self, data: pk.Data) -> pk.Model:
        return self._make(data, self.pretrained)

    def outline(self, data: pk.Data) -> pk.Model:
        with torch.device("meta"):
            return self._make(data, False)

    def _make(self, data: pk.Data, weights: bool) -> pk.Model:
        own = self.load_tokenizer()
        tokenizer = data.tokenizer if own is None else own
        vocabulary: dict[str, Any] = {}
        if not self.pretrained and (own is None or self.tokenizer):
            if tokenizer is not None:
                codec = pk.Codec.of(tokenizer)
                vocabulary = {"vocab_size": codec.size, "pad_token_id": codec.pad}
                vocabulary |= {"bos_token_id": codec.bos, "eos_token_id": codec.eos}
            elif data.vocab_size:
                vocabulary = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))
                vocabulary["vocab_size"] = data.vocab_size
        source = self._source(**vocabulary)
        return self.wrapped(source.module(self.dtype) if weights else source.untrained(), tokenizer)


class Python(Reads):
    """A model that your own function returns: any `nn.Module`, or the result of `pk.wrap`."""

    runs_code: ClassVar[bool] = True

    factory: Annotated[str, Field(pattern=r"^.+:[\w.]+$")]
    """`package.module:function` or `file.py:function`, beside the recipe or installed."""
    arguments: dict[str, Any] = {}
    """Keywords for the function."""
    files: pk.Many[Path] = ()
    """Files that the function reads, such as weights. Stored work is redone when they change."""
    _function: pk.NamedFunction | None = None

    @model_validator(mode="after")
    def _locate(self, info: ValidationInfo) -> Self:
        self._function = self._function or pk.NamedFunction.locate(self.factory, info)
        return self

    def fingerprint(self) -> object:
        return self._function and self._function.fingerprint()

    def create(self, data: pk.Data) -> pk.Model:
        assert self._function is not None
        made = self._function(**self.arguments)
        if not isinstance(made, nn.Module | pk.Model):
            raise pk.InputError(f"{self.factory} returned a {type(made).__name__}, not a module.")
        tokenizer = self.load_tokenizer()
        if tokenizer is None and getattr(made, "tokenizer", None) is None:
            tokenizer = data.tokenizer
        return self.wrapped(made, tokenizer)

    def outline(self, data: pk.Data) -> None:
        """None: the function may load weights, which cannot be done without memory for them."""
        return None
