"""The tokens that an autoencoder was trained on."""

from collections.abc import Sequence

import torch
from torch import Tensor

import probekit as pk
from probekit_features.autoencoders.settings import Settings, refusal

_SPECIAL = "bos", "eos", "pad", "sep", "decoder_start"  # those that sae-lens leaves out


class Reach:
    def __init__(self, model: pk.Model, settings: Settings) -> None:
        roles = model.tokenizer
        if roles is None:
            roles = getattr(model.traits.root, "config", None)
        special = {role: getattr(roles, f"{role}_token_id", None) for role in _SPECIAL}
        self._bos = special["bos"]
        self._starts_with_bos = None if self._bos is None else settings.get("prepend_bos")
        excluded = settings.get("exclude_special_tokens") or []
        if excluded is True:
            excluded = [token for token in special.values() if isinstance(token, int)]
        self._excluded: Sequence[int] = excluded
        self._positions = _positions(settings)

    def require_start(self, first_tokens: Sequence[int]) -> None:
        """Without BOS a model treats the first word as it would BOS, and every later token differs."""
        wanted = self._starts_with_bos
        if wanted is None or all((token == self._bos) == wanted for token in first_tokens):
            return
        raise refusal(
            "prepend_bos",
            f"The autoencoder was trained on texts that start {'with' if wanted else 'without'} "
            f"BOS, and this input does not. Give the model `bos: {str(bool(wanted)).lower()}`, or "
            "start token ids that way.",
        )

    def check(self, context: pk.Context) -> None:
        if self._starts_with_bos is not None and context.has_positions:
            self.require_start(context.ids[context.positions == 0].tolist())

    def tokens(self, context: pk.Context) -> Tensor | None:
        """`[batch, position]`, true where it reads. None for all."""
        if not self._excluded and self._positions is None:
            return None
        numbers = context.positions
        read = torch.ones_like(numbers, dtype=torch.bool)
        if self._excluded:
            read &= ~torch.isin(context.ids, numbers.new_tensor(self._excluded))
        if (span := self._positions) is not None:
            read &= (numbers >= span.start) & (numbers < span.stop)
            read &= (numbers - span.start) % span.step == 0
        return read


def _positions(settings: Settings) -> range | None:
    """`seqpos_slice` cuts a text of `context_size` tokens. With no end, it takes all later tokens."""
    written, endless = settings.get("seqpos_slice") or [None], 2**31
    part, length = slice(*written), settings.get("context_size")
    if length is None and any(number < 0 for number in written if number):
        raise refusal(
            "seqpos_slice",
            f"The autoencoder states `seqpos_slice: {written}`, and no `context_size` to count from.",
        )
    span = range(length or endless)[part]
    if part.stop is None:
        span = range(span.start, endless, span.step)
    return None if span == range(endless) else span
