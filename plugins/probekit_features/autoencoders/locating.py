"""From the names under which autoencoders know their sites to the sites of this model."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import probekit as pk
from probekit_features.autoencoders.settings import Settings, refusal

_NUMBERED = re.compile(r"(.*?)\.(\d+)(\W.*)?")
_BLOCK_ENDS = {".hook_in": "hook_resid_pre", ".hook_out": "hook_resid_post"}


class Located(NamedTuple):
    site: str
    norm: nn.Module | None = None
    """The site's value is read as this norm has it before its gain and bias."""


def is_transcoder(settings: Settings) -> bool:
    elsewhere = settings.get("hook_name_out") not in (None, settings.get("hook_name"))
    return elsewhere or "transcoder" in settings.get("architecture", "")


def input_site(model: pk.Model, name: str, settings: Settings) -> Located:
    """Where the autoencoder reads, given the option `site`. It must be its own tensor."""
    if settings.get("hook_name") is None:
        return located_or_refused(model, name, settings)
    trained = trained_site(model, "hook_name", settings)
    if name == settings["hook_name"]:
        return trained
    given = located_or_refused(model, name, settings)
    if given.site != trained.site and same_tensor(model, given.site, [trained.site]) is None:
        raise refusal(
            "hook_name",
            f'The autoencoder was trained at "{settings["hook_name"]}", and "{name}" is another '
            "site, where its features mean nothing. Give that as its `site`.",
        )
    return Located(given.site, trained.norm)


def trained_site(model: pk.Model, field: str, settings: Settings) -> Located:
    """Gemma Scope 2's transcoders say `hook_mlp_in`, and only their path shows that they read
    after the norm."""
    name, path = settings.get(field), settings.get(f"hf_{field}")
    if name is None:
        raise pk.InputError(
            f"The transcoder does not say where it writes. Set `{field}` in its metadata."
        )
    if path and field == "hook_name" and is_transcoder(settings):
        field, name = f"hf_{field}", re.sub(r"\.input$", ":input", path.removesuffix(".output"))
    if (located := _located(model, name, settings)) is None:
        raise refusal(
            field, f"The autoencoder states `{field}: {name}`, and the model has no such site."
        )
    return located


def located_or_refused(model: pk.Model, name: str, settings: Settings) -> Located:
    return _located(model, name, settings) or Located(model.find_sites(name)[0].name)


def _located(model: pk.Model, name: str, settings: Settings) -> Located | None:
    if settings.get("fold_ln"):  # the norm's gain and bias are then in the MLP's weights
        name = name.replace("mlp.hook_in", "ln2.hook_normalized")
    if sites := find(model, name):
        if len(sites) > 1:
            raise pk.InputError("sae reads one site. Write one for each, with an `id` of its own.")
        return Located(sites[0].long_name)
    if (parts := _NUMBERED.fullmatch(name)) is None:
        return None
    block, rest = f"blocks.{parts[2]}", parts[3] or ""
    if rest in (".mlp.hook_in", ".ln2.hook_normalized"):
        return _after_norm(model, block, rest == ".mlp.hook_in", settings)
    if not (ends := find(model, f"{block}.hook_resid_post")):
        return None
    if rest in _BLOCK_ENDS:
        return Located(f"{block}.{_BLOCK_ENDS[rest]}")
    path = path_of(model, ends[0].module)
    if path.split(".")[-2:] != [parts[1].rpartition(".")[2], parts[2]]:
        return None
    # The same list of blocks, in a model that an adapter or a wrapper has put under another path.
    return Located(path + rest) if find(model, path + rest) else None


def _after_norm(model: pk.Model, block: str, with_gain: bool, settings: Settings) -> Located | None:
    if not (sites := find(model, f"{block}.hook_mlp_in")):
        return None
    module = sites[0].module
    if any(weight.ndim > 1 for weight in module.parameters()):  # the MLP has no norm of its own
        return Located(path_of(model, module) + ":input") if with_gain else None
    if with_gain:
        return Located(path_of(model, module))
    # Before version 4, TransformerLens put a LayerNorm's hook after the gain unless that was folded.
    before_4 = settings.get("model_class_name") == "HookedTransformer"
    if before_4 and not settings.get("fold_ln") and isinstance(module, nn.LayerNorm):
        return None
    return Located(sites[0].name, module)


def find(model: pk.Model, name: str) -> list[Any]:
    """The sites of that name, if any."""
    try:
        return model.find_sites(name)
    except pk.InputError:
        return []


def path_of(model: pk.Model, module: nn.Module) -> str:
    return next(path for path, part in model.traits.root.named_modules() if part is module)


def same_tensor(model: pk.Model, site: str, others: Sequence[str]) -> str | None:
    """The first of `others` that has the site's values, as a block's output has the next one's input."""
    seen = on_trial(model, [site, *others])
    return next((n for n in others if torch.equal(seen[n].flatten(), seen[site].flatten())), None)


def on_trial(model: pk.Model, sites: Sequence[str], *edits: pk.Intervention) -> dict[str, Tensor]:
    """The sites' values on a few tokens, with no intervention but `edits`."""
    with model.trial() as run, model.intervene(*edits), model.capture(sites) as seen:
        run()
    return {site: seen[site].cpu() for site in sites}
