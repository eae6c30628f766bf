"""One padded batch, ready for the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from probekit.data.splits import Split
from probekit.tokens.mirrors import mirrored, on_device, sent
from probekit.tokens.positions import Tokens

IGNORED = -100
"""The label of a position that is not scored."""


@dataclass(eq=False)
class Feed:
    main: Tokens | None = None
    """The tokens that the logits belong to: the decoder's, where there is one."""
    source: Tokens | None = None
    """The encoder's tokens, in a model with an encoder and a decoder."""
    values: Tensor | None = None
    """The input of a model that reads no tokens, or of an encoder of sound or pictures."""
    labels: Tensor | None = None
    """Like `main`: the token that follows each one, or -100 where there is none to score."""
    examples: Split | None = None
    place: tuple[Sequence[int], int] | None = None
    """When the caller's inputs were run in parts: these rows' indices, and how many there were."""
    whole: object = None
    """What all those parts share, by which a capture joins them."""
    trimmed: bool = False
    """Spaces that ended a prompt have moved to its answer."""
    by_row: bool = False
    """`examples` and `place` are those of all rows. In a shared batch they are otherwise one cell's."""
    cohort: tuple[Sequence[int], int] | None = None
    """In decoding, the `place` of the first step, before any row left."""

    @property
    def streams(self) -> dict[str, Tokens]:
        named = {"main": self.main, "source": self.source}
        return {name: tokens for name, tokens in named.items() if tokens}

    @property
    def text(self) -> Tokens:
        """The tokens of the input text."""
        tokens = self.source or self.main
        assert tokens is not None
        return tokens

    @property
    def ids(self) -> Tensor:
        """`[batch, position]`, of the input text."""
        assert self.text.ids is not None
        return self.text.ids

    @property
    def mask(self) -> Tensor:
        """`[batch, position]`, false at padding."""
        return self.text.mask

    def __len__(self) -> int:
        return len(self.mask if self.values is None else self.values)

    def take(self, rows: Tensor) -> "Feed":
        """The rows with these numbers, which are on the CPU."""
        main, source = (t and t.take(rows) for t in (self.main, self.source))
        values = None if self.values is None else self.values[on_device(rows, self.values.device)]
        examples = None if self.examples is None else self.examples.take(rows.tolist())
        place = self.place and ([self.place[0][row] for row in rows.tolist()], self.place[1])
        taken = replace(self, main=main, source=source, values=values, labels=None)
        return replace(taken, examples=examples, place=place)

    def repeat(self, times: int) -> "Feed":
        """The whole batch once for each cell of a shared batch."""

        def many(tokens: Tokens | None) -> Tokens | None:
            if tokens is None or tokens.ids is None:
                return None
            ids, mask, prompt, origin = (
                mirrored(lambda x: x.repeat(times, *[1] * (x.ndim - 1)), tensor)
                for tensor in (tokens.ids, tokens.mask, tokens.prompt, tokens.origins)
            )
            return replace(tokens, ids=ids, mask=mask, prompt=prompt, origin=origin)

        return replace(self, main=many(self.main), source=many(self.source), labels=None)


def pad(
    rows: Sequence[Sequence[int]],
    fill: int,
    left: bool,
    device: torch.device,
    prompts: Sequence[int] | None = None,
) -> Tokens:
    """Rows of ids as one batch. `prompts` says how much of each is prompt; by default all."""
    lengths = [len(row) for row in rows]
    before = lengths if left else [0] * len(rows)
    tokens = continuing(rows, before, lengths if prompts is None else prompts, fill, device)
    return replace(tokens, past=0)


def continuing(
    rows: Sequence[Sequence[int]],
    cached: Sequence[int],
    prompts: Sequence[int],
    fill: int,
    device: torch.device,
) -> Tokens:
    """Rows of which so many tokens are `cached`. Those end at one slot, and the others begin there,
    so the padding lies on both sides of a row and never inside it."""
    starts = max(cached) - np.array(cached)[:, None]
    stops = starts + np.array([len(row) for row in rows])[:, None]
    slots = np.arange(stops.max())
    mask = (starts <= slots) & (slots < stops)
    ids = np.full(mask.shape, fill, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    parts = ids, mask, np.array(prompts)
    tokens, real, prompt = sent([torch.from_numpy(part) for part in parts], device)
    return Tokens(tokens, real, prompt, past=max(cached))


def common_length(rows: Sequence[Sequence[int]]) -> int:
    """Of the start that all the rows have."""
    first, last = min(map(tuple, rows)), max(map(tuple, rows))
    differing = (n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return next(differing, len(first))


def unpadded(ids: Tensor) -> Tokens:
    lengths = torch.full((len(ids),), ids.shape[1], device=ids.device)
    return Tokens(ids, torch.ones_like(ids, dtype=torch.bool), lengths)
