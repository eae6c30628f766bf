"""Stored verdicts in words, the same in the page and in the terminal."""

from collections.abc import Mapping
from typing import Any

from probekit.ground.words import counted, number, told_apart

JUDGED_BY = 2
"""The version of the method for verdicts. Raise it when the same rows may get another verdict."""
_MANY_CLAIMS = 5


def contrast(claim: Mapping[str, Any]) -> str:
    """What was estimated, such as `gap(mask_low, threshold 8) − 0.5 × gap(control)`."""

    def side(selector: Any) -> str:
        if not isinstance(selector, dict):
            return number(selector)
        stated = {name: value for name, value in selector.items() if value is not None}
        metric = str(stated.pop("metric", claim["metric"]))
        where = [str(stated.pop("arm"))] if "arm" in stated else []
        where += [f"{name} {number(value)}" for name, value in stated.items()]
        return f"{metric}({', '.join(where)})" if where else metric

    left, right = [*claim.get("judged", [claim["left"]]), claim["right"]][:2]
    return side(left) if right == 0 else f"{side(left)} − {_factor(claim)}{side(right)}"


def _factor(claim: Mapping[str, Any]) -> str:
    return "" if claim["factor"] == 1 else f"{number(claim['factor'])} × "


def choice(claim: Mapping[str, Any]) -> str:
    if not claim.get("chosen"):
        return ""
    choose = claim["choose"]
    picked = ", ".join(f"{k} {number(v)}" for k, v in claim["chosen"].items() if v is not None)
    limits = " and ".join(
        f"{metric} {side} {number(value)}"
        for metric, limit in choose["subject_to"].items()
        for side, value in limit.items()
        if value is not None
    )
    among = counted(claim["chosen_among"], "setting") + (f" with {limits}" if limits else "")
    return (
        f'Picked on the stage "{choose["stage"]}": {picked}, which has the {choose["best"]} mean '
        f"{choose['metric'] or claim['left'].get('metric', claim['metric'])} "
        f"({number(claim['chosen_value'])}) of {among}."
    )


def has_interval(claim: Mapping[str, Any]) -> bool:
    """One of its ends may be open."""
    return claim["low"] is not None or claim["high"] is not None


def older_method(run: Mapping[str, Any]) -> str:
    if not run["claims"] or run["judged_by"] >= JUDGED_BY:
        return ""
    return (
        "These verdicts come from an older method, which supported false claims more often. Run "
        "the recipe again to have them judged by the present one."
    )


def multiplicity(run: Mapping[str, Any]) -> str:
    count = sum(has_interval(claim) for claim in run["claims"])
    if run["correction"] == "holm" and count:
        return (
            "Holm's correction widens the intervals, so that the chance of any wrong verdict among "
            f"the {counted(len(run['claims']), 'claim')} is at most 5%."
        )
    if run["correction"] != "none" or count < _MANY_CLAIMS:
        return ""
    return (
        f"Each verdict has up to a 5% chance of being wrong, so among {count} claims expect up to "
        f"{number(count * 0.05)} false ones. `correction: holm` in the recipe corrects for that."
    )


def expectation(claim: Mapping[str, Any]) -> str:
    return f"within ±{number(claim['margin'])}" if claim["margin"] else f"{claim['is']} 0"


def estimate(claim: Mapping[str, Any]) -> str:
    low, high = number(claim["low"]) or "−∞", number(claim["high"]) or "∞"
    said = number(claim["estimate"])
    if has_interval(claim):
        said += f" [{low}, {high}]"
    if claim.get("level", 0.95) != 0.95:
        said += f" at {100 * claim['level']:.4g}%"
    return said


def sides(claim: Mapping[str, Any]) -> str:
    """Such as `1 against 0.9`, with the digits that tell the two apart."""
    if not claim["sides"] or claim["estimate"] is None:
        return ""
    left, right = told_apart(*claim["sides"])
    return f"{left} against {_factor(claim)}{right}"


def basis(claim: Mapping[str, Any]) -> str:
    if claim["n"] is None:
        return claim["method"] or ""
    unit = claim["over"]
    named = unit in ("seed", "group", "example")
    units = counted(claim["n"], unit) if named else f"{claim['n']} values of {unit}"
    if crossed := claim.get("crossed"):
        units += f" × {counted(crossed[1], crossed[0])}"
    return f"{units} that all agree" if claim["agree"] else units
