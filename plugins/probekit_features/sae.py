"""A sparse autoencoder at a site, whose features are then a site of their own."""

import importlib.util
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import model_validator
from torch import Tensor, nn

import probekit as pk
from probekit import kit
from probekit_basics.positions import check_spans
from probekit_features.autoencoders import locating
from probekit_features.autoencoders.coder import Coder, digest_of, loaded
from probekit_features.autoencoders.reach import Reach
from probekit_features.autoencoders.settings import require_model, settings_of
from probekit_features.autoencoders.views import View, view_of

_MOST_NESTED = 16  # passes within one another, as when a patch reads its source


class Features(nn.Module):
    """The autoencoder is no part of this module, so it is neither trained nor stored."""

    def __init__(self, coder: Coder, reads: View, writes: View, reach: Reach) -> None:
        super().__init__()
        self.features = nn.Identity()
        self.autoencoder = lambda: coder  # a copy of this module shares it
        self.reads, self.writes, self.reach = reads, writes, reach


class Sae(pk.Edit):
    """Make an autoencoder's features the site `added.<id>.features`.

    The model gets `x + decode(edited) - decode(features)`, so with no edit it is unchanged. A
    transcoder reads at `site`, and changes the output that its configuration names.
    """

    release: str | None = None
    """With `sae_id`: a pretrained one, as sae-lens names it."""
    sae_id: str | None = None
    """Which autoencoder of that release."""
    path: Path | None = None
    """A folder that sae-lens saved."""
    sae: Any = None
    """In Python: any object with `encode` and `decode`."""
    error: bool = True
    """False drops what the autoencoder misses, so that the model gets the reconstruction alone."""
    centre: bool | None = None
    """Show it the stream minus its mean, as one trained on TransformerLens's centred weights expects.
    Default: as its own configuration says."""
    ignore: pk.Many[str] = ()
    """Fields of its configuration to disregard, such as `hook_name` to try it at another site."""

    @model_validator(mode="after")
    def _one_autoencoder(self) -> Self:
        given = sum(option is not None for option in (self.release, self.path, self.sae))
        if given != 1 or (self.release is None) != (self.sae_id is None):
            raise ValueError("give `release` and `sae_id`, or `path`, or `sae`")
        is_coder = hasattr(self.sae, "encode") and hasattr(self.sae, "decode")
        if self.sae is not None and not is_coder:
            raise ValueError(
                "`sae` needs the methods `encode` and `decode`. For a folder, use `path`"
            )
        if len(self.site) > 1:
            raise ValueError("sae reads one site. Write one for each, with an `id` of its own")
        return self

    def check(self, model: pk.Model, data: pk.Data) -> None:
        """A pretrained one is checked when it is built, so that nothing is downloaded here."""
        self._require_library()
        settings = {} if self.release else settings_of(self.sae, self.path, self.ignore)
        require_model(settings, model)
        if data.splits:
            prompts = model.prompt_ids(data.split().take([0])) or []
            Reach(model, settings).require_start([ids[0] for ids in prompts if ids])
            check_spans(model, data.split(), self.positions)
        if not kit.not_added(self.site[:1]):
            return
        if not model.traits.weightless:
            locating.input_site(model, self.site[0], settings)
        elif not self.site[0].startswith("blocks."):  # a stand-in may have other paths
            locating.located_or_refused(model, self.site[0], settings)
        elif small := kit.stand_in(model):
            locating.input_site(small, self.site[0], settings)

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> Features:
        self._require_library()
        self.fingerprint()  # it raises if this process has got another revision
        sae = self.sae
        if sae is None:
            files = kit.files_under(self.path) if self.path else ()
            version = tuple(file.stat().st_mtime_ns for file in files)
            sae = loaded(self.release, self.sae_id, self.path, version, str(model.device))
        settings = settings_of(sae, self.path, self.ignore)
        require_model(settings, model)
        where = locating.input_site(model, self.site[0], settings)
        reads = writes = view_of(model, where, settings, self.centre)
        if locating.is_transcoder(settings):
            where = locating.trained_site(model, "hook_name_out", settings)
            writes = view_of(model, where, settings, self.centre, writes=True)
        if where.norm is not None:
            raise pk.InputError(
                "The autoencoder's site lies inside a norm, where a transcoder can read and nothing "
                "can be written."
            )
        return Features(Coder(sae, settings), reads, writes, Reach(model, settings))

    def fingerprint(self) -> object:
        """sae-lens takes no revision, so a pretrained one is known by what it holds."""
        if self.release is None:
            return None
        name = f"The autoencoder {self.release} {self.sae_id}"
        return kit.unchanged(name, digest_of(loaded(self.release, self.sae_id, None, (), "cpu")))

    def used_libraries(self) -> list[str]:
        return ["sae-lens"]

    def _require_library(self) -> None:
        if self.sae is None and importlib.util.find_spec("sae_lens") is None:
            raise pk.InputError('That needs sae-lens. In the checkout, run: pip install ".[sae]"')

    def attach(self, hooks: pk.Hooks) -> None:
        reads, writes = hooks.built.reads, hooks.built.writes
        if isinstance(sae := hooks.built.autoencoder().sae, nn.Module):
            hooks.freeze(sae.parameters())
        if reads.site == writes.site:
            hooks.edit(writes.site, self.edit, self.positions, self.heads)
            return
        waiting: deque[Tensor] = deque(maxlen=_MOST_NESTED)  # the input of each open pass

        def keep(x: Tensor, context: pk.Context) -> None:
            waiting.append(reads.read(x, context).clone())

        def drop(x: Tensor, context: pk.Context) -> None:
            if waiting:
                waiting.pop()

        hooks.observe(reads.site, keep, replayed=True)
        hooks.edit(writes.site, partial(self._transcode, waiting), self.positions, self.heads)
        hooks.observe(writes.site, drop, replayed=True)

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        return self._through_features(context.built.reads.read(x, context), x, context)

    def _transcode(self, waiting: deque[Tensor], x: Tensor, context: pk.Context) -> Tensor:
        if not waiting:
            raise pk.InputError(
                f'The transcoder writes at "{context.site}", and its `site` does not come before that.'
            )
        return self._through_features(waiting[-1], x, context)

    def _through_features(self, given: Tensor, x: Tensor, context: pk.Context) -> Tensor:
        """`given` is what the autoencoder reads, and `x` the tensor that it stands for."""
        built: Features = context.built
        coder, target = built.autoencoder(), built.writes.read(x, context)
        built.reach.check(context)
        features, reached = coder.encode(given, context), built.reach.tokens(context)
        if reached is not None:
            features = features.where(reached[..., None].to(features.device), 0)
        edited = built.features(features)
        if self.error and edited is features:
            return x
        change = coder.decode(edited, given)
        if self.error:
            change = change - coder.decode(features, given)
        else:
            change = change + coder.beside_features(features, given, context) - target.to(change)
        changed = built.writes.add(x, change)
        return changed if reached is None else context.where(reached.to(x.device), changed, x)
