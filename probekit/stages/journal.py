"""What a measuring stage has found so far, example by example, so that it can stop and go on.

A stage goes through its examples once for each task: to write texts, or for a group of readouts.
Its unit of work is one batch of examples in one chunk of cells. The journal leaves out the units
that are done or that are another process's, and from time to time hands on the new ones as pieces.
A unit of writing is long, so the part of it that has ended can be handed on too.
The stage still sees its whole split, cuts the same batches as ever, and makes its rows only when
all units are in. So what depends on all examples comes out as in a run that went straight through.
"""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from probekit.ground.errors import ProbekitError
from probekit.ground.randomness import reseed
from probekit.stages.record import Record

TEXTS = "texts"
"""The task of generating. No probe has a say in it."""

Entries = dict[int, list[Any]]
"""By each example's index, what was found for it, as JSON-like data."""
Fires = dict[str, dict[str, int]]


class _HasRecord(Protocol):
    record: Record


M = TypeVar("M", bound=_HasRecord)
C = TypeVar("C")


@dataclass(frozen=True)
class Piece:
    """One cell's work on some examples of one task."""

    task: str
    entries: str
    """As JSON."""
    fires: Fires
    notes: list[str]
    seconds: float


@dataclass(frozen=True)
class Keeping(Generic[C]):
    """Where the pieces of some cells come from, and where they go."""

    stored: Mapping[C, list[Piece]] = field(default_factory=dict)
    keep: Callable[[list[tuple[C, Piece]]], object] | None = None
    period: float = 0
    """The seconds from one call of `keep` to the next."""
    part: int = 0
    parts: int = 1
    """This process takes every `parts`th batch, from the number `part` on."""


@dataclass
class _Unsent:
    entries: Entries = field(default_factory=dict)
    fires: Fires = field(default_factory=dict)
    seconds: float = 0


class Journal(Generic[M]):
    def __init__(
        self,
        members: Sequence[M],
        keeping: Keeping[M] | None = None,
        *,
        seed: Sequence[object] = (),
        notes: Sequence[str] = (),
        stateful: Callable[[], bool] = lambda: False,
        advance: Callable[[float], object] = lambda _: None,
    ) -> None:
        """`notes` grows as the stage runs. `stateful` tells whether the model has changed itself.
        From then on an example's result depends on the earlier ones, and nothing is handed on."""
        self._members, self._keeping = members, keeping or Keeping()
        self._seed, self._notes, self._stateful, self._advance = seed, notes, stateful, advance
        self._keep = self._keeping.keep
        self.parts = self._keeping.parts
        """Among how many processes the batches are divided."""
        self.whole = self.parts == 1
        """Whether this process is to make the stage's rows."""
        self.resumed = False
        """Whether it has drawn on stored pieces."""
        self._task, self._units = "", 0
        self._done: dict[M, Entries] = {}
        self._open: dict[M, Entries] = {}
        self._counted: dict[M, Fires] = {}
        """Each open cell's counts, as far as they are in a piece or in `_unsent`."""
        self._unsent: dict[tuple[M, str], _Unsent] = {}
        self._sent_at = self._asked_at = self._unit_began = time.monotonic()
        self._tasks = 0

    def batches(self, task: str, batches: Iterable[list[int]], worth: float) -> Iterator[list[int]]:
        """Begin a task, and yield what is left of each batch's indices. An example is `worth` so
        much of a cell's progress."""
        self._task, self._tasks = task, self._tasks + 1
        self._done = {member: self._take_up(member) for member in self._members}
        common = set.intersection(*map(set, self._done.values()))
        for number, planned in enumerate(batches):
            if number % self.parts != self._keeping.part:
                continue
            indices = [index for index in planned if index not in common]
            if skipped := len(planned) - len(indices):
                self._advance(worth * len(self._members) * skipped)
            if indices:
                self._unit_began = time.monotonic()
                if number or self._tasks > 1:
                    self._reseed(indices[0])
                yield indices
        if task == TEXTS:
            self.hand_on()

    def chunks(self, indices: Sequence[int], chunks: Iterable[Sequence[M]]) -> Iterator[list[M]]:
        """The cells that lack some of these examples. `add` a chunk's entries before taking the next."""
        for number, planned in enumerate(chunks):
            chunk = [m for m in planned if any(i not in self._done[m] for i in indices)]
            if not chunk:
                continue
            if number:
                self._reseed(indices[0], number)
            self._open = {member: {index: [] for index in indices} for member in chunk}
            self._counted = {m: _summed(m.record.fires) for m in chunk} if self._keep else {}
            yield chunk
            self._close_unit()

    def has(self, member: M, index: int) -> bool:
        return index in self._done[member]

    def add(self, member: M, index: int, entry: Any) -> None:
        self._open[member][index].append(entry)

    def is_due(self) -> bool:
        """Whether to call `hand_on_early` now. It is true at most once a period."""
        now = time.monotonic()
        if not self._keep or now - max(self._sent_at, self._asked_at) < self._keeping.period:
            return False
        self._asked_at = now
        return (
            not self._stateful()
        )  # an attached intervention may be the cause, so this is not final

    def hand_on_early(self, pending: Mapping[M, Fires]) -> None:
        """In the middle of a unit, hand on the examples that have an entry. `pending` has the counts
        that are not yet in each cell's record."""
        for member, entries in self._open.items():
            ended = {index: found for index, found in entries.items() if found}
            self._take(member, ended, pending[member])
        self.hand_on()
        self._unit_began = time.monotonic()

    def entries(self, member: M) -> Iterator[tuple[int, Any]]:
        """Those of the latest task, in the examples' order, each after its example's index."""
        done = self._done[member]
        return ((index, entry) for index in sorted(done) for entry in done[index])

    def hand_on(self) -> None:
        """Turn the units that have ended since the last time into pieces."""
        if self._keep and self._unsent and self._stateful():
            self._keep = None
            if not self.whole:
                raise ProbekitError("A model that changes as it runs cannot be measured in parts.")
        if self._keep and self._unsent:
            notes = list(self._notes)
            pieces = [
                (member, Piece(task, json.dumps(work.entries), work.fires, notes, work.seconds))
                for (member, task), work in self._unsent.items()
            ]
            for member, piece in pieces:  # for the next attempt, if this one fails
                self._keeping.stored[member].append(piece)
            self._keep(pieces)
        self._unsent, self._sent_at = {}, time.monotonic()

    def _take_up(self, member: M) -> Entries:
        done: Entries = {}
        for piece in self._keeping.stored.get(member, ()):
            if piece.task != self._task:
                continue
            entries = {int(index): found for index, found in json.loads(piece.entries).items()}
            if done.keys().isdisjoint(entries):  # else the same work was done twice
                done |= entries
                self.resumed = True
                member.record.seconds += piece.seconds
                member.record.notes += [n for n in piece.notes if n not in member.record.notes]
                for name, fires in piece.fires.items():
                    member.record.count(name, fires)
        return done

    def _reseed(self, *unit: int) -> None:
        """What draws from the global generators must draw the same whichever units came before."""
        if self._seed:
            reseed(*self._seed, self._task, *unit)

    def _close_unit(self) -> None:
        self._units += 1
        for member, entries in self._open.items():
            self._take(member, entries, {})
        due = time.monotonic() - self._sent_at >= self._keeping.period
        # A part that is of no use should find that out at once.
        if due or (self._units == 1 and not self.whole):
            self.hand_on()
        self._unit_began = time.monotonic()

    def _take(self, member: M, entries: Entries, pending: Fires) -> None:
        """These are done. The firings and the time since the last ones go with them."""
        new = {index: found for index, found in entries.items() if not self.has(member, index)}
        self._done[member] |= new
        if not self._keep:
            return
        work = self._unsent.setdefault((member, self._task), _Unsent())
        work.entries |= new
        work.seconds += (time.monotonic() - self._unit_began) / len(self._open)
        before, self._counted[member] = self._counted[member], _summed(member.record.fires, pending)
        for name, sites in self._counted[member].items():
            total = work.fires.setdefault(name, {})
            for site, count in sites.items():
                total[site] = total.get(site, 0) + count - before.get(name, {}).get(site, 0)


def _summed(*counts: Fires) -> Fires:
    total = Record()
    for fires in counts:
        for name, sites in fires.items():
            total.count(name, sites)
    return total.fires
