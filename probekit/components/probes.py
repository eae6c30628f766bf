"""Probes: what is measured in one cell."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor

from probekit.claims.scales import Scale
from probekit.components.cell import Cell
from probekit.components.picking import TakesSites
from probekit.data.splits import Split
from probekit.encoding.answers import Answers
from probekit.ground.options import Component
from probekit.ground.patterns import not_added
from probekit.model import Model
from probekit.report.findings import Finding
from probekit.results.artifacts import Artifact
from probekit.tokens.positions import Position, is_named

Row = Mapping[str, Any]
"""`metric` and `value`; optionally `example`, `group`, `low`, `high` and columns of its own."""


class Probe(TakesSites):
    """Implement `measure`. It runs in eval mode without gradients."""

    metrics: ClassVar[tuple[str, ...] | None] = None
    """The metrics that it may yield. If given, a claim's typo is caught before the run."""
    metric_scales: ClassVar[Mapping[str, Scale]] = {}
    """What its metrics can be, such as `{"share": pk.Scale(0, 1)}`, for the intervals of claims. One
    whose values are all True or False needs none."""
    metric_definitions: ClassVar[Mapping[str, str]] = {}
    """What each metric means, in a sentence or two. A report gives it wherever it shows the metric."""
    columns: ClassVar[tuple[str, ...]] = ()
    """Its own columns. If given, a clash with an axis is caught before the run."""
    makes: ClassVar[tuple[str, ...] | None] = None
    """The artifacts that it yields. If given, a typo in a `from` is caught before the run."""
    writes_files: ClassVar[bool] = False
    """It calls `cell.new_folder()`, so the run needs a result folder on this machine."""
    pictured: ClassVar[tuple[str, ...]] = ()
    """The metrics that its `draw` shows. The default charts leave them out."""

    name: Annotated[str, Field(min_length=1)] | None = None
    """Where two probes of a stage yield one metric, the column `probe` tells them apart by this.
    Default: its `use`, then `_2` for a repeat. It also renames the probe's artifact."""

    def measure(self, cell: Cell) -> Iterable[Row | Artifact | Finding]:
        """Yield rows, and perhaps artifacts, or findings for the report.

        Leave out what is undefined: NaN fails the cell.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement measure(cell).")

    def draw(self, rows: Any, result: Any) -> Iterable[Finding]:
        """Its picture, from the DataFrame of its `pictured` rows in all cells of a stage. It is
        called only when the result is shown or stored, and without the model."""
        raise NotImplementedError(f"{type(self).__name__} must implement draw(rows, result).")

    def companions(self) -> Sequence[Mapping[str, Any]]:
        """Probes, written as in a recipe, that `pk.measure` adds to show what this one reads."""
        return ()

    def check(self, cell: Cell) -> None:
        """Raise `InputError` for what is bound to fail. `cell.model` may have no weights yet."""

    def check_attached(self, cell: Cell) -> None:
        """As `check`, at the start of the stage, with the interventions of its last step attached."""

    @property
    def fits_artifact(self) -> bool:
        """Whether it fits what it `makes` to the examples. Then it reads the split `train`,
        unless its stage names another."""
        return bool(self.makes) and not self.writes_files

    @property
    def calls_api(self) -> bool:
        """Whether it sends texts to a server. Then a run needs `--allow-api`."""
        return False

    def count_calls(self, cell: Cell) -> int:
        """The most calls that it makes to that server for one cell, which lacks its model."""
        return len(cell.examples)

    def fitted_on(self, cell: Cell) -> Sequence[Split]:
        """The examples that its artifact is made from. No claim that uses it is judged on them."""
        return [cell.examples] if cell.data.splits else []


@dataclass(frozen=True)
class Request:
    """What a `Readout` needs of a forward pass."""

    positions: tuple[Position, ...] = (-1,)
    """Where the logits and activations are read. Default: at the prompt's last token."""
    token: int | None = None
    """Read wherever this token stands, in place of `positions`."""
    target: str | Answers | None = None
    """A column of answers that are fed after the prompts, as `generated` tokens."""
    sites: tuple[str, ...] = ()
    """The sites whose activations it reads."""
    baseline: bool | Literal["start"] = False
    """It also reads the logits of the unedited model; with `start`, before any training."""
    text: str | None = None
    """A column that is read in place of each example's own input."""
    predicted: bool = False
    """Read one token earlier, where the tokens at `positions` are predicted."""


@dataclass(frozen=True)
class Reading:
    """One cell's part of a pass, at the n requested positions."""

    model: Model
    examples: Split
    """The batch: one example for each row of the tensors."""
    logits: Tensor
    """Float32 `[batch, n, vocabulary]`, or `[batch, n, k]` for the readout's `candidates`."""
    valid: Tensor
    """`[batch, n]`, false where a row has fewer positions than the longest."""
    labels: Tensor
    """`[batch, n]`: the token that follows, or -100."""
    candidates: Tensor | None
    """`[batch, k]`: the ids that the readout's `candidates` gave."""
    activations: Mapping[str, Tensor]
    """`[batch, n, ...]` for each requested site."""
    baseline: Tensor | None
    """Like `logits`, of the unedited model."""
    token_scores: Tensor | None = None
    """`[batch, n, ...]`: what the readout's `score_tokens` gave. Then no logits are kept."""


class Readout(Probe):
    """A probe of each example's forward pass. Saying what it needs lets many cells share one."""

    def request(self, model: Model) -> Request:
        """What it needs of the pass. Default: the logits at the prompt's last token."""
        return Request()

    def candidates(self, model: Model, examples: Split) -> Tensor | None:
        """The only token ids `[batch, k]` whose logits it reads, so that no others are computed."""
        return None

    def if_own_baseline(self) -> str | None:
        """Advice, if a trained cell that no edit sets apart from its baseline is to be refused."""
        return None

    def score_tokens(self, reading: Reading) -> Tensor:
        """Optional: `[batch, n, ...]`, all that `read` needs of each position's logits.

        It may be given a few positions at a time, so that a long prompt's logits are never all held.
        """
        raise NotImplementedError

    def read(self, reading: Reading) -> Iterable[Row]:
        """Yield rows whose `value` is a `[batch]` tensor."""
        raise NotImplementedError(f"{type(self).__name__} must implement read(reading).")

    def check(self, cell: Cell) -> None:
        request = self.request(cell.model)
        cell.model.find_sites(not_added(request.sites))
        examples = cell.examples.reading(request.text) if request.text else cell.examples
        if request.text:
            cell.model.prompt_ids(examples)
        if request.target:
            cell.model.find_answers(examples, request.target)
        if any(map(is_named, request.positions)):
            cell.model.find_positions(examples, request.positions)
        self.candidates(cell.model, examples)


class Combined(Readout):
    """A readout that may need several passes, as when it compares answers of several tokens."""

    def parts(self, model: Model, examples: Split) -> Sequence[Readout]:
        """Readouts that each yield one row. With none, it is read as any other readout."""
        return ()

    def combine(self, model: Model, examples: Split, values: Tensor) -> Iterable[Row]:
        """Yield rows whose `value` is `[example]`, from the parts' float64 `[example, part]`."""
        raise NotImplementedError(f"{type(self).__name__} must implement combine.")

    def check(self, cell: Cell) -> None:
        parts = self.parts(cell.model, cell.examples)
        for part in parts:
            part.check(cell)
        if not parts:
            super().check(cell)


class Answering(Component):
    """The options of a probe or objective that joins answers to prompts."""

    join: Literal["auto", "space", "none"] = "auto"
    """`auto` puts a space before answers that were stored without the one that they need."""
    answers: Literal["ids", "text"] | None = None
    """What the columns of answers hold. Needed where they are bare numbers."""
    first_token: bool = False
    """Score each answer by its first token alone."""

    def answers_in(self, column: str, **how: Any) -> Answers:
        """A column of answers under these options, for `model.find_answers` or a `target`."""
        if self.first_token:
            how |= {"first_token": True, "eos": bool(how.get("eos"))}
        return Answers(column, self.join, self.answers, **how)

    def answer_columns(self) -> Sequence[Answers]:
        """The columns of answers that it reads, for the report to show."""
        return ()

    def unused_options(self) -> dict[str, str]:
        if self.answer_columns():
            return {}
        return dict.fromkeys(("join", "answers", "first_token"), "no column of answers is named")


def artifact_name(probe: Probe, own: str) -> str:
    """What the artifact that the probe calls `own` is stored as."""
    if probe.name is None:
        return own
    return f"{probe.name}_{own}" if len(probe.makes or ()) > 1 else probe.name
