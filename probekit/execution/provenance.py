"""What a result records about how it came about."""

import platform
from typing import Any

from probekit.components.architectures import Live
from probekit.components.artifact_source import model_name
from probekit.components.datasets import Inline
from probekit.data.data import loaded_splits
from probekit.execution.keys import library_versions
from probekit.execution.plan import Plan
from probekit.ground.digests import digest
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.disclosure import Disclosure
from probekit.recipe.tree import to_python
from probekit.version import __version__


def events(plan: Plan, spec: CellSpec) -> list[dict[str, Any]]:
    """The steps after which interventions start and stop in mid-training."""
    changes = []
    for name, stage in spec.stages.items():
        if not stage.trains:
            continue
        data = plan.resources.data(spec, name)
        for label, item in spec.acting(name).items():
            where = {"stage": name, "intervention": label}
            for event, step in zip(("start", "stop"), stage.window(item, data), strict=True):
                if 0 < step < stage.length(data):
                    changes.append({**where, "event": event, "step": step})
    return changes


def _settings(spec: CellSpec, disclosure: Disclosure) -> dict[str, Any]:
    """Every option, defaults included."""
    parts = {name: getattr(spec, name) for name in ("model", "data", "stages", "interventions")}
    if spec.turned:
        parts["turned"] = {f"{name} in {stage}": x for (name, stage), x in spec.turned.items()}
    if spec.saved:
        parts["added"] = {name: saved.source for name, saved in spec.saved.items()}
    settings: dict[str, Any] = disclosure.settings(parts)
    if isinstance(spec.model, Live):
        settings["model"]["name"] = model_name(spec.model.model)
    return settings


def provenance(plan: Plan) -> dict[str, Any]:
    recipe, resources, disclosure = plan.recipe, plan.resources, plan.recipe.disclosure
    used = {
        (dataset.use, resources.data(spec, stage).digest): (dataset, resources.data(spec, stage))
        for spec in recipe.cells
        for stage in spec.stages
        if (dataset := resources.dataset(spec, stage)) and not spec.stages[stage].source
    }
    first_cells = {spec.arm: spec for spec in reversed(recipe.cells) if not spec.nudged}
    models = {resources.name(spec.model): spec.model for spec in recipe.cells if spec.model}
    fingerprints = filter(None, (model.fingerprint() for model in models.values()))
    revisions = (mark if isinstance(mark, str) else digest(mark) for mark in fingerprints)
    settings = {arm: _settings(spec, disclosure) for arm, spec in reversed(first_cells.items())}
    versions = {"probekit": __version__, "python": platform.python_version()}
    return {
        "name": recipe.name,
        "question": recipe.header.question,
        "recipe": disclosure.recipe(to_python(recipe.tree), recipe.axes),
        "settings": settings,
        "versions": versions | library_versions(),
        "revisions": list(dict.fromkeys(revisions)),
        "data": [
            {
                "use": "given" if isinstance(dataset, Inline) else dataset.use,
                "digest": data.digest,
                "splits": {name: len(split) for name, split in loaded_splits(data).items()},
                "note": disclosure.message(data.note),
            }
            for dataset, data in used.values()
        ],
        "code": plan.keys.code,
        "shared": plan.share,
    }
