"""An added module as an artifact, which another model can load.

Beside the tensors it holds what the module was built from, so that weights are never loaded into
an intervention that would use them differently.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import PrivateAttr
from torch import Tensor, nn

from probekit.components.artifact_source import (
    ArtifactSource,
    fitted_inputs,
    stamped,
    with_fitted_inputs,
)
from probekit.components.interventions import Intervention
from probekit.data.data import LatestData
from probekit.data.splits import Split
from probekit.ground.contents import content_digest
from probekit.ground.errors import InputError, suggest
from probekit.ground.notes import collected
from probekit.ground.options import Component, plain, validate
from probekit.model import Model, preparer_of, runner_of
from probekit.results.artifacts import Artifact
from probekit.runner.added import attributes_of
from probekit.runner.building import NOT_BUILT_FROM, knobs_of


class Saved(Component):
    """The weights with which an intervention's module starts.

    The file is read once, here. So a job carries its contents, and needs no shared disk.
    """

    source: ArtifactSource
    _artifact: Artifact = PrivateAttr()

    @classmethod
    def read(cls, source: ArtifactSource) -> Self:
        saved = cls(source=source)
        saved._artifact = artifact = _artifact_of(source)
        if "options" not in artifact.about:
            raise InputError(
                f"{artifact.name} is not a saved module. Save one with pk.save_added, or with "
                "`save_weights: added` in a `train` stage."
            )
        return saved

    def fingerprint(self) -> object:
        return content_digest([self._artifact, self._artifact.about])

    @property
    def fitted_on(self) -> frozenset[str]:
        return fitted_inputs(self._artifact)

    @property
    def is_trained(self) -> bool:
        return bool(self._artifact.about.get("trained", True))

    def load_into(self, model: Model, name: str, item: Intervention, built: Any) -> None:
        """`built` is what the intervention's `build` has returned."""
        if not isinstance(built, nn.Module):
            raise InputError(f"{name} adds no module to the model, so it cannot load one.")
        artifact = self.source.model_copy(update={"path": None, "given": self._artifact}).load(
            model
        )
        _require_options(name, item, artifact)
        _require_shapes(name, built, artifact)
        stored = built.state_dict()
        built.load_state_dict({key: artifact[key] for key in stored})
        with torch.no_grad():
            for key, buffer in built.named_buffers():
                if key not in stored:
                    buffer.copy_(artifact[key])
        _require_attributes(name, built, artifact)


def save_added(model: Model, id: str, path: str | PathLike[str]) -> None:
    """Save the module `model.added[id]` as a safetensors file, for `load_added` or a recipe.

    An untrained module does not replace a file, unless that holds an untrained one too.
    """
    kept = runner_of(model).added.kept(id)
    if kept is None:
        raise InputError(f'The model has no added module "{id}". {suggest(id, model.added)}')
    artifact = as_artifact(model, id, kept.origin.item, kept.module)
    if not kept.is_trained:
        require_no_training_in(Path(path).expanduser(), id)
        artifact = replace(artifact, about={**artifact.about, "trained": False})
    with_fitted_inputs(artifact, kept.fitted_on or ()).save(path)


def require_no_training_in(file: Path, name: str) -> None:
    """Before the untrained module of `name` is written there."""
    with suppress(InputError):  # a file that cannot be read may hold anything
        if not file.exists() or not Artifact.load(file).about.get("trained", True):
            return
    raise InputError(
        f"The module of {name} is untrained, and would replace {file}. To load that file, use "
        "pk.load_added. To save the untrained module, choose another path, or delete the file."
    )


def load_added(
    model: Model,
    item: Intervention,
    saved: str | PathLike[str] | Artifact,
    *,
    data: Any = None,
    seed: int = 0,
    any_model: bool = False,
) -> None:
    """Build an intervention's module, and give it saved weights, for `model.intervene` and `pk.run`.

    `data` and `seed` are as in `intervene`. `any_model` takes weights from another model.
    """
    name, runner = item.id or item.use, runner_of(model)
    if any(scope.name == name for scope in runner.manager.scopes()):
        raise InputError(f"{name} is attached. Load its module before you enter its block.")
    if runner.added.is_trained(name):
        raise InputError(
            f"{name} already has a trained module. To load these weights beside it, give the "
            f'intervention another `id`. To throw it away, run: del model.added["{name}"]'
        )
    where = {"given": saved} if isinstance(saved, Artifact) else {"path": saved}
    weights = Saved.read(validate(ArtifactSource, "load_added", where | {"any_model": any_model}))
    given = LatestData().read(data)
    with (
        runner.added.temporary(),
        collected([]),
    ):  # so that weights which are refused leave no trace
        trial = preparer_of(model).bind(item, name, given, seed)
        weights.load_into(model, name, trial.item, trial.built)
    bound = preparer_of(model).bind(item, name, given, seed, keep=True)
    weights.load_into(model, name, bound.item, bound.built)
    runner.added.note_loaded(name, weights.fitted_on)


def as_artifact(
    model: Model | None,
    name: str,
    item: Intervention,
    module: nn.Module,
    fitted_on: Sequence[Split] = (),
) -> Artifact:
    tensors = _stored(module)
    if others := [key for key, value in tensors.items() if not isinstance(value, Tensor)]:
        raise InputError(f'The module of {name} cannot be saved: "{others[0]}" is not a tensor.')
    about = {"options": _options(item), "attributes": _attributes(module)}
    return stamped(Artifact(name, tensors, about), model, fitted_on)


def _stored(module: nn.Module) -> dict[str, Any]:
    return dict(module.named_buffers()) | module.state_dict()


def _artifact_of(source: ArtifactSource) -> Artifact:
    return Artifact.load(source.path) if source.path else source.given


def _options(item: Intervention) -> dict[str, Any]:
    """The file may be sent on, so a value that may be private is known by its digest."""
    options: dict[str, Any] = {"use": type(item).__name__}
    for name, value in item:
        if name in NOT_BUILT_FROM or name in knobs_of(item):
            continue
        if isinstance(value, ArtifactSource):  # the same, whether from a stage or from a file
            value = _artifact_of(value), value.tensor
        value = plain(value, content_digest)
        shown = name == "site" or isinstance(value, int | float | None)
        options[name] = value if shown else {"digest": content_digest(value)}
    return options


def _attributes(module: nn.Module) -> dict[str, str]:
    return {name: content_digest(value) for name, value in attributes_of(module).items()}


def _require_options(name: str, item: Intervention, artifact: Artifact) -> None:
    saved = artifact.about["options"]
    for option, value in _options(item).items():
        if saved.get(option, value) != value:
            was = "another value" if isinstance(saved[option], dict) else saved[option]
            raise InputError(
                f"{name} differs from the saved module in `{option}`, which was {was} when it was "
                "trained. Only the plugin's `knobs` may differ."
            )


def _require_shapes(name: str, built: nn.Module, artifact: Artifact) -> None:
    ours = {key: list(tensor.shape) for key, tensor in _stored(built).items()}
    saved = {key: list(tensor.shape) for key, tensor in artifact.items()}
    for key in ours | saved:
        if ours.get(key) != saved.get(key):
            raise InputError(
                f'The saved module does not fit {name}: its "{key}" is {saved.get(key, "absent")}, '
                f"and that of {name} is {ours.get(key, 'absent')}. Use the data and the version of "
                "the plugin that it was built with."
            )


def _require_attributes(name: str, built: nn.Module, artifact: Artifact) -> None:
    saved = artifact.about["attributes"]
    for key, value in _attributes(built).items():
        if saved.get(key, value) != value:  # a later torch may give a layer further ones
            raise InputError(
                f'The saved module had another "{key}" than {name} builds, and only parameters and '
                "buffers are saved. Build it from the same data and seed, or have the plugin keep "
                "that value in a buffer."
            )
