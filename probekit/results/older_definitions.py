"""Definitions for a folder that stores none. Only probekit's own probes are asked, and their options
are not validated, so no code that the recipe names is run."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from importlib.metadata import entry_points
from typing import Any

from probekit.claims.recovered import Recovered
from probekit.ground.options import as_tuple, snake_case
from probekit.ground.paths import Paths
from probekit.results.definitions import OF_TRAINING, Stated, gathered


def definitions(run: Mapping[str, Any], metrics: Collection[str]) -> dict[str, str]:
    written = as_tuple(run["recipe"].get("recovered")) or ()
    texts = gathered(_stated(run), list(map(Recovered.model_validate, written)), metrics)
    return {metric: Paths().in_text(text) for metric, text in texts.items()}


def _stated(run: Mapping[str, Any]) -> Iterator[Stated]:
    shipped = _shipped(run["recipe"])
    for arm, settings in run["settings"].items():
        for name, stage in settings["stages"].items():
            place = {"stage": name, "arm": arm}
            for options in stage["probes"]:
                if (use := options["use"]) in shipped:
                    probe = shipped[use].load().model_construct(**options)
                    yield place | {"probe": options.get("name") or use}, probe.metric_definitions
            if stage["use"] == "train":
                yield place | {"probe": "train"}, OF_TRAINING


def _shipped(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """The entry points of the names that cannot have meant a probe of the user's own."""
    if recipe.get("plugins"):
        return {}
    classes = set(map(snake_case, re.findall(r'"<(\w+)>"', json.dumps(recipe))))
    points = entry_points(group="probekit.probes")
    ours = (point for point in points if point.dist and point.dist.name == "probekit-lab")
    return {point.name: point for point in ours if point.name not in classes}
