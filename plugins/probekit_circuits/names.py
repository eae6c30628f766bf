"""The names of a circuit's parts: `input`, `a5.h5`, `a8.h6<q>`, `m3` and `logits`.

`a5` is a layer's whole attention, where its heads cannot be told apart.
"""

import re
from typing import Annotated, NamedTuple

from pydantic import AfterValidator

import probekit as pk

_NAME = re.compile(r"a(?P<layer>\d+)(?:\.h(?P<head>\d+)(?:<(?P<role>[qkv])>)?)?|m(?P<mlp>\d+)")


class Part(NamedTuple):
    kind: str
    """`input`, `head`, `attention`, `mlp` or `logits`."""
    layer: int = 0
    head: int | None = None
    role: str | None = None
    """Which input of a head."""

    @classmethod
    def of(cls, name: str) -> "Part":
        if name in ("input", "logits"):
            return cls(name)
        if (match := _NAME.fullmatch(name)) is None:
            raise pk.InputError(
                f'"{name}" names no part of a circuit. Write input, a5.h5 for head 5 of layer 5, '
                "a5.h5<q>, <k> or <v> for its inputs, m3 for an MLP, or logits"
            )
        if match["mlp"]:
            return cls("mlp", int(match["mlp"]))
        if not match["head"]:
            return cls("attention", int(match["layer"]))
        return cls("head", int(match["layer"]), int(match["head"]), match["role"])


def _sender(name: str) -> str:
    part = Part.of(name)
    if part.kind == "logits" or part.role:
        raise ValueError(
            f'"{name}" only receives. A sender is input, a head such as a5.h5, or an MLP'
        )
    return name


def _receiver(name: str) -> str:
    part = Part.of(name)
    if part.kind == "input" or (part.kind == "head" and not part.role):
        raise ValueError(f'"{name}" is no receiver. Write logits, an MLP, or such as a8.h6<q>')
    return name


def _head(name: str) -> str:
    if re.fullmatch(r"a\d+\.h\d+", name) is None:
        raise ValueError(f'write head 5 of layer 9 as a9.h5, not "{name}"')
    return name


Sender = Annotated[str, AfterValidator(_sender)]
Receiver = Annotated[str, AfterValidator(_receiver)]
Head = Annotated[str, AfterValidator(_head)]


def layer_of(site: str) -> tuple[str, int | None]:
    """A site's name with `*` for its first number, and that number."""
    match = re.search(r"(?<=\.)\d+(?=\.|:|\[|$)", site)
    if match is None:
        return site, None
    return f"{site[: match.start()]}*{site[match.end() :]}", int(match[0])


def block_count(model: pk.Model) -> int:
    if model.traits.encoder_decoder:
        raise pk.InputError(
            "Circuits need one stream, and this model has an encoder and a decoder."
        )
    return len(model.find_sites("blocks.*.hook_resid_pre"))


def has_site(model: pk.Model, name: str) -> bool:
    try:
        return bool(model.find_sites(name))
    except pk.InputError:
        return False
