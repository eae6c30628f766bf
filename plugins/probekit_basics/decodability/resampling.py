"""Shuffles and intervals that treat a group of examples, and not each one, as the unit."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.special import stdtrit

import probekit as pk
from probekit import kit
from probekit_basics.intervals import binomial_interval, jackknife_variance

__all__ = ["p_value", "shuffles", "stated_groups"]


def stated_groups(examples: pk.Split) -> list[str]:
    """Each example's `group`, or else a group of its own. Unlike `kit.units`, it joins no equal inputs."""
    groups = [kit.Column("group").of(example) for example in examples]
    prefix = "example " if any(group is not None for group in groups) else ""
    return [
        f"{prefix}{example['id']}" if group is None or not str(group).strip() else str(group)
        for example, group in zip(examples, groups, strict=True)
    ]


def shuffles(
    labels: np.ndarray,
    groups: np.ndarray,
    count: int,
    generator: torch.Generator,
    folds: np.ndarray | None = None,
) -> Iterator[np.ndarray]:
    """Labels shuffled in the way that they were assigned.

    Within a group that holds several labels they trade places. Groups that hold one label trade
    it whole, since shuffling their members apart would make chance look smaller than it is. So
    would unbalancing stratified `folds`, which no label leaves.
    """
    random = np.random.default_rng(int(torch.randint(2**62, (), generator=generator)))
    _, first, codes = np.unique(groups, return_index=True, return_inverse=True)
    pure = np.bincount(codes, labels != labels[first][codes]) == 0
    strata = np.zeros(pure.sum()) if folds is None else folds[first][pure]

    def within(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
        moved = np.empty_like(values)
        order = np.lexsort((random.random(len(values)), blocks))
        moved[blocks.argsort(kind="stable")] = values[order]
        return moved

    for _ in range(count):
        traded = labels[first]
        traded[pure] = within(traded[pure], strata)
        yield np.where(pure[codes], traded[codes], within(labels, codes))


def p_value(observed: float, null: Sequence[float]) -> float:
    """One-sided. The observed labelling counts as one of the shuffles, and so do ties."""
    return (1 + sum(value >= observed - 1e-12 for value in null)) / (1 + len(null))


def accuracy_interval(
    correct: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> tuple[float, float]:
    """A 95% Clopper-Pearson interval, on the sample size that a jackknife over groups implies.

    A percentile bootstrap would have no width when every answer is right. In that case one label
    in one group counts as one observation.
    """
    codes = np.unique(groups, return_inverse=True)[1]
    sizes, hits = np.bincount(codes), np.bincount(codes, correct)
    n, count, share = len(correct), len(sizes), float(correct.mean())
    variance = jackknife_variance((hits.sum() - hits) / (n - sizes))
    if share in (0, 1):
        effective = float(len(set(zip(codes, labels, strict=True))))
    else:
        effective = min(n, share * (1 - share) / max(variance, 1e-12))
    effective *= (stdtrit(n - 1, 0.975) / stdtrit(count - 1, 0.975)) ** 2
    return binomial_interval(effective * share, effective * (1 - share))
