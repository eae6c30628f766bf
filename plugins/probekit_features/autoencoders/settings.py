"""An autoencoder's configuration in sae-lens. Each field is honoured, only a record, or refused."""

import dataclasses
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import probekit as pk
from probekit import kit

Settings = Mapping[str, Any]
"""The fields of the configuration, of its `metadata` and of `model_from_pretrained_kwargs`."""

_HONOURED = {
    *("architecture", "d_in", "d_out", "normalize_activations", "model_name", "model_class_name"),
    *("hook_name", "hook_name_out", "hf_hook_name", "hf_hook_name_out"),
    *("hook_head_index", "hook_head_index_out"),
    *("prepend_bos", "exclude_special_tokens", "seqpos_slice", "context_size"),
    *("center_writing_weights", "fold_ln", "fold_value_biases"),
}
_APPLIED_BY_ITS_OWN_CODE = {
    *("d_sae", "dtype", "device", "apply_b_dec_to_input", "reshape_activations"),
    *("k", "rescale_acts_by_decoder_norm"),
    *("residual_threshold", "max_iterations", "stop_on_duplicate_support"),
    *("n_heads", "n_attn_layers", "bottleneck_factor", "sae_diff_type", "kval_topk"),
    *("tied_weights", "activation_normalization_factor"),
}
_RECORDS = {
    *("sae_lens_version", "sae_lens_training_version", "neuronpedia_id", "l0", "num_dead_features"),
    *("training_architecture", "training_architecture_details"),
    *("dataset_path", "sequence_separator_token", "disable_concat_sequences"),
    # How the model was loaded, where that leaves its activations as they are.
    *("center_unembed", "torch_dtype", "device_map", "n_devices", "move_to_device"),
    *("attn_implementation", "trust_remote_code", "local_files_only", "cache_dir"),
}
_NEVER_APPLIED = {
    "expected_average_only_in": "fold_activation_norm_scaling_factor",
    "covariance_whitening": "fold_activation_whitening",
}
"""Kinds of `normalize_activations` that only sae-lens's trainer applies, and what folds each in."""


def refusal(field: str, problem: str) -> pk.InputError:
    return pk.InputError(f"{problem} To use it even so, give sae `ignore: {field}`.")


def settings_of(sae: Any, folder: Path | None, ignored: Collection[str]) -> Settings:
    """An object that is not of sae-lens states at most its width."""
    if folder:
        return _settings_in(folder, ignored)
    config: Any = getattr(sae, "cfg", None)
    if not hasattr(config, "metadata") or not hasattr(config, "architecture"):
        return {"d_in": getattr(config, "d_in", None)}
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    return _checked(config.to_dict(), defaults, ignored)


def _settings_in(folder: Path, ignored: Collection[str]) -> Settings:
    """From the file itself, since sae-lens drops the fields that it does not know."""
    from sae_lens.loading import pretrained_sae_loaders as loaders

    try:
        written = loaders.get_sae_lens_config_from_disk(folder)
        config = loaders.handle_config_defaulting(written)
    except (OSError, ValueError, KeyError) as error:
        raise pk.InputError(f"sae-lens could not load {folder}: {error}") from error
    for name in ("activation_fn", "activation_fn_str"):  # of old files; any other is read as relu
        if written.get(name, "relu") not in ("relu", "topk"):
            config = config | {name: written[name]}
    return _checked(config, {}, ignored)


def _checked(
    config: Mapping[str, Any], defaults: Mapping[str, Any], ignored: Collection[str]
) -> Settings:
    stated = dict(config)
    for nested in ("metadata", "model_from_pretrained_kwargs"):
        stated = (stated.pop(nested, None) or {}) | stated
    known = _HONOURED | _APPLIED_BY_ITS_OWN_CODE | _RECORDS | _training_fields()
    for name in ignored:
        if name not in stated and name not in known:
            raise pk.InputError(
                f'`ignore` names "{name}", which the autoencoder does not state. '
                f"{kit.suggest(name, stated)}"
            )
        if name in _APPLIED_BY_ITS_OWN_CODE or name in ("d_in", "d_out", "architecture"):
            raise pk.InputError(f"`{name}` is part of the autoencoder, and cannot be ignored.")
    settings = {name: value for name, value in stated.items() if name not in ignored}
    for name, value in settings.items():
        changed = value != defaults[name] if name in defaults else bool(value)
        if changed and name not in known:
            raise refusal(
                name,
                f"The autoencoder states `{name}: {value!r:.60}`, which probekit cannot apply.",
            )
    if (scaling := settings.get("normalize_activations")) in _NEVER_APPLIED:
        raise refusal(
            "normalize_activations",
            f"The autoencoder states `normalize_activations: {scaling}`, and lacks the statistics "
            f"to scale its input by. Fold them into its weights with `{_NEVER_APPLIED[scaling]}`.",
        )
    if "batchtopk" in settings["architecture"]:
        raise pk.InputError(
            f"Under `architecture: {settings['architecture']}` a token's features depend on its "
            "batch. Use the autoencoder that its `save_inference_model` writes."
        )
    return settings


def _training_fields() -> set[str]:
    """Such as `l1_coefficient`, which a checkpoint of the training holds as well."""
    from sae_lens.registry import SAE_TRAINING_CLASS_REGISTRY

    configs = [config for _, config in SAE_TRAINING_CLASS_REGISTRY.values()]
    return {field.name for config in configs for field in dataclasses.fields(config)}


def require_model(settings: Settings, model: pk.Model) -> None:
    """A name of the Hub says which model it is. A folder's name does not, on either side."""
    module = getattr(model.traits.root, "original_model", model.traits.root)
    ours = getattr(getattr(module, "config", None), "name_or_path", "")
    theirs = settings.get("model_name", "")
    for name in (ours, theirs):
        if not name or name.startswith(("/", ".", "~")) or Path(name).is_dir():
            return
    if _without_owner(ours) != _without_owner(theirs):
        raise refusal(
            "model_name", f'The autoencoder was trained on "{theirs}", and this model is "{ours}".'
        )


def _without_owner(name: str) -> str:
    """TransformerLens has names of its own, such as `gpt2-small`."""
    from transformer_lens.supported_models import get_official_model_name

    with suppress(ValueError):
        name = get_official_model_name(name)
    return name.rpartition("/")[2].lower()
