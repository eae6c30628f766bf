"""Helpers for those who write plugins. The manual's page on plugins says what each is for."""

from probekit.adapters.ranks.shards import whole
from probekit.adapters.ranks.tensor_parallel import whole_forward, with_update
from probekit.claims.selectors import partners
from probekit.claims.statistics import interval
from probekit.components.artifact_source import stamped
from probekit.components.datasets import FromOutputs
from probekit.data.codec import Codec
from probekit.data.columns import Column, whole_numbers, written_list
from probekit.data.frames import as_rows
from probekit.data.splits import LazyExamples, TokenRows
from probekit.data.units import units
from probekit.data.values import ClassName, Filled, Untyped
from probekit.encoding.answers import Answers
from probekit.ground.changes import override
from probekit.ground.digests import files_under
from probekit.ground.errors import suggest
from probekit.ground.options import beside_recipe, validate
from probekit.ground.patterns import covers, not_added
from probekit.ground.randomness import nth_draw
from probekit.ground.storage import Cache
from probekit.ground.tensor_files import read_tensors
from probekit.ground.words import piece as visible
from probekit.ground.words import rounded
from probekit.hooks.rules import tokenwise
from probekit.hooks.scope import WeightForm
from probekit.loading.pretrained import Pretrained
from probekit.report.baselines import baselines
from probekit.report.style import HUES
from probekit.runner.traits import Traits
from probekit.stages.continuations import continuation_probabilities
from probekit.tokens.positions import Position, Span
from probekit.usercode.pins import pinned, unchanged
from probekit.wrapping import stand_in

__all__ = [
    "HUES",
    "Answers",
    "Cache",
    "ClassName",
    "Codec",
    "Column",
    "Filled",
    "FromOutputs",
    "LazyExamples",
    "Position",
    "Pretrained",
    "Span",
    "TokenRows",
    "Traits",
    "Untyped",
    "WeightForm",
    "as_rows",
    "baselines",
    "beside_recipe",
    "continuation_probabilities",
    "covers",
    "files_under",
    "interval",
    "not_added",
    "nth_draw",
    "override",
    "partners",
    "pinned",
    "read_tensors",
    "rounded",
    "stamped",
    "stand_in",
    "suggest",
    "tokenwise",
    "unchanged",
    "units",
    "validate",
    "visible",
    "whole",
    "whole_forward",
    "whole_numbers",
    "with_update",
    "written_list",
]
