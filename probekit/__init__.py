"""Controlled experiments on PyTorch models: change one thing, hold the rest, and measure.

The names below are the public API, with `probekit.testing`. Each is imported when it is first
used, so that `import probekit` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from probekit.version import __version__ as __version__

_HOMES = {
    "adapters.answers": ("Answers",),
    "adapters.loading": ("Pretrained",),
    "charting": ("figure",),
    "comparing": ("compare",),
    "components.analyses": ("Analysis",),
    "components.cell": ("Cell",),
    "components.interventions": ("Edit", "Intervention"),
    "components.probes": ("Answering", "Combined", "Probe", "Reading", "Readout", "Request", "Row"),
    "components.registry": ("intervention",),
    "components.sources": ("Architecture", "Dataset"),
    "components.training": ("Objective", "Optimizer"),
    "data.codec": ("Codec",),
    "data.columns": ("Column", "whole_numbers"),
    "data.data": ("Data",),
    "data.splits": ("Examples", "Split", "TokenRows", "as_rows"),
    "data.units": ("units",),
    "data.values": ("ClassName", "Untyped"),
    "digests": ("files_under",),
    "errors": ("InputError", "ProbekitError", "suggest"),
    "hooks.call": ("Prefix",),
    "hooks.context": ("Context",),
    "model": ("Hooks", "Model"),
    "notes": ("note",),
    "options": ("Many", "Options", "beside_recipe"),
    "patterns": ("covers",),
    "report.findings": ("Chart", "Charts", "Finding", "OutputView", "Shaded", "Table", "Verdict"),
    "report.baselines": ("baselines",),
    "results.artifacts": ("Artifact",),
    "components.artifacts": ("ArtifactSource",),
    "results.estimates": ("mean_interval",),
    "results.result": ("Result", "load"),
    "results.scales": ("Scale",),
    "results.statistics": ("interval",),
    "running": ("run",),
    "stages.metric": ("Metric",),
    "storage": ("Cache",),
    "tokens.mirrors": ("on_host",),
    "data.media": ("Media",),
    "tokens.positions": ("Position",),
    "tokens.spans": ("Span",),
    "usercode.functions": ("NamedFunction",),
    "usercode.pins": ("pinned", "unchanged"),
    "wrapping": ("wrap",),
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

if TYPE_CHECKING:
    from probekit.adapters.answers import Answers as Answers
    from probekit.adapters.loading import Pretrained as Pretrained
    from probekit.charting import figure as figure
    from probekit.comparing import compare as compare
    from probekit.components.analyses import Analysis as Analysis
    from probekit.components.artifacts import ArtifactSource as ArtifactSource
    from probekit.components.cell import Cell as Cell
    from probekit.components.interventions import Edit as Edit
    from probekit.components.interventions import Intervention as Intervention
    from probekit.components.probes import Answering as Answering
    from probekit.components.probes import Combined as Combined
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
    from probekit.data.columns import Column as Column
    from probekit.data.columns import whole_numbers as whole_numbers
    from probekit.data.data import Data as Data
    from probekit.data.media import Media as Media
    from probekit.data.splits import Examples as Examples
    from probekit.data.splits import Split as Split
    from probekit.data.splits import TokenRows as TokenRows
    from probekit.data.splits import as_rows as as_rows
    from probekit.data.units import units as units
    from probekit.data.values import ClassName as ClassName
    from probekit.data.values import Untyped as Untyped
    from probekit.digests import files_under as files_under
    from probekit.errors import InputError as InputError
    from probekit.errors import ProbekitError as ProbekitError
    from probekit.errors import suggest as suggest
    from probekit.hooks.call import Prefix as Prefix
    from probekit.hooks.context import Context as Context
    from probekit.model import Hooks as Hooks
    from probekit.model import Model as Model
    from probekit.notes import note as note
    from probekit.options import Many as Many
    from probekit.options import Options as Options
    from probekit.options import beside_recipe as beside_recipe
    from probekit.patterns import covers as covers
    from probekit.report.baselines import baselines as baselines
    from probekit.report.findings import Chart as Chart
    from probekit.report.findings import Charts as Charts
    from probekit.report.findings import Finding as Finding
    from probekit.report.findings import OutputView as OutputView
    from probekit.report.findings import Shaded as Shaded
    from probekit.report.findings import Table as Table
    from probekit.report.findings import Verdict as Verdict
    from probekit.results.artifacts import Artifact as Artifact
    from probekit.results.estimates import mean_interval as mean_interval
    from probekit.results.result import Result as Result
    from probekit.results.result import load as load
    from probekit.results.scales import Scale as Scale
    from probekit.results.statistics import interval as interval
    from probekit.running import run as run
    from probekit.stages.metric import Metric as Metric
    from probekit.storage import Cache as Cache
    from probekit.tokens.mirrors import on_host as on_host
    from probekit.tokens.positions import Position as Position
    from probekit.tokens.spans import Span as Span
    from probekit.usercode.functions import NamedFunction as NamedFunction
    from probekit.usercode.pins import pinned as pinned
    from probekit.usercode.pins import unchanged as unchanged
    from probekit.wrapping import wrap as wrap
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
