"""Where soft tokens can enter a model that takes only token ids.

The model is fed stand-in ids before each prompt, so that it makes room for them in its positions and
masks. Its embedding is shown the prompt alone, and the soft tokens are put before what that returns.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters.discovery.trial import CallArguments, Trace, Trial, other_tokens
from probekit.ground.changes import Hook, Undo
from probekit.ground.errors import InputError
from probekit.internals import in_checkpoint
from probekit.tokens.containers import Path, first_tensor, mapped, tensors_in, with_tensor
from probekit.tokens.sites import DEPTH

_SOFT = 2
"""How many tokens of a trial are soft ones."""


@dataclass(frozen=True)
class Entrance:
    table: nn.Module
    """It turns each token id into a vector."""
    axis: int
    """Of the positions, in the ids that it reads."""
    stand_in: int
    output_axes: Mapping[Path, int | None] = field(default_factory=dict)
    """For each tensor of the model's output, its axis of positions."""
    flat: Path | None = None
    """The one that is `[position * batch, ...]`."""

    def without_prefix(self, output: Any, length: int, rows: int, width: int) -> Any:
        """`output` of a call on `width` positions, without the first `length` of them."""

        def cut(path: Path, x: Tensor) -> Tensor:
            if path == self.flat and x.shape[:1] == (width * rows,):
                return x[length * rows :]
            usual = 1 if x.ndim == 3 and len(x) == rows else None
            axis = self.output_axes.get(path, usual)
            if axis is None or x.ndim <= axis or x.shape[axis] != width:
                return x
            return x.narrow(axis, length, width - length).contiguous()

        return mapped(output, cut)


class Splice:
    """Puts `soft` `[batch, length, width]` in place of the stand-ins, in one call of the model."""

    def __init__(self, entrance: Entrance, soft: Tensor, positions: int) -> None:
        self._table, self._axis, self._stand_in = entrance.table, entrance.axis, entrance.stand_in
        self._soft = soft.movedim(1, self._axis)
        self._shape = (len(soft), positions) if self._axis else (positions, len(soft))
        self._depth, self._checkpointed = DEPTH.get(), in_checkpoint()
        self._begun = self.done = False

    def install(self) -> Undo:
        """Its hooks lie around all others, so that no edit of the table meets a soft token."""
        before = self._table.register_forward_pre_hook
        stack = ExitStack()
        stack.push(before(Hook(self._before), prepend=True, with_kwargs=True))
        stack.push(self._table.register_forward_hook(Hook(self._after)))
        return stack.close

    def _before(self, _: nn.Module, args: Any, kwargs: Any) -> Any:
        ids, length = first_tensor((args, kwargs)), self._soft.shape[self._axis]
        if self._begun or DEPTH.get() != self._depth or ids is None or ids.shape != self._shape:
            return None
        if (ids.narrow(self._axis, 0, length) != self._stand_in).any():
            return None  # a decoder may share the table
        if in_checkpoint() and not self._checkpointed:
            raise InputError(
                "This model embeds its tokens under gradient checkpointing or without gradients, "
                "so a prefix cannot be trained through it. Move the embedding out of that part."
            )
        self._begun = True
        prompt = ids.narrow(self._axis, length, ids.shape[self._axis] - length)
        return with_tensor((args, kwargs), prompt.contiguous())

    def _after(self, _: nn.Module, args: Any, embedded: Tensor) -> Tensor | None:
        if self.done or not self._begun or DEPTH.get() != self._depth:
            return None
        if self._soft.shape[2] != embedded.shape[2]:
            raise InputError(
                f"The soft tokens have the width {self._soft.shape[2]}, and this model's "
                f"embeddings {embedded.shape[2]}."
            )
        self.done = True
        return torch.cat([self._soft.to(embedded), embedded], self._axis)


@dataclass
class EntranceSearch:
    trial: Trial
    ids: Tensor
    """`[batch, position]`: the text of the trials."""
    call: Callable[[Tensor], CallArguments]
    """The model's arguments for such a text."""
    as_fed: Callable[[Any], Any]
    """Its output with the batch first."""
    flat_output: bool
    """The first tensor of its output is `[position * batch, ...]`."""

    def find(self, cuts_output: bool) -> Entrance:
        """Without `cuts_output`, the output's positions are not those of the text."""
        clean = self._run(self.ids)
        if first_tensor(clean.output) is None:
            raise InputError("it returns no tensor, alone or in a tuple, list or mapping")
        if not self._keeps_rows_apart(clean):
            raise InputError("the rows of its `[batch, position]` ids affect each other")
        tables = list(self._tables(clean))
        if not tables:
            raise InputError(
                "none of its modules turns the ids that it is given into a vector each"
            )
        for table, axis in tables:
            # The model may take some id for padding.
            for stand_in in self.ids[:, _SOFT:].unique().tolist()[-2:]:
                entrance = Entrance(table, axis, stand_in)
                if self._equals_real_tokens(entrance, clean):
                    return self._with_axes(entrance, clean) if cuts_output else entrance
        raise InputError(
            f'it also reads its ids outside "{self.trial.paths[tables[0][0]]}", as a second table '
            "or a loss of its own does, and a soft token has no id"
        )

    def _run(self, ids: Tensor) -> Trace:
        return self.trial.run(arguments=self.call(ids))

    def _keeps_rows_apart(self, clean: Trace) -> bool:
        changed = torch.cat([other_tokens(self.ids)[:1], self.ids[1:]])
        one, other = (next(tensors_in(self.as_fed(t.output))) for t in (clean, self._run(changed)))
        return one.ndim > 0 and self._close(one[-1], other[-1])

    def _close(self, one: Tensor, other: Tensor) -> bool:
        return self.trial.close(one.clamp(min=-1e4), other.clamp(min=-1e4))  # some are ruled out

    def _tables(self, trace: Trace) -> Iterator[tuple[nn.Module, int]]:
        """The modules that treat each id alone, from the inside out, with their axes of positions.
        A mere wrapper goes in the place of what it wraps."""
        axes = {}
        for module, seen in sorted(trace.seen.items(), key=lambda pair: pair[1].end):
            by_token = seen.y.floats and not seen.x.floats and seen.y.shape[:-1] == seen.x.shape
            for axis, ids in enumerate((self.ids.T, self.ids)):
                reads_them = by_token and self.trial.close(seen.x.data, ids)
                if reads_them and module is not self.trial.root and self._is_tokenwise(module):
                    axes[module] = axis
        for inner in axes:
            wrappers = [
                outer
                for outer in axes
                if list(map(id, outer.parameters())) == list(map(id, inner.parameters()))
                and self.trial.close(trace[outer].y.data, trace[inner].y.data)
            ]
            yield wrappers[-1], axes[wrappers[-1]]

    def _is_tokenwise(self, module: nn.Module) -> bool:
        try:
            return self.trial.close(module(self.ids.flip(0, 1)).flip(0, 1), module(self.ids))
        except Exception:  # it needs more than ids
            return False

    def _equals_real_tokens(self, entrance: Entrance, clean: Trace) -> bool:
        """Whether soft tokens that are the embeddings of real ones act as those do."""
        fed = self.ids.clone()
        fed[:, :_SOFT] = entrance.stand_in
        splice = Splice(entrance, entrance.table(self.ids[:, :_SOFT]), fed.shape[1])
        undo = splice.install()
        try:
            trace = self._run(fed)
        finally:
            undo()
        # Another table may hold zeros today, and be trained tomorrow.
        for module in set(trace.seen) - set(entrance.table.modules()):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                read = trace[module].x.data
                if read is not None and not self.trial.close(read, clean[module].x.data):
                    return False
        pairs = zip(tensors_in(trace.output), tensors_in(clean.output), strict=True)
        return splice.done and all(self._close(one, other) for one, other in pairs)

    def _with_axes(self, entrance: Entrance, clean: Trace) -> Entrance:
        """Attention weights and cached keys have four axes, and keep the prefix."""
        length = self.ids.shape[1]
        long, short = _shapes(clean.output), _shapes(self._run(self.ids[:, :-1]).output)
        axes: dict[Path, int | None] = dict.fromkeys(long)
        flat = next(iter(long)) if self.flat_output else None
        for path, shape in long.items():
            growing = [axis for axis, size in enumerate(shape) if size != short[path][axis]]
            if len(shape) < 4 and len(growing) == 1 and path != flat:
                if shape[growing[0]] != length:
                    raise InputError("its output has no axis with one entry for each position")
                axes[path] = growing[0]
        return replace(entrance, output_axes=axes, flat=flat)


def _shapes(output: Any) -> dict[Path, torch.Size]:
    shapes = {}

    def note(path: Path, x: Tensor) -> Tensor:
        shapes[path] = x.shape
        return x

    mapped(output, note)
    return shapes
