"""What an edit is told about the tensor in its hands."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from probekit.data.splits import Split
from probekit.digests import derive_seed
from probekit.errors import InputError
from probekit.hooks.frame import Frame
from probekit.hooks.positions import Tokens, spread, take
from probekit.hooks.sites import Site
from probekit.randomness import generator

if TYPE_CHECKING:
    from probekit.hooks.scope import Hooks


@dataclass(eq=False)
class Context:
    """Its tensors line up with the edit's `x`: one row for each row, one column for each position."""

    _hooks: "Hooks"
    _frame: Frame
    _site: Site | None
    _tokens: Tokens | None
    _aligned: bool
    _call: int = 0
    _row: int | None = None
    _slots: Tensor | None = None
    _generator: torch.Generator | None = None

    @property
    def site(self) -> str:
        return self._site.name if self._site else ""

    @property
    def step(self) -> int:
        """The training step, from 1; 0 outside training."""
        return self._frame.step

    @property
    def call(self) -> int:
        """How often the site has fired before in this pass. Most modules run once, so 0."""
        return self._call

    @property
    def built(self) -> Any:
        """What the intervention's `build` returned."""
        return self._hooks.built

    @property
    def has_positions(self) -> bool:
        """Whether the site is laid out as `[batch, position, ...]`."""
        return self._aligned

    @property
    def ids(self) -> Tensor:
        """`[batch, position]` token ids; -1 at soft tokens."""
        return self.align(self.history[0], -1)

    @property
    def mask(self) -> Tensor:
        """`[batch, position]`, false at padding."""
        return self.align(self._known.mask, True)

    @property
    def positions(self) -> Tensor:
        """`[batch, position]`: each token's number in its row; -1 at padding and soft tokens."""
        return self.align(self._known.numbers, -1)

    @property
    def prompt_lengths(self) -> Tensor:
        """`[batch]` tokens in each prompt."""
        return self._known.prompt

    @property
    def history(self) -> tuple[Tensor, Tensor]:
        """Ids and mask `[batch, slots]` of the whole sequence so far, cached tokens included."""
        if self._known.ids is None:
            raise InputError(f"{self._hooks.name} needs token ids, and this call has none.")
        return self._known.ids, self._known.mask

    def align(self, values: Tensor, fill: int) -> Tensor:
        """Cut `[batch, slots]`, computed from `history`, to `x`. Soft tokens get `fill`."""
        values = self._known.visible(values, fill)
        return values if self._slots is None else values[:, self._slots]

    @property
    def examples(self) -> Split | None:
        """The example of each row, when the model was given examples and not bare inputs."""
        examples = self._frame.examples
        return examples if examples is None or self._row is None else examples.take([self._row])

    @property
    def inputs(self) -> list[Any]:
        """Each row's prompt as a list of ids; without tokens, its example's `input`, or None."""
        stream = "source" if "source" in self._frame.streams else "main"
        if stream in self._frame.streams and (tokens := self._stream(stream)).ids is not None:
            rows = zip(tokens.ids, tokens.mask, tokens.prompt, strict=True)
            return [ids[mask][:length].tolist() for ids, mask, length in rows]
        if (examples := self.examples) is not None:
            return [example.get("input") for example in examples]
        return [None] * (self._frame.rows or 1) if self._row is None else [None]

    def pair(self, values: Sequence[Any] | Tensor) -> list[Any]:
        """Each row's member of `values`, which hold one for each input of the call, or one for all."""
        shared = self._hooks._rows
        rows = shared.stop - shared.start if shared else self._frame.rows or 1
        indices, total = self._frame.place or (range(rows), rows)
        if len(values) > 1 and self._hooks.stage and not self._frame.place:
            raise InputError(
                f"{self._hooks.name} has a value for each input, and this stage chooses its own "
                "batches. Put the values in a column of the data."
            )
        if len(values) not in (1, total):
            raise InputError(f"{self._hooks.name} has {len(values)} values for {total} inputs.")
        indices = indices if self._row is None else [indices[self._row]]
        return [values[index % len(values)] for index in indices]

    @property
    def seeds(self) -> list[int]:
        """For each row a seed of the run's seed, the stage, the intervention, the step and the example."""
        names: Sequence[object]
        if (examples := self.examples) is not None:
            names = examples.column("id")
        elif None in (names := self.inputs):
            names = range(self._frame.rows or 1) if self._row is None else [self._row]
        hooks = self._hooks
        return [derive_seed(hooks.seed, hooks.stage, hooks.name, self.step, n) for n in names]

    @property
    def generator(self) -> torch.Generator:
        """A seeded CPU generator. An edit that uses it is called one row at a time, so that its
        draws depend on neither batch mates, padding nor the cache."""
        if self._generator is None:
            start = None if self._tokens is None else self.positions[0, 0].item()
            self._generator = generator(self.seeds[0], self.site, self._call, start)
        return self._generator

    def donor(
        self, inputs: Sequence[Any] | Tensor, align: Literal["start", "end"] = "start"
    ) -> tuple[Tensor, Tensor]:
        """This site's value when the unedited model reads `inputs`, one for each row.

        Returns the values, laid out like `x`, and the `[batch]` token counts of `inputs`. Tokens
        pair up from the `start` or from the prompt's `end`; past the donor's, its nearest serves.
        """
        site = self._site
        assert site is not None
        calls, streams = self._hooks._host._donor(self._frame, site, inputs)
        if self._call >= len(calls):
            raise InputError(
                f'"{site.name}" fires less often on the paired input than on this one.'
            )
        value, theirs = calls[self._call], streams.get(site.stream)
        if not self._aligned or theirs is None:
            if any(t is not None and not t.mask.all() for t in (theirs, self._tokens)):
                raise InputError(f'"{site.name}" has no position axis: inputs need equal lengths.')
            return value.clone(), torch.zeros(len(value), dtype=torch.long)
        shift = (theirs.prompt - self.prompt_lengths)[:, None] if align == "end" else 0
        value = _at(value, theirs, self.positions + shift, site.position_axis)
        if site.pattern:
            ours = self._stream(site.keys) if site.keys else self._known
            keys = streams[site.keys or site.stream]
            if not torch.equal(ours.prompt, keys.prompt):
                raise InputError(
                    f'"{site.name}" is a pattern, so paired inputs need equal lengths.'
                )
            value = _at(value, keys, ours.numbers, 3)
            value = value.where(
                spread(ours.mask & (ours.numbers < ours.prompt[:, None]), value, 3), 0
            )
        return value, theirs.prompt

    def where(self, chosen: Tensor, edited: Tensor, x: Tensor) -> Tensor:
        """`edited` at the `[batch, position]` places that are `chosen`, and `x` elsewhere."""
        assert self._site is not None
        return torch.where(spread(chosen, x, self._site.position_axis), edited, x)

    def _stream(self, name: str) -> Tokens:
        tokens = self._frame.streams[name].rows(self._hooks._rows or slice(None))
        return tokens if self._row is None else tokens.rows(slice(self._row, self._row + 1))

    @property
    def _known(self) -> Tokens:
        if self._tokens is None:
            raise InputError(f"{self._hooks.name} needs tokens, and this call has none.")
        return self._tokens

    def _pieces(self, rows: int) -> Iterator["Context"]:
        """Each row's prompt, then each later token: the units that any way of running shares."""
        for row in range(rows):
            tokens = self._tokens and self._tokens.rows(slice(row, row + 1))
            piece = replace(self, _tokens=tokens, _row=row, _generator=None)
            if tokens is None or not self._aligned:
                yield piece
                continue
            first = tokens.select(["prefix", "prompt"])[0].nonzero()[:, 0]
            for slots in (first, *tokens.select(["generated"])[0].nonzero()):
                if len(slots):
                    yield replace(piece, _slots=slots)


def _at(value: Tensor, tokens: Tokens, numbers: Tensor, axis: int) -> Tensor:
    """A right-padded `value` at each row's token `numbers`, or at the nearest that it has."""
    prefix = value.shape[axis] - tokens.mask.shape[1]
    return take(value, numbers.clamp(min=0).minimum(tokens.prompt[:, None] - 1) + prefix, axis)
