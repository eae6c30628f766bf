"""Calling an autoencoder, whatever its architecture."""

import hashlib
import logging
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import probekit as pk
from probekit_features.autoencoders.settings import Settings


class Coder:
    """Its inputs and outputs are `[batch, position, width]`, with heads joined."""

    def __init__(self, sae: Any, settings: Settings) -> None:
        self.sae = sae
        self._temporal = settings.get("architecture") == "temporal"
        self._more_than_decode = "architecture" in settings and _has_own_forward(sae)

    def encode(self, x: Tensor, context: pk.Context) -> Tensor:
        return self._on_tokens(self.sae.encode, x, context)

    def decode(self, features: Tensor, x: Tensor) -> Tensor:
        if getattr(getattr(self.sae, "cfg", None), "normalize_activations", "none") != "none":
            # `decode` uses up the scale that is noted when the input is read.
            getattr(self.sae, "process_sae_in", self.sae.encode)(self._as_given(x))
        logger = logging.getLogger("sae_lens")
        logger.addFilter(_is_news)
        try:
            decoded: Tensor = self.sae.decode(features)
        finally:
            logger.removeFilter(_is_news)
        return decoded.reshape(*x.shape[:-1], -1).to(x)

    def beside_features(self, features: Tensor, x: Tensor, context: pk.Context) -> Tensor | int:
        """The rest of its reconstruction: a skip connection, or what earlier tokens predict."""
        if not self._more_than_decode:
            return 0
        whole = self._on_tokens(self.sae, x, context).reshape(*x.shape[:-1], -1)
        return whole.to(x) - self.decode(features, x)

    def _as_given(self, x: Tensor) -> Tensor:
        weights = self.sae.parameters() if isinstance(self.sae, nn.Module) else iter(())
        x = x.to(next(weights, x.float()))
        return x[..., None, :] if getattr(self.sae, "hook_z_reshaping_mode", False) else x

    def _on_tokens(
        self, call: Callable[[Tensor], Tensor], x: Tensor, context: pk.Context
    ) -> Tensor:
        """A temporal autoencoder attends to earlier tokens, so it gets each row whole and unpadded."""
        x = self._as_given(x)
        if not self._temporal:
            return call(x)
        if not context.has_positions or not (context.positions == 0).any(1).all():
            raise pk.InputError(
                "A temporal autoencoder reads all earlier tokens at its site, and this pass does "
                "not compute them. To generate, give `cache: false`."
            )
        mask = context.mask.to(x.device)
        rows = [call(row[real][None])[0] for row, real in zip(x, mask, strict=True)]
        padded = rows[0].new_zeros(*mask.shape, *rows[0].shape[1:])
        for index, row in enumerate(rows):
            padded[index, mask[index]] = row
        return padded


def _has_own_forward(sae: Any) -> bool:
    """Under `use_error_term` an ordinary one's `forward` gives its input back."""
    from sae_lens import SAE, TrainingSAE

    return type(sae).forward is not SAE.forward and not isinstance(sae, TrainingSAE)


def _is_news(record: logging.LogRecord) -> bool:
    """A temporal autoencoder warns at each call that `decode` lacks what `beside_features` adds."""
    return "only decodes x_novel" not in str(record.msg)


@lru_cache(maxsize=4)
def loaded(
    release: str | None, sae_id: str | None, path: Path | None, version: object, device: str
) -> Any:
    from sae_lens import SAE

    try:
        if path:
            return SAE.load_from_disk(path, device).eval()
        return SAE.from_pretrained(release, sae_id, device).eval()
    except (OSError, ValueError, KeyError) as error:
        raise pk.InputError(f"sae-lens could not load {path or release}: {error}") from error


@lru_cache(maxsize=4)
def digest_of(sae: Any) -> str:
    total = hashlib.sha256(repr(sae.cfg.to_dict()).encode())
    for tensor in sae.state_dict().values():
        total.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return total.hexdigest()
