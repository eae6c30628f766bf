"""Collect the plugins' entry points from `entry_points/`."""

import tomllib
from pathlib import Path

from hatchling.metadata.plugin.interface import MetadataHookInterface


class EntryPoints(MetadataHookInterface):
    def update(self, metadata: dict) -> None:
        groups = metadata.setdefault("entry-points", {})
        for file in sorted(Path(self.root, "entry_points").glob("*.toml")):
            for kind, names in tomllib.loads(file.read_text()).items():
                groups.setdefault(f"probekit.{kind}", {}).update(names)
