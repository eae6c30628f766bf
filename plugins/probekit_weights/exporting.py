"""Writing a model with its interventions as a folder that loads without probekit."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import probekit as pk
from probekit_weights import formats
from probekit_weights.folders import replacing, withhold_private
from probekit_weights.trials import trial_arguments


class Export(pk.Probe):
    """Write the cell's model, with its interventions, as a folder that transformers or PEFT loads.

    It is `result.artifact("export").folder`. A `train` stage writes it after its last step.
    """

    metrics: ClassVar = ()
    makes: ClassVar = ("export",)
    writes_files: ClassVar = True

    merge: bool | None = None
    """True writes a whole model, and false an adapter. Default: an adapter if that is all that
    differs from the model as it is stored."""

    def check(self, cell: pk.Cell) -> None:
        formats.pretrained_in(cell.model.traits.root)

    def check_attached(self, cell: pk.Cell) -> None:
        cell.model.weight_forms()

    def measure(self, cell: pk.Cell) -> Iterator[pk.Artifact]:
        if not cell.last_step:
            return
        folder = cell.new_folder()
        try:
            _write(cell.model, folder, self.merge)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        kind = "adapter" if (folder / "adapter_config.json").exists() else "model"
        yield pk.Artifact("export", {}, {"kind": kind}, cell.stored_once(folder))


def export(model: pk.Model, path: str | PathLike[str], *, merge: bool | None = None) -> Path:
    """Write the model, with the interventions that are attached now, into the folder `path`.

        with model.intervene(orthogonalise):
            probekit_weights.export(model, "without_refusal")

    `merge=True` writes a whole model, and `False` an adapter. By default it is an adapter if that is
    all that differs from the model as it is stored. The folder is loaded again and its logits are
    compared with the model's, before it takes the place of an earlier export.
    """
    if not isinstance(model, pk.Model):
        raise pk.InputError(f"export takes what pk.wrap returns, not a {type(model).__name__}.")
    if model.added and not model.weight_forms():
        raise pk.InputError(
            f"The added module {next(iter(model.added))} is not attached, so the export would lack it. "
            "Export inside its `with model.intervene(...)` block. For the model without it, export "
            "pk.wrap(model.module, model.tokenizer)."
        )
    return _write(model, Path(path).expanduser().resolve(), merge)


def _write(model: pk.Model, folder: Path, merge: bool | None) -> Path:
    root = model.traits.root
    inner, forms = formats.pretrained_in(root), model.weight_forms()
    _require_exportable(model, folder)
    with replacing(folder, formats.has_trained_lora(model)) as new, _apart(model):
        adapter, base = _adapter(root, list(forms.values()), merge)
        if adapter is None:
            formats.write_model(root, list(forms.values()), new)
        else:
            adapter.write(model, new)
        _write_tokenizer(model.tokenizer, new)
        withhold_private(new)
        if adapter is None:
            _require_same(model, formats.load(inner, new), list(forms))
        elif base is not None and not formats.is_quantized(root):
            import peft

            loaded = peft.PeftModel.from_pretrained(base, new, torch_device="cpu")
            _require_same(model, loaded.eval(), list(forms))
    return folder


def _require_exportable(model: pk.Model, folder: Path) -> None:
    root = model.traits.root
    source = formats.pretrained_in(root).name_or_path
    if source and Path(source).resolve() == folder:
        raise pk.InputError(f"The model was loaded from {folder}. Export it to another folder.")
    for name, parameter in root.named_parameters():
        if parameter.is_meta or hasattr(parameter, "device_mesh"):
            raise pk.InputError(
                f'"{name}" is offloaded or sharded, and export needs whole weights in memory. Save '
                "what was trained, and export it from a model that is loaded in one process."
            )


@contextmanager
def _apart(model: pk.Model) -> Iterator[None]:
    """In the weights' own precision, with no progress bar, and leaving the random state alone."""
    from transformers.utils import logging

    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with (
            model.evaluating(),
            torch.autocast(model.device.type, enabled=False),
            torch.random.fork_rng(devices=[]),
        ):
            yield
    finally:
        if shown:
            logging.enable_progress_bar()


def _adapter(
    root: nn.Module, forms: list[Any], merge: bool | None
) -> tuple[formats.Adapter | None, Any]:
    """The adapter to write, with its stored base. None stands for a whole model."""
    adapter = None if merge else formats.Adapter.of(root, forms)
    if adapter is None and merge is False:
        raise pk.InputError(
            "`merge: false` writes an adapter, so one adapter must be the only change to the model. "
            "Leave `merge` out to write the whole model."
        )
    if adapter is None:
        return None, None
    base = formats.stored_base(root)
    if base is None:
        return (adapter if merge is False else None), None
    if (changed := formats.difference(root, base)) is None:
        return adapter, base
    if merge is False:
        raise pk.InputError(
            f'"{changed}" is no longer as the base model stores it, and an adapter would lose that. '
            "Leave `merge` out to write the whole model."
        )
    return None, None


def _write_tokenizer(tokenizer: Any, folder: Path) -> None:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    if isinstance(tokenizer, Tokenizer):
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
    elif tokenizer is not None:
        pk.note(
            f"The export has no tokenizer: transformers cannot load a {type(tokenizer).__name__}."
        )


def _require_same(model: pk.Model, loaded: nn.Module, names: list[str]) -> None:
    """Compare the two on a few tokens."""
    args, named = trial_arguments(model)
    ours = model.module(*args, **named)[0].cpu()
    theirs = loaded(*map(_on_cpu, args), **{k: _on_cpu(v) for k, v in named.items()})[0]
    scale = (ours.float() - ours.float().mean(-1, keepdim=True)).norm(dim=-1)
    if ours.shape[-1] < 4:  # a classifier's few scores may all be alike
        scale = ours.float().norm(dim=-1).clamp(min=1)
    errors = (ours.float() - theirs.float()).norm(dim=-1) / scale.clamp(min=1e-12)
    # In 16 bits, rounding alone may send a token to another expert.
    is_coarse = any(parameter.itemsize == 2 for parameter in loaded.parameters())
    error, allowed = (errors.median(), 0.1) if is_coarse else (errors.max(), 5e-3)
    if not error <= allowed:
        cause = "The model may have hooks, layers or settings that transformers does not save"
        if names:
            cause += f", or the form as weights of {' or '.join(names)} may be wrong"
        raise pk.InputError(
            f"The export would give logits that are off by {float(error):.1%}, so nothing was "
            f"written. {cause}."
        )


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
