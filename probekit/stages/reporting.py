"""The metrics that interventions report: numbers in their state, one for each example."""

from collections.abc import Mapping

from probekit.components.cell import Cell
from probekit.ground.errors import InputError, suggest
from probekit.ground.randomness import seeded
from probekit.model import runner_of
from probekit.runner.reports import Numbers, numbers_after
from probekit.stages.shared_batch import Batch, Member


def reports(member: Member) -> bool:
    return any(bound.item.state_metrics for bound in member.bound)


def after_prompts(cell: Cell, member: Member, tokens: int) -> dict[int, Numbers]:
    """By each example's index, the state after a forward pass over its own input.

    The probes' passes cannot serve, because they may read other texts, or answers too.
    """
    runner, numbers = runner_of(cell.model), dict[int, Numbers]()
    with seeded(cell.seed, cell.stage), runner.leaving_no_trace(), member.attached(cell):
        for indices in Batch(cell, [member], tokens).cut(cell.examples, 1, 0):
            feed = cell.model.feed(cell.examples.take(indices))
            feed.place = indices, len(cell.examples)
            numbers.update(zip(indices, numbers_after(runner, feed, cell.inputs), strict=True))
    return numbers


def record_state(cell: Cell, member: Member, numbers: Mapping[int, Numbers]) -> None:
    """`numbers` come by each example's index."""
    for bound in member.bound:
        for metric in bound.item.state_metrics:
            for index, example in enumerate(cell.examples):
                own = numbers[index].get(bound.name, {})
                if metric not in own:
                    raise InputError(
                        f'{bound.name} lists "{metric}" in `state_metrics`, so its state must hold '
                        f"one number for each sequence under that name. {suggest(metric, own)}"
                    )
                row = {"metric": metric, "value": own[metric], "example": example["id"]}
                member.record.report(bound.name, row)
