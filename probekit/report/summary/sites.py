"""Sites and positions in the reader's terms."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from probekit.ground.words import counted, listed
from probekit.tokens.positions import Span
from probekit.tokens.site_names import HEAD, UNITS, long_name

_IN_A_BLOCK = {
    "hook_resid_pre": "the residual stream before",
    "hook_resid_mid": "the residual stream in the middle of",
    "hook_resid_post": "the residual stream after",
    "hook_attn_out": "the attention's output in",
    "hook_mlp_out": "the MLP's output in",
    "hook_mlp_in": "the MLP's input in",
    "mlp.hook_post": "the MLP's hidden layer in",
    "attn.hook_z": "the heads' weighted values in",
    "attn.hook_result": "what the heads write in",
    "attn.hook_pattern": "the attention weights in",
    "attn.hook_q": "the queries in",
    "attn.hook_k": "the keys in",
    "attn.hook_v": "the values in",
}
_BLOCK = re.compile(r"(?:(encoder|decoder)_)?blocks\.(\d+|\*|last|\[-?\d*:\d*\])\.(.+)")
_POSITIONS = {
    0: "the first token",
    -1: "the prompt's last token",
    "all": "every token",
    "prefix": "the prefix",
    "prompt": "the prompt",
    "generated": "the generated tokens",
}


def site(name: str) -> str:
    """Such as `the MLP's output in block 3`, for `m3`."""
    if units := UNITS.fullmatch(name):
        return f"{counted(len(units[2].split(',')), 'unit')} of {site(units[1])}"
    name = long_name(name) or name
    if (head := HEAD.fullmatch(name)) and "hook_" in head[1]:
        return site(head[1]) + ("" if head[2] == "*" else f" (head {head[2]})")
    if (block := _BLOCK.fullmatch(name)) and block[3] in _IN_A_BLOCK:
        side = f" of the {block[1]}" if block[1] else ""
        return f"{_IN_A_BLOCK[block[3]]} {_blocks(block[2])}{side}"
    return "the token embeddings" if name == "hook_embed" else _module(name)


def across_blocks(names: Sequence[str]) -> str | None:
    """Such as `the residual stream after a block`, if the sites differ in nothing but their blocks."""
    blocks = [_BLOCK.fullmatch(long_name(name) or name) for name in names]
    kinds = {block[3] if block else None for block in blocks}
    if len(kinds) > 1 or (kind := kinds.pop()) not in _IN_A_BLOCK:
        return None
    single = all(block and (block[2].isdecimal() or block[2] == "last") for block in blocks)
    return f"{_IN_A_BLOCK[kind]} {'the block' if single else 'the blocks'}"


def _blocks(written: str) -> str:
    if not written.startswith("["):
        return {"*": "every block", "last": "the last block"}.get(written, f"block {written}")
    start, stop = written[1:-1].split(":")
    end = f"up to {int(stop) - 1}" if stop else "on"
    return f"the blocks from {max(int(start or 0), 0)} {end}"


def _module(path: str) -> str:
    """From the inside out: `the module mlp in layer 3 in encoder`."""
    parts: list[str] = []
    for part in path.split("."):
        if parts and part.isdecimal():
            parts[-1] += f" {part}"
        else:
            parts.append("any part" if part == "*" else part)
    return "the module " + " in ".join(reversed(parts))


def positions(written: Sequence[Any]) -> str:
    """Empty for a plugin's own option of that name, if it holds something else."""
    said = list(map(_position, written))
    return listed(said) if all(said) else ""


def _position(at: Any) -> str:
    if not isinstance(at, int | str):
        return (
            _span(at) if isinstance(at, Mapping) and at.keys() == Span.model_fields.keys() else ""
        )
    return _POSITIONS.get(at, f"token {at}" if isinstance(at, int) else f"the tokens {at}")


def _span(span: Mapping[str, Any]) -> str:
    if span["text"]:
        whole = f"“{span['text']}”"
    elif span["role"]:
        whole = f"the {span['role']}'s turn"
    else:
        whole = f"the {span['span'] or span['column']}"
    said = f"the {span['take']} token of {whole}" if span["take"] else whole
    return f"{said}, shifted by {span['shift']}" if span["shift"] else said
