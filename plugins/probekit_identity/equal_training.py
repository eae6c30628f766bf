"""Whether a swap was trained as the own content was, so that the two can be compared."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import probekit as pk
from probekit_identity.judgement import listed

_LEAVE_WEIGHTS_ALONE = {"probes", "every", "eval_split", "save_weights", "keep", "batch_tokens"}


class Ending(NamedTuple):
    """Where an arm's training stood when it was measured."""

    steps: int
    loss: float
    """Of the last batch, as a mean over the seeds."""


def final_losses(
    result: pk.Result, by: str, arms: Sequence[str], where: Mapping[str, Any]
) -> dict[str, Ending]:
    """For each of the arms that was trained."""
    if "batch_loss" not in set(result.metrics["metric"]):
        return {}
    # The criteria may be measured in a later stage than the one that trains.
    rows = result.rows("batch_loss", **{key: where[key] for key in where if key != "stage"})
    endings = {}
    for arm in arms:
        last = rows[rows[by].astype(str) == arm].groupby("cell").tail(1)
        if len(last):
            endings[arm] = Ending(int(last["step"].max()), float(last["value"].mean()))
    return endings


def unlike(
    result: pk.Result, by: str, arms: Sequence[str], endings: Mapping[str, Ending]
) -> str | None:
    """Why the others of `arms` are no swaps of the first, if their training was set up otherwise."""
    own, *swaps = arms
    for swap in swaps:
        steps = [endings[arm].steps if arm in endings else 0 for arm in (own, swap)]
        if steps[0] != steps[1]:
            return f"{own} was trained for {steps[0]} steps and {swap} for {steps[1]}."
        if by == "arm":
            ours, theirs = (_training(result.run["settings"][arm]) for arm in (own, swap))
            if differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
                return (
                    f"{own} and {swap} were not trained alike: they differ in {listed(differing)}."
                )
    return None


def lagging(
    endings: Mapping[str, Ending], own: str, swaps: Sequence[str], gap: float
) -> str | None:
    """A swap that has not come as far in training may only be slower to learn."""
    for swap in swaps:
        if own in endings and endings[swap].loss > endings[own].loss + gap:
            return (
                f"{swap} falls short of {own}, but its training loss ended at "
                f"{endings[swap].loss:.2f} against {endings[own].loss:.2f}, so it may only learn "
                "more slowly. Train both until their losses agree."
            )
    return None


def _training(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"stages.{name}.{option}": value
        for name, stage in settings["stages"].items()
        if stage["use"] == "train"
        for option, value in stage.items()
        if option not in _LEAVE_WEIGHTS_ALONE
    }
