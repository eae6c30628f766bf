"""A bar for each stage, with the time left."""

from collections import defaultdict
from collections.abc import Sequence

from probekit.execution.jobs import Job
from probekit.ground.bars import Bars, Task


class Progress:
    def __init__(self, jobs: Sequence[Job], shown: bool | None) -> None:
        """`shown` is as in `Bars`."""
        totals: dict[Task, float] = defaultdict(float)
        for job in jobs:
            totals[job.stage, job.counts] += job.cost
        self._bars = Bars({task: round(total) for task, total in totals.items()}, shown)

    def close(self) -> None:
        self._bars.close()

    def advance(self, job: Job, amount: float) -> None:
        self._bars.advance((job.stage, job.counts), amount)
