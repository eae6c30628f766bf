"""Passes over any choice of rows, where a row is one input under one cell's interventions."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from probekit.data.splits import Split
from probekit.ground.errors import InputError
from probekit.hooks.call import Donors
from probekit.hooks.rules import EditRule, Rule
from probekit.hooks.scope import Scope
from probekit.hooks.states import States
from probekit.runner import passes
from probekit.runner.budget import LOGITS_A_TOKEN
from probekit.runner.foreign import foreign_code
from probekit.runner.runner import Runner
from probekit.runner.twins import sparing_twins
from probekit.tokens.feed import Feed, continuing
from probekit.tokens.mirrors import sent
from probekit.tokens.positions import Position

CACHED_A_TOKEN = 4
"""A cache may hold this many tokens for each that a pass may take in."""
Cells = Sequence[Sequence[Scope]]
NO_GOING_ON = (
    "A model with an encoder cannot go on after its outputs. To have it read them as new prompts, "
    "give the data `text: output`."
)


class Row(NamedTuple):
    input: int
    cell: int = 0


@dataclass(eq=False)
class Sheet:
    """The inputs, the cells that read them, and what is attached for those."""

    runner: Runner
    inputs: Split | Sequence[Any]
    keywords: Mapping[str, Any]
    cells: Cells = ()
    """Each cell's open scopes. Without any, whatever is attached acts on every row."""
    place: tuple[Sequence[int], int] | None = None
    """Which of the caller's inputs these are, and how many there were. Default: they are all."""
    weight: float = 1
    """Under these interventions a token takes so many times its usual memory."""

    def __post_init__(self) -> None:
        runner = self.runner
        texts = runner.encoder.prompts(self.inputs)
        if (prompts := texts or runner.openings(self.inputs)) is None:
            raise InputError("Only a model that reads tokens can generate.")
        self.prompts, self.reads_tokens = prompts, texts is not None
        outputs = self.inputs.generated_ids() if isinstance(self.inputs, Split) else None
        if outputs and runner.adapter.decoder_start is not None:
            raise InputError(NO_GOING_ON)
        self._earlier = list(map(len, outputs)) if outputs else [0] * len(prompts)
        """How many tokens at the end of each of `prompts` are an earlier stage's output."""
        self._head = passes.private_head(runner)
        self._chosen: dict[Hashable, Tensor] = {}

    @property
    def budget(self) -> int:
        """The most tokens in a pass."""
        return max(1, int(self.runner.budget.tokens() / self.weight))

    def note(self, rows: int, tokens: float) -> None:
        """Tell the runner's budget of the next pass."""
        self.runner.budget.note(rows, tokens * self.weight)

    @cached_property
    def logits_cost(self) -> float:
        """How many tokens one vector of logits counts for."""
        tables = (m.num_embeddings for m in self.runner.modules() if isinstance(m, nn.Embedding))
        return (self.runner.adapter.vocabulary or max(tables, default=0)) / LOGITS_A_TOKEN

    @property
    def token_cost(self) -> float:
        """More than 1 where the model cannot be kept from computing every token's logits."""
        return 1 if self._head else max(1, self.logits_cost)

    @cached_property
    def fixed(self) -> bool:
        """Whether a batch must keep its rows, because others' code or a keyword may count on them."""
        values = {**self.runner.inputs, **self.keywords}.values()
        if not all(isinstance(value, str | int | float | None) for value in values):
            return True
        return foreign_code(self.runner) is not None

    @property
    def captured(self) -> bool:
        return any(scope.sites and not scope.intervenes for scope in self.runner.manager.scopes())

    def reads_in_parts(self, new_tokens: int = 0) -> bool:
        """Whether a `PromptReader` may read these prompts, with so many tokens to follow."""
        runner, adapter = self.runner, self.runner.adapter
        if self.keywords or runner.inputs or runner.manager.reads_inputs or self.captured:
            return False
        if "past_key_values" not in adapter.arguments or self.fixed or adapter.batch_mates_matter:
            return False
        longest = max(map(len, self.prompts))
        if not adapter.pads(longest + new_tokens) or runner.caching.windows is None:
            return False
        # All of one prompt may be read after as many slots as another has cached.
        return runner.caching.ignores_slots(longest + max(longest, new_tokens))

    @property
    def prefix_length(self) -> int:
        prefix = self.runner.manager.prefix()
        return prefix.length if prefix else 0

    def pads_left(self, length: int) -> bool:
        """Whether prompts of different lengths may start together, and grow to `length`."""
        runner, width = self.runner, self.prefix_length + length
        if not runner.decodes_padded(length) or not runner.adapter.pads(width):
            return False
        return runner.caching.ignores_slots(width, may_try=not self.fixed)

    # What the interventions do to the prompts

    def _rules(self, cell: int) -> list[Rule]:
        return self._rules_by_cell.get(cell if self.cells else None, [])

    @cached_property
    def _rules_by_cell(self) -> dict[int | None, list[Rule]]:
        cells = {scope: cell for cell, scopes in enumerate(self.cells) for scope in scopes}
        found: dict[int | None, list[Rule]] = {}
        for rule in self.runner.manager.rules():
            found.setdefault(cells.get(rule.scope), []).append(rule)
        return found

    def pass_over_prompts(self, cell: int) -> bool:
        """Whether a cell acts only on generated tokens. If so, its edits count as having let the
        prompts pass, so that another cell may read them."""
        if self.runner.manager.reads_inputs or any(self._earlier):
            return False
        rules = self._rules(cell)
        edits = [rule for rule in rules if isinstance(rule, EditRule) and not rule.writes_state]
        if len(edits) < len(rules) or any(tuple(e.positions) != ("generated",) for e in edits):
            return False
        for edit in edits:
            edit.skipped = True
        return True

    def edited_tokens(self, cell: int) -> list[Tensor] | None:
        """`[input, token]` for each choice of positions at which a cell edits the prompts. None if
        one of its functions must be given each row's whole prompt."""
        edited: dict[Hashable, Tensor] = {}
        idle: list[EditRule] = []
        for rule in self._rules(cell):
            if not isinstance(rule, EditRule) or rule.writes_state:
                return None
            if not (chosen := self._select(tuple(rule.positions))).any():
                idle.append(rule)
            elif rule.tokenwise and rule.site.known and not rule.site.pattern:
                edited[tuple(rule.positions)] = chosen
            else:
                return None
        for rule in idle:
            rule.skipped = True
        return list(edited.values())

    def _select(self, positions: tuple[Position, ...]) -> Tensor:
        if positions not in self._chosen:
            self._chosen[positions] = replace(self._all.text, growing=True).select(positions)
        return self._chosen[positions]

    @cached_property
    def _all(self) -> Feed:
        return self.runner.encoder.feed(self.inputs, torch.device("cpu"))

    @property
    def _fill(self) -> int:
        encoder = self.runner.encoder
        return 0 if encoder.tokenizer is None else encoder.codec.pad or 0

    # Feeds and passes

    def whole_prompts(self, rows: Sequence[Row]) -> Feed:
        """Padded on the left."""
        wanted = [row.input for row in rows]
        distinct = {index: number for number, index in enumerate(dict.fromkeys(wanted))}
        if isinstance(self.inputs, Split):
            feed = self.runner.feed(self.inputs.take(distinct), left=True)
        else:
            feed = self.runner.feed([self.inputs[index] for index in distinct], left=True)
        if len(distinct) < len(wanted):
            feed = feed.take(torch.tensor([distinct[index] for index in wanted]))
        assert feed.main is not None
        main = replace(feed.main, growing=True)
        return replace(feed, main=main, place=self._place(wanted), by_row=True)

    def continuing(
        self, rows: Sequence[Row], sequences: Sequence[Sequence[int]], cached: Sequence[int]
    ) -> Feed:
        """Each row's sequence so far, of which so many tokens are in a `KeyValues`."""
        wanted, device = [row.input for row in rows], self.runner.device
        lengths = [len(self.prompts[index]) - self._earlier[index] for index in wanted]
        tokens = continuing(sequences, cached, lengths, self._fill, device)
        [origin] = sent([torch.tensor(wanted)], device)
        main = replace(tokens, growing=True, spans=self._all.text.spans, origin=origin)
        examples = self.inputs.take(wanted) if isinstance(self.inputs, Split) else None
        return Feed(main, examples=examples, place=self._place(wanted), by_row=True)

    def _place(self, wanted: list[int]) -> tuple[Sequence[int], int]:
        indices, total = self.place or (range(len(self.inputs)), len(self.inputs))
        return [indices[index] for index in wanted], total

    def logits(
        self,
        rows: Sequence[Row],
        feed: Feed,
        cache: dict[str, Any] | None,
        donors: Donors,
        states: States,
        slots: Tensor | None = None,
        of_prompts: bool = False,
    ) -> tuple[Tensor, Any]:
        """`[row, vocabulary]` at each row's slot, by default the last, and the model's whole output.
        The rows of one cell must lie together."""
        self.seat(rows)
        assert feed.main is not None
        if slots is None:
            slots = torch.full_like(feed.main.prompt, feed.main.width - 1)
        spares = of_prompts and len(rows) > 1 and not self.fixed
        with sparing_twins(self.runner, feed, self.keywords) if spares else nullcontext():
            logits, output = passes.logits_at(
                self.runner,
                self._head,
                feed,
                self.keywords,
                slots[:, None],
                cache=cache,
                donors=donors,
                states=states,
            )
        return logits[:, 0], output

    def seat(self, rows: Sequence[Row]) -> None:
        """Tell each cell's interventions which of these rows are theirs."""
        seats, start = {}, 0
        for cell, own in groupby(rows, lambda row: row.cell):
            seats[cell] = slice(start, start + len(list(own)))
            start = seats[cell].stop
        for cell, scopes in enumerate(self.cells):
            for scope in scopes:
                scope.rows = seats.get(cell, no_rows(cell))


def no_rows(cell: int) -> slice:
    """The rows of a cell that has none in a pass. No other cell's are equal to them."""
    return slice(cell, cell)
