"""Which of a run's definitions belong under a chart, a table or the claims."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from probekit.ground.words import listed

_NOT_SHOWN = ("kind", "cells", "metrics", "body", "csv", "link", "config", "$schema")


class Definitions:
    def __init__(self, texts: Mapping[str, str], labels: Mapping[str, str]) -> None:
        """`texts` are by metric. `labels` are the names that charts show for some metrics."""
        self._texts, self._labels = texts, labels
        self._spelt = {_as_words(metric): metric for metric in texts}
        names = "|".join(map(re.escape, sorted(self._spelt, key=len, reverse=True)))
        self._names = re.compile(rf"(?<!\w)(?:{names or '(?!)'})(?!\w)")

    def of_finding(self, finding: Mapping[str, Any]) -> dict[str, str]:
        """Of the metrics that it names. If it speaks of those that its analysis read in other words,
        as "the gap" for `bin_gap`, then of all that were read."""
        if finding["kind"] == "problem":
            return {}
        named, read = self._named(finding), set(finding.get("metrics", ()))
        names_what_was_read = bool(named) and named <= read
        return self.of(named if names_what_was_read or not read else read)

    def of_verdicts(
        self, claims: Iterable[Mapping[str, Any]], findings: Iterable[Mapping[str, Any]]
    ) -> dict[str, str]:
        return self.of(set[str]().union(*map(_claimed, claims), *map(self._named, findings)))

    def _named(self, finding: Mapping[str, Any]) -> set[str]:
        words = _as_words("\n".join(set(_texts_in(finding))))
        return {self._spelt[name] for name in self._names.findall(words)}

    def of(self, metrics: Collection[str]) -> dict[str, str]:
        """By the names that the reader sees. Metrics that are defined alike share an entry."""
        names: dict[str, list[str]] = {}
        for metric, text in self._texts.items():
            label = self._labels.get(metric)
            names.setdefault(text, []).append(f"{metric} ({label})" if label else metric)
        shown = (text for metric, text in self._texts.items() if metric in metrics)
        return {listed(names[text]): text for text in shown}


def mentioned_metrics(run: Mapping[str, Any], column: Iterable[str]) -> set[str]:
    """Those in the table's `column` of metrics, those stored as matrices, and those of claims."""
    in_matrices = (entry.get("metrics", ()) for entry in run.get("artifacts", ()))
    return set(column).union(*in_matrices, *map(_claimed, run["claims"]))


def _claimed(claim: Mapping[str, Any]) -> set[str]:
    """Those that a stored claim compares, and those that it chose a setting by."""
    sides = [side for side in (claim["left"], claim["right"]) if isinstance(side, dict)]
    metrics = {side.get("metric", claim["metric"]) for side in sides}
    if choose := claim.get("choose"):
        metrics |= {choose["metric"], *choose["subject_to"]} - {None}
    return metrics


def _as_words(text: str) -> str:
    """A chart may say "Logit diff" for `logit_diff`."""
    return text.casefold().replace("_", " ")


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            if key not in _NOT_SHOWN:
                yield from _texts_in(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _texts_in(inner)
