"""A picture or a sound in a column of the data. It is decoded only when a model reads it."""

import importlib
import io
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from probekit.ground.contents import content_digest
from probekit.ground.digests import digest_bytes
from probekit.ground.errors import InputError

Kind = Literal["image", "audio"]


@dataclass(frozen=True, repr=False)
class Media:
    """A picture or a sound, made by `Media.of`."""

    kind: Kind
    """`image` or `audio`."""
    file: Path | bytes
    """The path of its file, or the file's contents."""

    @classmethod
    def of(cls, kind: Kind, value: Any, folder: Path = Path()) -> "Media":
        """From a file's path under `folder`, a PIL image, a cell of a `datasets` column, or a mapping
        with `array` and `sampling_rate`. One that cannot be opened is refused at once."""
        if isinstance(value, Media):
            return value
        stream = io.BytesIO()
        if isinstance(value, Mapping) and "array" in value:
            _library("soundfile").write(
                stream, value["array"], value["sampling_rate"], "FLOAT", format="WAV"
            )
        elif hasattr(value, "getbands"):
            _library("PIL.ImageOps").exif_transpose(value).convert("RGB").save(stream, "PNG")
        elif isinstance(value, Mapping):
            value = value.get("bytes") or value.get("path")
        file = stream.getvalue() or value
        if isinstance(file, str | Path):
            file = (folder / Path(str(file).strip().replace("\\", "/")).expanduser()).resolve()
        elif not isinstance(file, bytes):
            raise InputError(f"{value!r:.60} is not the path of an {kind} file.")
        media = cls(kind, file)
        reader = _library("PIL.Image").open if kind == "image" else _library("soundfile").info
        media._read_with(reader)
        return media

    def picture(self) -> Any:
        """As a PIL image in RGB, upright as its camera meant it."""
        opened, upright = _library("PIL.Image").open, _library("PIL.ImageOps").exif_transpose
        return self._read_with(lambda file: upright(opened(file)).convert("RGB"))

    def samples(self, rate: int) -> Any:
        """As an array of one channel, at `rate` samples a second."""
        from scipy.signal import resample_poly

        sound, recorded = self._read_with(partial(_library("soundfile").read, always_2d=True))
        mono = sound.mean(1)
        if recorded != rate:
            mono = resample_poly(mono, rate, recorded)
        return mono.astype(np.float32)

    def _read_with(self, reader: Any) -> Any:
        """What `reader` makes of it, as an open file."""
        name = self.file if isinstance(self.file, Path) else "This"
        try:
            stored = self.file.read_bytes() if isinstance(self.file, Path) else self.file
            return reader(io.BytesIO(stored))
        except FileNotFoundError:
            raise InputError(f"There is no file {name}.") from None
        except (OSError, RuntimeError) as error:
            reason = getattr(error, "error_string", None) or getattr(error, "strerror", None)
            raise InputError(f"{name} is not a readable {self.kind} file. {reason or ''}") from None

    def __repr__(self) -> str:
        """By its contents, so that the data's digest follows them."""
        file = self.file
        digest = digest_bytes(file) if isinstance(file, bytes) else content_digest(file)
        return f"Media({self.kind}, {digest[:32]})"


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(f'{error}. In the checkout, run: pip install ".[media]"') from None
