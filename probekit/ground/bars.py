"""Bars with the time left: in a terminal, a notebook, or as lines in a log."""

import sys
import time
from collections.abc import Mapping
from html import escape
from typing import Any

from rich import progress
from rich.console import Console

from probekit.ground.words import printable

_REDRAW, _LOG_EVERY = 0.5, 30
Task = tuple[str, str]
"""A bar's name, and what it counts."""


class Bars:
    """They appear only once the work has taken a moment."""

    def __init__(self, totals: Mapping[Task, int], shown: bool | None, wait: float = 0) -> None:
        """`shown=None` draws bars where someone is watching, and writes nothing to a log."""
        self._console = Console(stderr=True)
        watched = self._console.is_terminal or self._console.is_jupyter
        self._shown = watched if shown is None else shown
        self._period = _REDRAW if watched else _LOG_EVERY
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.completed:,.0f}/{task.total:,} {task.fields[counts]}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self._console,
            auto_refresh=False,
            speed_estimate_period=300,
        )
        self._tasks = {
            (stage, counts): self._bars.add_task(printable(stage), total=total, counts=counts)
            for (stage, counts), total in totals.items()
        }
        self._due = time.monotonic() + max(wait, self._period)
        self._drawn, self._output = False, None

    def close(self) -> None:
        if self._drawn:
            self._draw()
        if self._bars.live.is_started:
            self._bars.stop()

    def advance(self, task: Task, amount: float) -> None:
        if self._shown:
            self._bars.advance(self._tasks[task], amount)
            if time.monotonic() >= self._due:
                self._draw()
                self._due, self._drawn = time.monotonic() + self._period, True

    def _draw(self) -> None:
        if self._console.is_jupyter:  # rich would need widgets there
            from IPython.display import HTML, display

            bars = HTML("<br>".join(map(_html, self._bars.tasks)))
            self._output = self._output or display(bars, display_id=True)
            self._output.update(bars)  # type: ignore[attr-defined]
        elif self._console.is_terminal:
            self._bars.start()
            self._bars.refresh()
        else:
            print("; ".join(map(_words, self._bars.tasks)), file=sys.stderr, flush=True)


def _words(task: Any) -> str:
    left = task.time_remaining
    remaining = f", {int(left) // 60}:{int(left) % 60:02} left" if left else ""
    return f"{task.description}: {task.completed:,.0f}/{task.total:,} {task.fields['counts']}{remaining}"


def _html(task: Any) -> str:
    bar = f'<progress value="{task.completed}" max="{task.total}"></progress>'
    return f"{bar} {escape(_words(task))}"
