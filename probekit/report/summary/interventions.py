"""One intervention of an arm, as a phrase."""

from collections.abc import Iterator, Mapping
from typing import Any

from probekit.ground.words import counted, listed
from probekit.report.outline import Arm, Setting
from probekit.report.summary import sites
from probekit.report.summary.values import quoted, the_axes

Options = Mapping[str, Setting]
"""By their names. The intervention itself is under the empty one."""
_SAID_APART = ("", "id", "enabled", "site", "positions", "during")
_TIMES = ("after_passes", "after_steps", "until_passes", "until_steps")


def of_arm(arm: Arm) -> Mapping[str, Options]:
    """By their ids."""
    found: dict[str, dict[str, Setting]] = {}
    for path, setting in arm.items():
        if path[0] == "interventions":
            found.setdefault(path[1], {})[" ".join(path[2:])] = setting
    return found


def phrase(options: Options, unquoted: Mapping[str, str] = {}) -> str:
    """Such as `scale to the MLP's output in block 3 (factor 2, in the stage read)`. `unquoted` has
    words for some options whose values cannot be quoted."""
    itself = options[""]
    uses = list(filter(None, itself.values))
    if len(uses) != 1:
        return f"an intervention that depends on {the_axes(itself.axes)}"
    said = uses[0].strip("<>")
    if "site" in options:
        said += f" to {_site(options['site'])}"
    details = list(_details(options, unquoted))
    if itself.axes:
        details.append(f"switched on and off by {the_axes(itself.axes)}")
    return f"{said} ({'; '.join(details)})" if details else said


def _details(options: Options, unquoted: Mapping[str, str]) -> Iterator[str]:
    for name, setting in options.items():
        if name in _SAID_APART and (name in ("", "site") or not setting.axes):
            continue
        if setting.axes:
            yield f"{name.replace('_', ' ')} set by {the_axes(setting.axes)}"
        elif (value := setting.values[0]) is None:
            continue
        elif name in _TIMES:
            word, unit = name.split("_")
            yield f"{word} {'pass' if unit == 'passes' else 'step'} {value:,}"
        elif name == "random" and type(value) is int:
            yield f"random draw {value}"
        elif text := quoted(name, value):
            yield f"{name.replace('_', ' ')} {text}"
        elif name in unquoted:
            yield unquoted[name]
    if at := sites.positions(_fixed(options, "positions")):
        yield f"at {at}"
    if stages := _fixed(options, "during"):
        yield f"in the {'stages' if stages[1:] else 'stage'} {listed(stages)}"


def _fixed(options: Options, name: str) -> list[Any]:
    """The list that an option has in every cell, unless it is withheld."""
    setting = options.get(name)
    value = setting.values[0] if setting and not setting.axes else None
    return value if isinstance(value, list) else []


def _site(setting: Setting) -> str:
    values = [[value] if isinstance(value, str) else value for value in setting.values]
    if values and all(
        isinstance(value, dict) and "maker" in value and "top" in value for value in values
    ):
        return _best_parts(values, setting)
    named = all(map(_are_names, values))
    if setting.axes:
        names = [name for value in values for name in value] if named else []
        kind = sites.across_blocks(names) if names else None
        return f"{kind or 'the site'} given by {the_axes(setting.axes)}"
    if not named:
        return "a site"
    return listed(list(map(sites.site, values[0])), 4)


def _are_names(value: Any) -> bool:
    """A plugin's own option `site` may be of any type, or be withheld."""
    return isinstance(value, list) and all(isinstance(x, str) and x[:1] != "<" for x in value)


def _best_parts(values: list[Any], setting: Setting) -> str:
    tops, at_random = {v["top"] for v in values}, {v["random"] is not None for v in values}
    parts = counted(tops.pop(), "part") if len(tops) == 1 else "parts"
    if len(at_random) == 1:
        parts += " drawn at random" if at_random.pop() else " with the best scores"
    return f"{parts}, as given by {the_axes(setting.axes)}" if setting.axes else parts
