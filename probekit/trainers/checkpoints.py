"""What a trainer's checkpoint lacks, in a folder `probekit` beside the weights.

Each added module has a file, as `pk.save_added` writes it. One more says what resuming needs.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from probekit.adapters.ranks.shards import is_shard, whole
from probekit.components.artifact_source import ArtifactSource, with_fitted_inputs
from probekit.components.saved_modules import Saved, as_artifact, require_no_training_in
from probekit.ground.errors import InputError, StorageError
from probekit.ground.patterns import ADDED
from probekit.ground.tensor_files import open_tensors, save_tensors
from probekit.model import Model, runner_of
from probekit.runner.building import BuiltIntervention
from probekit.runner.ranks import own_part

_FOLDER = "probekit"
_PROGRESS = "to.resume.safetensors"
"""No intervention's id has a dot."""


def folder_of(resume_from_checkpoint: Any, output_dir: str) -> Path | None:
    from transformers.trainer_utils import get_last_checkpoint

    if resume_from_checkpoint is True:
        resume_from_checkpoint = get_last_checkpoint(output_dir)
    return Path(resume_from_checkpoint) if resume_from_checkpoint else None


def _file(folder: Path, bound: BuiltIntervention) -> Path:
    return folder / _FOLDER / f"{bound.name}.safetensors"


def require_nothing_lost(folder: Path, model: Model, bound: Sequence[BuiltIntervention]) -> None:
    for one in bound:
        kept = runner_of(model).added.kept(one.name)
        if kept is not None and not kept.is_trained:
            require_no_training_in(_file(folder, one), one.name)


def save_modules(
    folder: Path, model: Model, bound: Sequence[BuiltIntervention], writes: bool
) -> None:
    """Only one rank `writes`, so it cannot take samples of sharded weights to know the model by."""
    if not writes:
        return
    is_whole = not any(map(is_shard, model.parameters()))
    for one in bound:
        kept = runner_of(model).added.kept(one.name)
        if kept is None:
            continue
        with runner_of(model).bare():  # another intervention may have set its attributes
            artifact = as_artifact(model if is_whole else None, one.name, one.item, kept.module)
            artifact = replace(artifact, about={**artifact.about, "trained": kept.is_trained})
        (folder / _FOLDER).mkdir(parents=True, exist_ok=True)
        with_fitted_inputs(artifact, kept.fitted_on or ()).save(_file(folder, one))


def require_modules(folder: Path, bound: Sequence[BuiltIntervention]) -> None:
    for one in bound:
        if one.adds_module and folder.is_dir() and not _file(folder, one).is_file():
            raise InputError(
                f"{folder} has no module of {one.name}, so training cannot resume there. Give "
                "pk.callback the interventions that it had then, or start anew from those weights."
            )


def load_modules(folder: Path, model: Model, bound: Sequence[BuiltIntervention]) -> None:
    for one in bound:
        if one.adds_module:
            source = ArtifactSource.model_validate({"path": _file(folder, one), "any_model": True})
            Saved.read(source).load_into(model, one.name, one.item, one.built)


def named_tensors(model: Model) -> dict[str, Tensor]:
    """By their names in `state_dict`."""
    named: dict[str, Tensor] = {}
    for prefix, module in (("", model.module), (ADDED.rstrip("."), model.added)):
        named |= dict(module.named_parameters(prefix)) | dict(module.named_buffers(prefix))
    return named


def saved_in_another_form(model: Model) -> dict[str, Tensor]:
    """The tensors that an intervention has `state_dict` change, as a reseed reorders a table. The
    optimizer's state goes with them as they are."""
    stored = model.state_dict(added=True)
    return {
        name: whole(x.detach())
        for name, x in named_tensors(model).items()
        if name in stored and own_part(stored[name]).data_ptr() != own_part(x).data_ptr()
    }


def save_progress(folder: Path, tensors: dict[str, Tensor], overwritten: Collection[str]) -> None:
    path = folder / _FOLDER / _PROGRESS
    if tensors or overwritten:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_tensors(path, tensors, {"overwritten": sorted(overwritten)})
    else:
        path.unlink(missing_ok=True)  # of an earlier run in this folder


def load_progress(folder: Path) -> tuple[int, dict[str, Tensor], list[str]]:
    """The checkpoint's step, and what `save_progress` was given."""
    path = folder / _FOLDER / _PROGRESS
    if not path.exists():
        return 0, {}, []
    try:
        step = json.loads((folder / "trainer_state.json").read_text())["global_step"]
        with open_tensors(path) as file:
            return (
                step,
                {name: file.tensor(name) for name in file.names},
                file.header["overwritten"],
            )
    except OSError as error:
        raise StorageError(f"Could not read {path}: {error}. Use another checkpoint.") from error
