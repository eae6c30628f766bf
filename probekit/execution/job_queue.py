"""Which job may start, and what has come of those that did. Executors only ask and tell it."""

import heapq
from collections import Counter
from collections.abc import Mapping

from probekit.execution.jobs import Job
from probekit.execution.progress import Progress
from probekit.execution.stores import Store
from probekit.stages.journal import Piece
from probekit.stages.record import Failure, Outcome, Record

_TRIES = 3


class JobQueue:
    def __init__(
        self, jobs: list[Job], store: Store, progress: Progress, stored: Mapping[str, Outcome]
    ) -> None:
        self.jobs, self._store, self._progress = jobs, store, progress
        self.outcomes: dict[str, Outcome] = {}
        self._index = {job: index for index, job in enumerate(jobs)}
        makers = {path: job for job in jobs for path in job.makes.values()}
        self._waits = {job: {makers[p] for p in job.needs.values() if p in makers} for job in jobs}
        self._stored, recorders = stored, {key: job for job in jobs for key in job.record_keys}
        for job in jobs:
            self._waits[job] |= {recorders[key] for key in _used(job) if key not in stored}
            if not job.record_keys:  # it may be a part
                for _, key in job.piece_keys:
                    self._waits[recorders[key]].add(job)
        wanted = {key for job in jobs for key in _piece_keys(job)}
        self._pieces = store.pieces(wanted) if wanted else {}
        self._followers: dict[Job, list[Job]] = {job: [] for job in jobs}
        for job, earlier in self._waits.items():
            for awaited in earlier:
                self._followers[awaited].append(job)
        self.ready = [self._index[job] for job in jobs if not self._waits[job]]
        """A heap of the numbers of the jobs that may start."""
        self.unfinished = {job: float(job.cost) for job in jobs}
        """How much of each job is left."""
        self._lost: Counter[Job] = Counter()

    def take(self) -> Job:
        job = self.jobs[heapq.heappop(self.ready)]
        sources = job.source_keys
        for key in _used(job):
            outcome = self._stored.get(key) or self.outcomes[key]
            if isinstance(outcome, Record) and key not in sources:
                outcome = Record(artifacts=outcome.artifacts)
            job.given[key] = outcome
        job.pieces = {key: self._pieces[key] for key in _piece_keys(job) if key in self._pieces}
        return job

    def advance(self, job: Job, amount: float) -> None:
        amount = min(amount, self.unfinished[job])
        self.unfinished[job] -= amount
        self._progress.advance(job, amount)

    def deliver(self, key: str, outcome: Outcome) -> None:
        self.outcomes[key] = outcome
        self._pieces.pop(key, None)
        if isinstance(outcome, Record):
            self._store.add(key, outcome)

    def keep(self, pieces: list[tuple[str, Piece]]) -> None:
        for key, piece in pieces:
            self._pieces.setdefault(key, []).append(piece)
        self._store.add_pieces(pieces)

    def finish(self, job: Job, failure: Failure | None) -> None:
        """A failure also falls on all that would have started from this job. One that only takes its
        records goes on, since it may have cells that take none of them."""
        if job not in self.unfinished:
            return
        self._progress.advance(job, self.unfinished.pop(job))
        self._store.settle()
        job.pieces = {}
        if failure:
            for key in job.record_keys:
                self.outcomes.setdefault(key, failure)
        elif job.partial:
            job.partial.unlink(missing_ok=True)
        for follower in self._followers[job]:
            resumes = not job.record_keys or {*job.makes.values()} & {*follower.needs.values()}
            if failure and resumes:
                self.finish(follower, failure)
                continue
            self._waits[follower].remove(job)
            if not self._waits[follower]:
                heapq.heappush(self.ready, self._index[follower])

    def lose(self, job: Job, how: str) -> None:
        """Its process or machine died, so it is tried again."""
        self._lost[job] += 1
        if self._lost[job] == _TRIES:
            return self.finish(job, Failure(f"{how}, {_TRIES} times. Is there enough memory?"))
        self.advance(job, self.unfinished[job] - job.cost)
        heapq.heappush(self.ready, self._index[job])


def _piece_keys(job: Job) -> set[str]:
    return {key for keys in job.piece_keys for key in keys}


def _used(job: Job) -> set[str]:
    return {key for keys in job.uses.values() for key in keys.values()}
