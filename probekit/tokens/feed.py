"""One padded batch, ready for the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from probekit.data.splits import Split
from probekit.tokens.mirrors import mirrored, sent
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
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1].copy() if left else mask
    ids = np.full(mask.shape, fill, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    parts = ids, mask, lengths if prompts is None else np.array(prompts)
    tokens, real, prompt = sent([torch.from_numpy(part) for part in parts], device)
    return Tokens(tokens, real, prompt)


def unpadded(ids: Tensor) -> Tokens:
    lengths = torch.full((len(ids),), ids.shape[1], device=ids.device)
    return Tokens(ids, torch.ones_like(ids, dtype=torch.bool), lengths)
