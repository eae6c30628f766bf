"""A sparse autoencoder at a site, whose features are then a site of their own."""

import importlib.util
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

import probekit as pk


class Features(nn.Module):
    """The autoencoder is no part of this module, so it is neither trained nor stored."""

    def __init__(self, autoencoder: Callable[[], Any]) -> None:
        super().__init__()
        self.features, self.autoencoder = nn.Identity(), autoencoder


class Sae(pk.Edit):
    """Make an autoencoder's features the site `added.<id>.features`.

    The model gets `x + decode(edited) - decode(features)`, so with no edit it is unchanged.
    """

    release: str | None = None
    """With `sae_id`: a pretrained one, as sae-lens names it."""
    sae_id: str | None = None
    path: Path | None = None
    """A folder that sae-lens saved."""
    sae: Any = None
    """In Python: any object with `encode` and `decode`."""
    error: bool = True
    """False drops what the autoencoder misses, so that the model gets the reconstruction alone."""
    centre: bool | None = None
    """Show it the stream minus its mean, as one trained on TransformerLens's centred weights expects.
    Default: as its own configuration says."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = sum(each is not None for each in (self.release, self.path, self.sae))
        if sources != 1 or (self.release is None) != (self.sae_id is None):
            raise ValueError("give `release` and `sae_id`, or `path`, or `sae`")
        if self.sae is not None and not all(
            hasattr(self.sae, each) for each in ("encode", "decode")
        ):
            raise ValueError(
                "`sae` needs the methods `encode` and `decode`. For a folder, use `path`"
            )
        return self

    def check(self, model: pk.Model, data: pk.Data) -> None:
        super().check(model, data)
        if self.sae is None and importlib.util.find_spec("sae_lens") is None:
            raise pk.InputError('That needs sae-lens. In the checkout, run: pip install ".[sae]"')

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> Features:
        self.check(model, data)
        [site, *others] = model.find_sites(self.site)
        if others:
            raise pk.InputError("sae reads one site. Write one for each, with an `id` of its own.")
        files = [file.stat().st_mtime_ns for file in pk.files_under(self.path)] if self.path else ()
        source = self.release, self.sae_id, self.path, tuple(files), str(model.device)
        sae = _loaded(*source) if self.sae is None else self.sae
        if (trained_at := _stated(sae, "hook_name")) not in (None, site.name):
            pk.note(f'The autoencoder was trained at "{trained_at}", and reads "{site.name}" here.')
        return Features(lambda: sae)

    def attach(self, hooks: pk.Hooks) -> None:
        super().attach(hooks)
        if isinstance(sae := hooks.built.autoencoder(), nn.Module):
            hooks.freeze(sae.parameters())

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        sae, flat = context.built.autoencoder(), x.flatten(2) if context.has_positions else x
        if (width := getattr(getattr(sae, "cfg", None), "d_in", flat.shape[-1])) != flat.shape[-1]:
            raise pk.InputError(
                f'The autoencoder reads a width of {width}, and "{context.site}" has {flat.shape[-1]}.'
            )
        weights = sae.parameters() if isinstance(sae, nn.Module) else iter(())
        flat = flat.to(next(weights, flat.float()))
        stated = (_stated(sae, "model_from_pretrained_kwargs") or {}).get("center_writing_weights")
        centred = stated and "hook_resid" in context.site if self.centre is None else self.centre
        mean = flat.mean(-1, keepdim=True) if centred else 0
        given = flat - mean
        given = given.view(x.shape) if getattr(sae, "hook_z_reshaping_mode", False) else given
        features = sae.encode(given)
        own = sae.decode(features).reshape(flat.shape)
        edited, rebuilt = context.built.features(features), own
        if edited is not features:
            if getattr(getattr(sae, "cfg", None), "normalize_activations", "none") != "none":
                sae.encode(given)  # its `decode` uses up the scale that `encode` notes
            rebuilt = sae.decode(edited).reshape(flat.shape)
        if self.error:
            return x + (rebuilt - own).to(x.device).view(x.shape)
        return (rebuilt + mean).to(x.device).view(x.shape)


def _stated(sae: Any, name: str) -> Any:
    return getattr(getattr(getattr(sae, "cfg", None), "metadata", None), name, None)


@lru_cache(maxsize=4)
def _loaded(
    release: str | None, sae_id: str | None, path: Path | None, version: object, device: str
) -> Any:
    from sae_lens import SAE

    try:
        found = (
            SAE.load_from_disk(path, device)
            if path
            else SAE.from_pretrained(release, sae_id, device)
        )
    except (OSError, ValueError, KeyError) as error:
        raise pk.InputError(f"sae-lens could not load {path or release}: {error}") from error
    return found.eval()
