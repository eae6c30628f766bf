"""What differs between a run's cells: its arms, its axes and its seeds."""

from collections.abc import Iterator, Mapping, Sequence
from string import ascii_uppercase
from typing import Any

from probekit.ground.words import counted, listed, number
from probekit.report.outline import Arm, Path, Setting, arms_of
from probekit.report.summary import interventions, sites
from probekit.report.summary.interventions import Options
from probekit.report.summary.values import quoted, the_axes

_MOST_ARMS, _MOST_VALUES = 12, 6


def of_arms(run: Mapping[str, Any]) -> Iterator[str]:
    """What all arms apply, and then a sentence for each arm."""
    arms = arms_of(run)
    applied = {name: interventions.of_arm(arm) for name, arm in arms.items()}
    common = _common(applied)
    for key, options in common.items():
        others = [name for name, own in applied.items() if own.get(key) != options]
        subject = f"Every arm but {listed(others)}" if others else "Every arm"
        yield f"{subject if len(arms) > 1 else 'The run'} applies {interventions.phrase(options)}."
    if len(arms) == 1:
        return
    for name in list(arms)[:_MOST_ARMS]:
        phrases = [
            interventions.phrase(options, _unquoted(arms, name, key))
            for key, options in applied[name].items()
            if common.get(key) != options
        ]
        does = [f"applies {listed(phrases)}"] if phrases else []
        if departures := list(_departures(arms, name)):
            does.append(f"sets {listed(departures, _MOST_VALUES)}")
        nothing = f"applies no {'other ' if applied[name] else ''}intervention"
        yield f"The arm {name} {', and '.join(does) or nothing}."
    if len(arms) > _MOST_ARMS:
        yield f"The provenance has the other {counted(len(arms) - _MOST_ARMS, 'arm')}."


def _common(applied: Mapping[str, Mapping[str, Options]]) -> dict[str, Options]:
    """By id, the interventions that at least three in four arms apply alike."""
    common = {}
    for key in dict.fromkeys(key for own in applied.values() for key in own):
        versions = [own[key] for own in applied.values() if key in own]
        usual = max(versions, key=versions.count)
        if 4 * versions.count(usual) >= 3 * len(applied):
            common[key] = usual
    return common


def _unquoted(arms: Mapping[str, Arm], name: str, key: str) -> dict[str, str]:
    """For the options of an intervention in which arms differ, a letter for this arm's value."""
    words = {}
    for path, setting in arms[name].items():
        if path[:2] == ("interventions", key) and len(path) == 3:
            having = [arm[path] for arm in arms.values() if path in arm]
            versions = [own for at, own in enumerate(having) if own not in having[:at]]
            if len(versions) > 1:
                words[path[2]] = f"{path[2]} {ascii_uppercase[versions.index(setting)]}"
    return words


def _departures(arms: Mapping[str, Arm], name: str) -> Iterator[str]:
    """The arm's settings of its model, data and stages that are not the commonest among the arms."""
    for path, setting in arms[name].items():
        if path[0] == "interventions":
            continue
        having = [arm[path] for arm in arms.values() if path in arm]
        if having.count(setting) == len(having):
            continue
        usual = max(having, key=having.count)
        is_usual = all(having.count(x) < having.count(usual) for x in having if x != usual)
        if setting.axes:
            if any(other.axes != setting.axes for other in having):  # or else the axis tells
                yield f"{_called(path)} by {the_axes(setting.axes)}"
        elif not is_usual or setting != usual:
            said = f"{_called(path)} to {_value(path, setting) or 'a value of its own'}"
            instead = _value(path, usual) if is_usual and usual.values != [None] else None
            yield f"{said} (not {instead})" if instead else said


def _value(path: Path, setting: Setting) -> str | None:
    return None if setting.axes else quoted(path[-1], setting.values[0])


def _called(path: Path) -> str:
    """Such as `the model's rows`, or `lr of adamw in the stage fit`."""
    if path[0] != "stages":
        return f"the {path[0]}'s {path[-1]}" if path[1:] else f"the {path[0]}"
    inside = [path[-1] if path[2:] else "the kind"]
    if path[3:]:
        inside.append(path[-2] if path[4:] else f"the {path[-2]}")
    return f"{' of '.join(inside)} in the stage {path[1]}"


def of_axes(run: Mapping[str, Any]) -> Iterator[str]:
    arms, cells = arms_of(run), run["cells"]
    for axis in run["axes"]:
        by_arm: dict[str, dict[Any, None]] = {}
        for cell in cells:
            if axis in cell["axes"]:
                by_arm.setdefault(cell["arm"], {})[cell["axes"][axis]] = None
        by_values: dict[tuple[Any, ...], list[str]] = {}
        for arm, values in by_arm.items():
            by_values.setdefault(tuple(values), []).append(arm)
        spans = [
            _span(run, values) + (f" in {the_arms(names)}" if len(by_values) > 1 else "")
            for values, names in by_values.items()
        ]
        yield f"The axis {axis} takes {'; '.join(spans)}."
        if len(by_values) == 1 and len(by_arm) < len(arms):
            yield f"It is only in {the_arms(list(by_arm))}."
        if paths := _set_in_every_arm(arms, axis):
            yield f"It sets {listed(list(map(_called, paths)), 4)}."
    if (seeds := len({cell["seed"] for cell in cells})) > 1:
        yield f"Each setting has {seeds} seeds."
    yield f"That makes {len(cells):,} cells." if cells[1:] else "There is one cell."


def _set_in_every_arm(arms: Mapping[str, Arm], axis: str) -> list[Path]:
    """What the sentences on arms leave unsaid. A plugin that is swept stands for its options."""
    swept = [p for arm in arms.values() for p, setting in arm.items() if axis in setting.axes]
    paths = [
        path
        for path in dict.fromkeys(swept)
        if path[0] != "interventions"
        if len({tuple(arm[path].axes) for arm in arms.values() if path in arm}) == 1
    ]
    return [path for path in paths if not any(path[:n] in paths for n in range(len(path)))]


def _span(run: Mapping[str, Any], values: Sequence[Any]) -> str:
    if len(values) > _MOST_VALUES and all(isinstance(value, int | float) for value in values):
        return f"{len(values)} values from {number(min(values))} to {number(max(values))}"
    said = listed([label(run, value) for value in values])
    return f"the values {said}" if values[1:] else f"the value {said}"


def label(run: Mapping[str, Any], value: Any) -> str:
    """A value of an axis, which may be the name of a site."""
    entries = (entry for arm in run["outline"].values() for entry in arm)
    if isinstance(value, str) and "." in value:
        for entry in entries:
            if entry["path"][-1] in ("site", "sites") and [value] in entry["values"]:
                return sites.site(value)
    return number(value)


def the_arms(names: Sequence[str]) -> str:
    return f"the {'arms' if names[1:] else 'arm'} {listed(names)}"
