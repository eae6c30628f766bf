"""Controlled experiments on PyTorch models: change one thing, hold the rest, and measure.

The names below are the public API, with `probekit.testing`. Each is imported when it is first
used, so that `import probekit` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "components.analyses": ("Analysis", "Chart", "Finding", "OutputView", "Table", "Verdict"),
    "components.interventions": ("Edit", "Intervention"),
    "components.options": ("Many", "Options"),
    "components.probes": ("Cell", "Probe", "Reading", "Readout", "Request", "Row"),
    "components.registry": ("intervention",),
    "components.sources": ("Architecture", "Dataset"),
    "components.training": ("Objective", "Optimizer"),
    "data.codec": ("Codec",),
    "data.data": ("Data",),
    "data.splits": ("Examples", "Split", "TokenRows"),
    "errors": ("InputError", "ProbekitError", "suggest"),
    "hooks.context": ("Context",),
    "hooks.positions": ("Position",),
    "hooks.scope": ("Hooks", "Prefix"),
    "models.loading": ("Pretrained",),
    "models.model": ("Model",),
    "models.wrapping": ("wrap",),
    "patterns": ("covers",),
    "results.result": ("Result", "load"),
    "results.statistics": ("interval",),
    "running": ("run",),
    "storage": ("Cache",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

if TYPE_CHECKING:
    from probekit.components.analyses import Analysis as Analysis
    from probekit.components.analyses import Chart as Chart
    from probekit.components.analyses import Finding as Finding
    from probekit.components.analyses import OutputView as OutputView
    from probekit.components.analyses import Table as Table
    from probekit.components.analyses import Verdict as Verdict
    from probekit.components.interventions import Edit as Edit
    from probekit.components.interventions import Intervention as Intervention
    from probekit.components.options import Many as Many
    from probekit.components.options import Options as Options
    from probekit.components.probes import Cell as Cell
    from probekit.components.probes import Probe as Probe
    from probekit.components.probes import Reading as Reading
    from probekit.components.probes import Readout as Readout
    from probekit.components.probes import Request as Request
    from probekit.components.probes import Row as Row
    from probekit.components.registry import intervention as intervention
    from probekit.components.sources import Architecture as Architecture
    from probekit.components.sources import Dataset as Dataset
    from probekit.components.training import Objective as Objective
    from probekit.components.training import Optimizer as Optimizer
    from probekit.data.codec import Codec as Codec
    from probekit.data.data import Data as Data
    from probekit.data.splits import Examples as Examples
    from probekit.data.splits import Split as Split
    from probekit.data.splits import TokenRows as TokenRows
    from probekit.errors import InputError as InputError
    from probekit.errors import ProbekitError as ProbekitError
    from probekit.errors import suggest as suggest
    from probekit.hooks.context import Context as Context
    from probekit.hooks.positions import Position as Position
    from probekit.hooks.scope import Hooks as Hooks
    from probekit.hooks.scope import Prefix as Prefix
    from probekit.models.loading import Pretrained as Pretrained
    from probekit.models.model import Model as Model
    from probekit.models.wrapping import wrap as wrap
    from probekit.patterns import covers as covers
    from probekit.results.result import Result as Result
    from probekit.results.result import load as load
    from probekit.results.statistics import interval as interval
    from probekit.running import run as run
    from probekit.storage import Cache as Cache
else:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> Any:
        if name == "testing":
            return import_module("probekit.testing")
        if name not in _HOME_OF:
            raise AttributeError(f"module 'probekit' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"probekit.{_HOME_OF[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
