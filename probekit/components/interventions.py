"""Interventions: options, and what to attach."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from probekit.claims.scales import Scale
from probekit.components.picking import TakesSites
from probekit.data.data import Data
from probekit.data.splits import Split
from probekit.ground.errors import InputError
from probekit.ground.options import Many
from probekit.ground.patterns import not_added
from probekit.hooks.context import Context
from probekit.hooks.rules import require_heads
from probekit.model import Hooks, Model
from probekit.runner.building import SCHEDULE
from probekit.tokens.positions import ALL, Position, Span
from probekit.tokens.site_names import in_every_head

TIMING = ("enabled", "during", *SCHEDULE)


class Intervention(TakesSites):
    """Subclass this for what is not an edit of a tensor, and implement `attach`."""

    state_metrics: ClassVar[tuple[str, ...]] = ()
    """Names in its `context.state`, each one number for a sequence, that stages record as metrics."""
    metric_scales: ClassVar[Mapping[str, Scale]] = {}
    """What those metrics can be, as for a probe."""
    metric_definitions: ClassVar[Mapping[str, str]] = {}
    """What those metrics mean, as for a probe."""
    memory_per_token: ClassVar[int] = 1
    """A token takes about this many times its usual memory under it, so batches shrink by as much."""
    knobs: ClassVar[tuple[str, ...]] = ()
    """The options that `build` does not read. A trained module serves under any value of them."""

    id: Annotated[str, Field(pattern=r"^[\w-]+$")] | None = None
    """The name by which `set` reaches it. Default: its `use`."""
    enabled: bool = True
    """`false` leaves it out."""
    during: Many[str] | None = None
    """The stages in which it acts. Default: all."""
    after_passes: NonNegativeInt | None = None
    """In training, start once this many passes are done."""
    after_steps: NonNegativeInt | None = None
    """In training, start once this many steps are done."""
    until_passes: PositiveInt | None = None
    """In training, stop once this many passes are done."""
    until_steps: PositiveInt | None = None
    """In training, stop once this many steps are done."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        knobs = getattr(cls, "knobs", ())
        if isinstance(knobs, str) or not set(knobs) <= cls.model_fields.keys() - {"id", *TIMING}:
            raise InputError(
                f"`knobs` of {cls.__name__} must be a tuple of its own options' names, not {knobs!r}."
            )

    def build(self, model: Model, data: Data, generator: torch.Generator) -> Any:
        """Prepare once, on the unedited model, before the first stage in which this acts.

        What it returns is `hooks.built` and `context.built`. An `nn.Module` becomes
        `model.added[id]`, and is trained, forked and stored with the model.
        """
        return None

    def fitted_on(self, data: Data) -> Sequence[Split] | None:
        """The examples that `build` fits something to. No claim under it is judged on them.

        None, the default, means each split that `build` asks `data.split` for. Return `[]` if it only
        takes a mean or a count there, which cannot flatter a result.
        """
        return None

    def attach(self, hooks: Hooks) -> None:
        """Make the change through `hooks`. It may be attached again, so keep no state here."""
        raise NotImplementedError(f"{type(self).__name__} must implement attach(hooks).")

    def check(self, model: Model, data: Data) -> None:
        """Raise `InputError` for what is bound to fail. `model` may have no weights yet."""

    @model_validator(mode="after")
    def _one_unit(self) -> Self:
        for word in ("after", "until"):
            if None not in (getattr(self, f"{word}_passes"), getattr(self, f"{word}_steps")):
                raise ValueError(f"give {word}_passes or {word}_steps, not both")
        return self


class Edit(Intervention):
    """An intervention that changes a tensor. Implement `edit`; batching comes with it."""

    site: Annotated[Many[str], Field(min_length=1)]
    """A module path, a TransformerLens name, a head `a4.h7` or an MLP `m3`, or several. `*` matches
    within one part, `[2:5]` is a window of blocks, and `[17]` at the end picks units.
    `{from: STAGE.NAME, top: 10}` takes the parts that an earlier probe scored highest."""
    positions: Annotated[Many[Position], Field(min_length=1)] = ALL
    """Token numbers (negative from the prompt's end), slices such as `"1:"`, `prefix`, `prompt`,
    `generated`, `all`, or named positions such as `{span: subject}`."""
    heads: Annotated[Many[int], Field(min_length=1)] | None = None
    """The heads that it changes, at `attn.hook_z` and `attn.hook_pattern`."""

    @model_validator(mode="after")
    def _units_of_heads(self) -> Self:
        """Beside `heads` an index means units. The name says so, wherever the plugin passes it."""
        if self.heads is not None and isinstance(self.site, tuple):
            vars(self)["site"] = tuple(map(in_every_head, self.site))
        return self

    def edit(self, x: Tensor, context: Context) -> Tensor:
        """The new value of the whole tensor. Only the chosen positions and heads of it are used."""
        raise NotImplementedError(f"{type(self).__name__} must implement edit(x, context).")

    def attach(self, hooks: Hooks) -> None:
        hooks.edit(self.site, self.edit, self.positions, self.heads)

    def check(self, model: Model, data: Data) -> None:
        for site in model.find_sites(not_added(self.site)):
            if self.heads is not None and site.head is not None:
                require_heads(site)
        spans = [position for position in self.positions if isinstance(position, Span)]
        if spans and data.splits:
            model.find_positions(data.split(), spans)
