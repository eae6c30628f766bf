"""Models that come from elsewhere: Hugging Face, or the user's own Python code."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, ValidationInfo, field_validator, model_validator
from torch import nn

import probekit as pk


def _beside_recipe(name: str, info: ValidationInfo) -> Path:
    found: Path = (info.context or {}).get("locate", Path.resolve)(Path(name).expanduser())
    return found


def folder_or_name(name: str, info: ValidationInfo) -> str:
    """A folder beside the recipe wins over a hub name."""
    found = _beside_recipe(name, info)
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
    _folder: Path | None = None
    _module: str = ""

    @model_validator(mode="after")
    def _locate(self, info: ValidationInfo) -> Self:
        if self._module:
            return self
        self._module = self.factory.rpartition(":")[0]
        if self._module.endswith(".py"):
            file = _beside_recipe(self._module, info)
            if not file.is_file():
                raise ValueError(f"there is no file {file}")
            self._folder, self._module = file.parent, file.stem
        else:
            stem = self._module.replace(".", "/")
            for name in (f"{stem}.py", f"{stem}/__init__.py"):
                if (found := _beside_recipe(name, info)).is_file():
                    self._folder = found.parents[name.count("/")]
        return self

    def fingerprint(self) -> object:
        """The source of the function's package, and of the code beside a local one."""
        top = self._module.partition(".")[0]
        return _digests(_local_sources(self._folder, top)) if self._folder else _installed(top)

    def create(self, data: pk.Data) -> pk.Model:
        with self._importable():
            try:
                function: Any = importlib.import_module(self._module)
                for part in self.factory.rpartition(":")[2].split("."):
                    function = getattr(function, part)
            except (ImportError, AttributeError) as error:
                raise pk.InputError(f'Could not import "{self.factory}": {error}.') from error
            made = function(**self.arguments)
        if not isinstance(made, nn.Module | pk.Model):
            raise pk.InputError(f"{self.factory} returned a {type(made).__name__}, not a module.")
        tokenizer = self.load_tokenizer()
        if tokenizer is None and getattr(made, "tokenizer", None) is None:
            tokenizer = data.tokenizer
        return self.wrapped(made, tokenizer)

    def outline(self, data: pk.Data) -> None:
        """None: the function may load weights, which cannot be done without memory for them."""
        return None

    @contextmanager
    def _importable(self) -> Iterator[None]:
        if self._folder is None:
            yield
            return
        # Import it all anew: a file may have been edited, or another recipe's may have had its name.
        files = _local_sources(self._folder, self._module.partition(".")[0])
        tops = {file.relative_to(self._folder).parts[0].removesuffix(".py") for file in files}
        for name, module in list(sys.modules.items()):
            path = Path(getattr(module, "__dict__", {}).get("__file__") or "")
            library = (
                "site-packages" in path.parts or name.partition(".")[0] in sys.stdlib_module_names
            )
            if name.partition(".")[0] in tops - {"__main__"} and not library:
                del sys.modules[name]
        for file in files:  # bytecode misses an edit of equal length within the same second
            with suppress(OSError):
                Path(importlib.util.cache_from_source(str(file))).unlink()
        importlib.invalidate_caches()
        sys.path.insert(0, str(self._folder))
        try:
            yield
        finally:
            sys.path.remove(str(self._folder))


def _local_sources(folder: Path, top: str) -> list[Path]:
    """The scripts and packages in a folder. probekit is left out: the folder may be its checkout."""
    packages = {file.parent for file in folder.glob("*/*.py")} | {folder / top}
    packages = {p for p in packages if p.name.isidentifier() and p.name != "probekit"}
    return [*folder.glob("*.py"), *(file for each in packages for file in each.rglob("*.py"))]


@cache
def _installed(top: str) -> list[str]:
    """Read once, as the package is imported once: a later edit does not reach this process."""
    spec = importlib.util.find_spec(top)
    if spec is None:
        raise pk.InputError(f'The factory\'s module "{top}" is not beside the recipe or installed.')
    roots = spec.submodule_search_locations or ()
    files = {file for root in roots for file in Path(root).rglob("*.py")}
    return _digests(files | ({Path(spec.origin)} if spec.has_location and spec.origin else set()))


def _digests(files: Iterable[Path]) -> list[str]:
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in sorted(files)]
