"""Cells that pass through the model together, each with rows of its own in one batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from probekit.components.probes import Cell
from probekit.data.splits import Split
from probekit.hooks.frame import Donors
from probekit.hooks.rules import Unshareable
from probekit.hooks.sites import Site
from probekit.models import passes
from probekit.models.binding import Bound
from probekit.models.feed import Feed
from probekit.models.sharing import Baseline, block_finder
from probekit.stages.record import Record

# The unedited pass is kept whole while a batch of examples is worked on, so with many cells the
# examples get only this part of the token budget, and the cells fill the rest.
_PARTS = 8


@dataclass(eq=False)
class Member:
    bound: Sequence[Bound] = ()
    record: Record = field(default_factory=Record)
    sites: Sequence[Site] = ()

    @contextmanager
    def attached(self, cell: Cell, rows: slice | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            scopes = [b.attach(cell.model, stack, stage=cell.stage, rows=rows) for b in self.bound]
            yield
            for hooks in scopes:
                self.record.count(hooks)

    def can_share(self, cell: Cell) -> bool:
        """Whether it only edits sites. Finding that out also finds the sites."""
        try:
            with ExitStack() as stack:
                scopes = [b.attach(cell.model, stack, rows=slice(0)) for b in self.bound]
        except Unshareable:
            return False
        self.sites = [rule.site for hooks in scopes for rule in hooks._rules]
        return not any(bound.adds_module for bound in self.bound)


class Batch:
    """One member alone runs the plain way, with its interventions on every row."""

    def __init__(
        self,
        cell: Cell,
        members: Sequence[Member],
        tokens: int,
        advance: Callable[[float], object] = lambda cells: None,
    ) -> None:
        self.cell, self.tokens, self.advance = cell, tokens, advance
        self.shared = len(members) > 1
        self.sites = list({site.name: site for m in members for site in m.sites}.values())
        self.members, self._joins = list(members), {}
        if self.shared:
            first_block = block_finder(cell.model)
            self._joins = {member: first_block(member.sites) for member in members}
            self.members.sort(key=self._joins.__getitem__)

    def examples(
        self, weight: float = 1, extra: int = 0, same_length: bool = False
    ) -> Iterator[tuple[list[int], Split]]:
        """Batches of examples. A token costs `weight`, and each row `extra` more."""
        model, examples = self.cell.model, self.cell.examples
        tokens = int(self.tokens / weight / min(len(self.members), _PARTS))
        for indices in passes.batches(model, examples, tokens, same_length, extra):
            yield indices, examples.take(indices)

    def baseline(self, feed: Feed, observed: Sequence[Site] = ()) -> Baseline | None:
        """The unedited pass, not yet recorded, if enough cells would draw on it."""
        if self.shared and feed.main is None:
            raise Unshareable("The model reads no tokens.")
        worth_it = len(self.members) > 2
        return Baseline(self.cell.model, feed, [*self.sites, *observed]) if worth_it else None

    def donors(self) -> Donors:
        return Donors(self.sites)

    def chunks(self, feed: Feed, weight: float = 1, extra: int = 0) -> Iterator[list[Member]]:
        """As many members at a time as the token budget holds."""
        width = sum(tokens.mask.shape[1] for tokens in feed.streams.values()) or 1
        most = max(1, int(self.tokens / weight / len(feed) / (width + extra)))
        count = -(-len(self.members) // most)
        size = -(-len(self.members) // count)
        for start in range(0, len(self.members), size):
            yield self.members[start : start + size]

    def joins(self, chunk: Sequence[Member]) -> list[int]:
        return [self._joins[member] for member in chunk]

    @contextmanager
    def attached(self, chunk: Sequence[Member], feed: Feed) -> Iterator[Feed]:
        """Give each member its rows, and yield the feed that has them all."""
        size = len(feed)
        with ExitStack() as stack:
            for index, member in enumerate(chunk):
                rows = slice(index * size, (index + 1) * size) if self.shared else None
                stack.enter_context(member.attached(self.cell, rows))
            yield feed.repeat(len(chunk)) if len(chunk) > 1 else feed

    def done(self, chunk: Sequence[Member], feed: Feed, rounds: int = 1) -> None:
        self.advance(len(chunk) * len(feed) / len(self.cell.examples) / rounds)
