"""What a result records about how it came about."""

import platform
from datetime import UTC, datetime
from os import PathLike
from typing import Any

import probekit
from probekit.components.options import plain
from probekit.components.sources import Inline
from probekit.digests import digest
from probekit.execution.keys import library_versions
from probekit.execution.plan import Plan
from probekit.recipe.setup import Setup
from probekit.recipe.tree import to_python
from probekit.stages.train import Train


def events(plan: Plan, setup: Setup) -> list[dict[str, Any]]:
    """The steps after which interventions start and stop in mid-training."""
    found = []
    for name, stage in setup.stages.items():
        if not isinstance(stage, Train):
            continue
        for label, item in setup.acting(name).items():
            data = plan.bench.data(setup, name)
            for event, step in zip(("start", "stop"), stage.window(item, data), strict=True):
                if 0 < step < stage.length(data):
                    found.append(
                        {"stage": name, "intervention": label, "event": event, "step": step}
                    )
    return found


def provenance(plan: Plan) -> dict[str, Any]:
    recipe, bench = plan.recipe, plan.bench
    used = {
        (source.use, bench.data(setup, stage).digest): (source, bench.data(setup, stage))
        for setup in recipe.cells
        for stage in setup.stages
        if (source := bench.source(setup, stage))
    }
    first_cells = {setup.arm: setup for setup in reversed(recipe.cells)}
    models = {bench.name(setup.model): setup.model for setup in recipe.cells if setup.model}
    return {
        "name": recipe.name,
        "question": recipe.header.question,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "recipe": plain(to_python(recipe.tree), _named),
        "settings": {arm: setup.describe() for arm, setup in reversed(first_cells.items())},
        "versions": {"probekit": probekit.__version__, "python": platform.python_version()}
        | library_versions(),
        "revisions": list(
            dict.fromkeys(
                f if isinstance(f, str) else digest(f)
                for m in models.values()
                if (f := m.fingerprint())
            )
        ),
        "data": [
            {
                "use": "given" if isinstance(source, Inline) else source.use,
                "digest": data.digest,
                "splits": {name: len(split) for name, split in data.splits.items()},
                "note": data.note,
            }
            for source, data in used.values()
        ],
        "shared": plan.share,
    }


def _named(value: Any) -> str:
    name = getattr(value, "__name__", type(value).__name__)
    return str(value) if isinstance(value, PathLike) else f"<{name}>"
