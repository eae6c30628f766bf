"""Questions about the option `positions`."""

from collections.abc import Sequence

import probekit as pk
from probekit import kit

__all__ = ["check_spans", "prompt_positions"]


def prompt_positions(positions: Sequence[kit.Position]) -> tuple[kit.Position, ...] | None:
    """The positions, if a bare prompt has all of them."""
    return None if {"generated", "prefix", "all"} & set(positions) else tuple(positions)


def check_spans(model: pk.Model, examples: pk.Split, positions: Sequence[kit.Position]) -> None:
    """Refuse a span that some example lacks, before any work."""
    if spans := [position for position in positions if isinstance(position, kit.Span)]:
        model.find_positions(examples, spans)
