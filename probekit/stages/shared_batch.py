"""Cells that pass through the model together, each with rows of its own in one batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from probekit.components.cell import Cell
from probekit.data.splits import Split
from probekit.encoding.answers import Answers
from probekit.ground.errors import Unshareable
from probekit.model import runner_of
from probekit.runner.batching import batches
from probekit.runner.building import BuiltIntervention
from probekit.runner.sharing import PassCache, Sharing
from probekit.stages.journal import Journal
from probekit.stages.record import Record
from probekit.tokens.feed import Feed
from probekit.tokens.sites import Site

Advance = Callable[[float], object]
"""Is told how much more work is done, in cells or steps."""

# The unedited pass is kept whole while a batch of examples is worked on, so with many cells the
# examples get only this part of the token budget, and the cells fill the rest.
_PARTS = 8


@dataclass(eq=False)
class Member:
    """One cell's place in a batch: its interventions, and the record that its rows go into."""

    bound: Sequence[BuiltIntervention] = ()
    record: Record = field(default_factory=Record)
    sites: Sequence[Site] = ()
    seed: int | None = None
    """Its own, where cells of several seeds are measured together."""

    def cell(self, common: Cell) -> Cell:
        return common if self.seed is None else replace(common, seed=self.seed)

    @contextmanager
    def attached(self, cell: Cell, rows: slice | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            scopes = [
                bound.attach(runner_of(cell.model), stack, stage=cell.stage, rows=rows)
                for bound in self.bound
            ]
            yield
            for scope in scopes:
                scope.require_heeded()
                self.record.count(scope.name, scope.counts())

    def why_alone(self, cell: Cell) -> str | None:
        """None if it only edits sites. Finding that out also finds the sites."""
        try:
            with ExitStack() as stack:
                scopes = [b.attach(runner_of(cell.model), stack, rows=slice(0)) for b in self.bound]
        except Unshareable as reason:
            return str(reason)
        for bound, scope in zip(self.bound, scopes, strict=True):
            if bound.adds_module or scope.structural:
                return f"{scope.name} adds a part to the model"
        self.sites = [site for scope in scopes for site in scope.sites]
        return None


class Batch:
    """A cell that is alone runs the plain way, with its interventions on every row."""

    def __init__(
        self, cell: Cell, members: Sequence[Member], tokens: int, advance: Advance = lambda _: None
    ) -> None:
        self._cell, self._tokens, self._advance = cell, tokens, advance
        items = [bound.item for member in members for bound in member.bound]
        self._heaviest = max((item.memory_per_token for item in items), default=1)
        self._shared = len(members) > 1
        self.members = list(members)
        self.journal = Journal(self.members)
        """Holds what is found. A job puts one in its place that stores it."""
        if cell.has_model:
            sites = list({site.name: site for member in members for site in member.sites}.values())
            # Shortcuts that were found by trial hold for the call that was tried.
            as_tried = runner_of(cell.model).holds_under(cell.inputs)
            self.sharing = Sharing(runner_of(cell.model), sites, len(members) > 2 and as_tried)
            self.joins = {member: self.sharing.first_block(member.sites) for member in members}
            self.members.sort(key=self.joins.__getitem__)

    def cut(
        self,
        examples: Split,
        weight: float,
        extra: int,
        targets: Sequence[str | Answers] = (),
    ) -> Iterator[list[int]]:
        """The indices of each batch. A token costs `weight`, and each row `extra` more. The answers
        in `targets` follow the prompts."""
        weight *= max(self._heaviest, min(len(self.members), _PARTS))
        runner = runner_of(self._cell.model)
        return batches(runner, examples, self._tokens, extra, weight, targets)

    def baseline(self, feed: Feed, observed: Sequence[Site] = ()) -> PassCache | None:
        """The unedited pass, not yet recorded, if enough cells would draw on it."""
        if self._shared and feed.values is not None:
            raise Unshareable("the model reads no tokens")
        return self.sharing.unedited_pass(feed, observed) if len(self.members) > 2 else None

    def chunks(self, feed: Feed, weight: float = 1, extra: int = 0) -> Iterator[list[Member]]:
        """As many cells at a time as the token budget holds."""
        width = sum(tokens.mask.shape[1] for tokens in feed.streams.values()) or 1
        budget = runner_of(self._cell.model).budget
        cost = self._heaviest * weight * len(feed) * (width + extra)
        most = max(1, int(budget.tokens(self._tokens) / cost))
        count = -(-len(self.members) // most)
        size = -(-len(self.members) // count)
        for start in range(0, len(self.members), size):
            budget.note(size * len(feed), size * cost)
            yield self.members[start : start + size]

    @contextmanager
    def attached(self, chunk: Sequence[Member], feed: Feed) -> Iterator[Feed]:
        """Give each cell its rows, and yield the feed that has them all."""
        size = len(feed)
        with ExitStack() as stack:
            for index, member in enumerate(chunk):
                rows = slice(index * size, (index + 1) * size) if self._shared else None
                stack.enter_context(member.attached(self._cell, rows))
            yield feed.repeat(len(chunk)) if len(chunk) > 1 else feed

    def done_rows(self, rows: float) -> None:
        """A row is one cell's work on one example."""
        self._advance(rows / len(self._cell.examples))

    def done(self, chunk: Sequence[Member], feed: Feed, rounds: int = 1) -> None:
        self._advance(len(chunk) * len(feed) / len(self._cell.examples) / rounds)
