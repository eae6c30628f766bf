"""How the parts of a site are spelt: `.h7` for a head, `[3,9]` for units, and the short names."""

import re

UNITS = re.compile(r"(.+)\[( *\d+ *(?:, *\d+ *)*)\]")
HEAD = re.compile(r"(.+)\.h(\d+|\*)")
"""`.h*` is all the heads. It says that the units after it are meant in each."""
_SHORT = {
    re.compile(r"a(\d+)\.h(\d+|\*)"): r"blocks.\1.attn.hook_z.h\2",
    re.compile(r"a(\d+)"): r"blocks.\1.hook_attn_out",
    re.compile(r"m(\d+)"): r"blocks.\1.hook_mlp_out",
}
_OF_HEADS = re.compile(r"blocks\.(\d+)\.attn\.hook_z")


def long_name(name: str) -> str | None:
    """What `a4.h7`, `a4` or `m3` stands for. None for any other name."""
    for short, long in _SHORT.items():
        if match := short.fullmatch(name):
            return match.expand(long)
    return None


def head_name(site: str, head: int) -> str:
    """The shortest name of one head of a site."""
    block = _OF_HEADS.fullmatch(site)
    return f"a{block[1]}.h{head}" if block else f"{site}.h{head}"


def in_every_head(name: str) -> str:
    """With `.h*` before its units, if it has units and names no head."""
    units = UNITS.fullmatch(name)
    if units is None or HEAD.fullmatch(units[1]):
        return name
    return f"{units[1]}.h*[{units[2]}]"
