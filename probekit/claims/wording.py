"""Numbers and claims in words, the same in the page and in the terminal."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

JUDGED_BY = 2
"""The version of the method for verdicts. Raise it when the same rows may get another verdict."""
_MANY_CLAIMS = 5
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: object) -> str:
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def number(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if not isinstance(value, int | float):
        return str(value)
    whole = abs(value) < 1e15 and (value == int(value) or abs(value) >= 1000)
    return f"{round(value):,}" if whole else f"{value:.4g}" if abs(value) >= 1 else f"{value:.3g}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def piece(text: str) -> str:
    """A token with its white space showing."""
    return printable(text).replace(" ", "·").replace("\n", "\\n").replace("\t", "\\t")


def fed_lines(views: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if views:
        yield "What is fed: a bar parts tokens, · is a space, and «a token» is edited."
    for view in views:
        yield f"Stage {view['stage']}, cell {view['cell']}:"
        for example in view["examples"]:
            shown = (
                f"({t['text']})"
                if t.get("gap")
                else f"«{piece(t['text'])}»"
                if t["edits"]
                else piece(t["text"])
                for t in example["tokens"]
            )
            yield f"  {example['example']}: {'|'.join(shown)}"
            for column, answers in example["answers"].items():
                yield f"     {column}: {' or '.join('|'.join(map(piece, each)) for each in answers)}"


def contrast(claim: Mapping[str, Any]) -> str:
    """What was estimated, such as `gap(mask_low, threshold 8) − 0.5 × gap(control)`."""

    def side(selector: Any) -> str:
        if not isinstance(selector, dict):
            return number(selector)
        named = (
            str(v) if k == "arm" else f"{k} {number(v)}"
            for k, v in sorted(selector.items(), key=lambda each: each[0] != "arm")
            if k != "metric" and v is not None
        )
        where = ", ".join(named)
        return str(selector.get("metric", claim["metric"])) + (f"({where})" if where else "")

    factor = "" if claim["factor"] == 1 else f"{number(claim['factor'])} × "
    left, right = [*claim.get("judged", [claim["left"]]), claim["right"]][:2]
    return side(left) + ("" if right == 0 else f" − {factor}{side(right)}")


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
    return (
        f'Picked on the stage "{choose["stage"]}": {picked}, which has the {choose["best"]} mean '
        f"{choose['metric'] or claim['left'].get('metric', claim['metric'])} "
        f"({number(claim['chosen_value'])}) of {counted(claim['chosen_among'], 'setting')}"
        f"{limits and f' with {limits}'}."
    )


def has_interval(claim: Mapping[str, Any]) -> bool:
    """One of its ends may be open."""
    return claim["low"] is not None or claim["high"] is not None


def older_method(run: Mapping[str, Any]) -> str:
    if not run["claims"] or run.get("judged_by", 1) >= JUDGED_BY:
        return ""
    return (
        "These verdicts come from an older method, which supported false claims more often. Run "
        "the recipe again to have them judged by the present one."
    )


def multiplicity(run: Mapping[str, Any]) -> str:
    count = sum(has_interval(claim) for claim in run["claims"])
    if run.get("correction") == "holm" and count:
        return (
            "Holm's correction widens the intervals, so that the chance of any wrong verdict among "
            f"the {counted(len(run['claims']), 'claim')} is at most 5%."
        )
    if run.get("correction") != "none" or count < _MANY_CLAIMS:
        return ""
    return (
        f"Each verdict has up to a 5% chance of being wrong, so among {count} claims expect up to "
        f"{number(count * 0.05)} false ones. `correction: holm` in the recipe corrects for that."
    )


def expectation(claim: Mapping[str, Any]) -> str:
    return f"within ±{number(claim['margin'])}" if claim["margin"] else f"{claim['is']} 0"


def estimate(claim: Mapping[str, Any]) -> str:
    low, high = number(claim["low"]) or "−∞", number(claim["high"]) or "∞"
    bounds = f" [{low}, {high}]" if has_interval(claim) else ""
    level = claim.get("level", 0.95)
    return number(claim["estimate"]) + bounds + f" at {100 * level:.4g}%" * (level != 0.95)


def sides(claim: Mapping[str, Any]) -> str:
    """Such as `1 against 0.9`, with the digits that tell the two apart."""
    if not claim.get("sides") or claim["estimate"] is None:
        return ""
    left, right = claim["sides"]
    shown = [number(left), number(right)]
    if left and 1e-6 < (gap := abs(1 - right / left)) < 0.01:
        shown = [f"{each:.{2 - math.floor(math.log10(gap))}g}" for each in (left, right)]
    factor = "" if claim["factor"] == 1 else f"{number(claim['factor'])} × "
    return f"{shown[0]} against {factor}{shown[1]}"


def listed(words: Sequence[str], most: int = 8) -> str:
    words = [*words[: most - 1], f"{len(words) - most + 1} more"] if len(words) > most else words
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def basis(claim: Mapping[str, Any]) -> str:
    if claim["n"] is None:
        return claim["method"] or ""
    unit = claim["over"]
    named = unit in ("seed", "group", "example")
    units = counted(claim["n"], unit) if named else f"{claim['n']} values of {unit}"
    if crossed := claim.get("crossed"):
        units += f" × {counted(crossed[1], crossed[0])}"
    agree = claim.get("agree", claim["low"] is not None and claim["low"] == claim["high"])
    return units + " that all agree" * agree
