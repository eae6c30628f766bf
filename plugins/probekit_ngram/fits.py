"""The study's fits, as plain functions on arrays. Too few usable points is an `InputError`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize_scalar

import probekit as pk

__all__ = [
    "collapse",
    "gap_exponent",
    "kernel_bins",
    "kernel_test",
    "plateau_drift",
    "power_law",
    "recurrence",
    "zipf_exponent",
]


class PowerLaw(NamedTuple):
    """y = floor + scale * x ** slope"""

    slope: float
    scale: float
    points: int


def power_law(
    x: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    window: tuple[float, float] = (0, np.inf),
    floor: float = 0,
) -> PowerLaw:
    """Least squares of ln(y - floor) on ln x, over the points inside `window` and above `floor`."""
    x, y, weights = _columns(x, y, np.ones(np.shape(x)) if weights is None else weights)
    kept = (x > 0) & (x >= window[0]) & (x <= window[1]) & (y > floor) & (weights > 0)
    _require(len(np.unique(x[kept])), 2, "A power law", "values of x with y above the floor")
    slope, level = np.polyfit(np.log(x[kept]), np.log(y[kept] - floor), 1, w=weights[kept] ** 0.5)
    return PowerLaw(float(slope), float(np.exp(level)), int(kept.sum()))


def zipf_exponent(beta: float) -> float:
    """The continuations' Zipf exponent, where missing mass falls as f ** -beta."""
    if beta >= 1:
        raise pk.InputError(f"No Zipf law gives a missing mass that falls as f ** -{beta:.3g}.")
    return 1 / (1 - beta)


def gap_exponent(
    frequency: ArrayLike, gap: ArrayLike, contexts: ArrayLike, least: int = 32, bins: int = 7
) -> float:
    """beta in gap ~ f ** -beta. For each exact f, `gap` is matched over `contexts` shared contexts.

    Counts with fewer than `least` are left out, and the rest pooled in geometric bins [lo, hi).
    """
    f, gap, shared = _columns(frequency, gap, contexts)
    kept = (f > 0) & (shared >= least)
    f, gap, weights = f[kept], gap[kept], (f * shared)[kept]
    _require(len(f), 2, "The gap's exponent", f"counts with {least} contexts on both sides")
    edges = np.unique(np.geomspace(f.min(), f.max() + 1, bins + 1).round())
    which = np.digitize(f, edges) - 1
    used = np.unique(which)
    centres = np.sqrt(edges[used] * (edges[used + 1] - 1))
    return -power_law(centres, _means(gap, weights, which)).slope


class KernelBins(NamedTuple):
    frequency: np.ndarray
    gap: np.ndarray
    missing_mass: np.ndarray
    val_tokens: np.ndarray


def kernel_bins(
    frequency: ArrayLike,
    gap: ArrayLike,
    missing_mass: ArrayLike,
    val_tokens: ArrayLike,
    train_tokens: ArrayLike,
    least: int = 200,
) -> KernelBins:
    """Pool exact counts that have `least` tokens on each side, by 25 log-spaced edges to 30,000."""
    columns = _columns(frequency, gap, missing_mass, val_tokens, train_tokens)
    f, _, _, val, train = columns
    kept = (f >= 1) & (f <= 30_000) & (val >= least) & (train >= least)
    f, gap, mass, val, _ = (column[kept] for column in columns)
    which = np.digitize(f, np.geomspace(1, 30_000, 25)[:-1])
    return KernelBins(
        np.exp(_means(np.log(f), val, which)),
        _means(gap, val, which),
        _means(mass, val, which),
        np.bincount(which, val)[np.unique(which)],
    )


@dataclass(frozen=True)
class Kernel:
    """How well gap(f) = C M(f) holds."""

    c: float
    r2: float
    rmse: float
    """Multiplicative: 0.05 is 5%."""
    beta_gap: float
    beta_mass: float
    holdout_c: float
    holdout_r2: float
    """Of the bins above the split, with C from those below. NaN with fewer than two of them."""


def kernel_test(
    frequency: ArrayLike,
    gap: ArrayLike,
    missing_mass: ArrayLike,
    val_tokens: ArrayLike,
    split: float = 100,
) -> Kernel:
    """Takes bins, as `kernel_bins` gives them, and leaves out those that are not positive."""
    columns = _columns(frequency, gap, missing_mass, val_tokens)
    f, gaps, mass, weights = (column[(np.array(columns) > 0).all(0)] for column in columns)
    _require(len(f), 3, "The kernel test", "bins with a positive gap")
    ratio, low = np.log(gaps / mass), f <= split

    def constant(chosen: np.ndarray) -> float:
        return float(np.exp(np.average(ratio[chosen], weights=weights[chosen])))

    def r2(c: float, chosen: np.ndarray) -> float:
        y, w = gaps[chosen], weights[chosen]
        spread = (w * (y - np.average(y, weights=w)) ** 2).sum()
        return float(1 - (w * (y - c * mass[chosen]) ** 2).sum() / spread)

    c = constant(f > 0)
    holdout_c = constant(low) if low.any() else np.nan
    return Kernel(
        c,
        r2(c, f > 0),
        float(np.expm1(np.sqrt(np.average((ratio - np.log(c)) ** 2, weights=weights)))),
        -power_law(f, gaps, weights).slope,
        -power_law(f, mass, weights).slope,
        holdout_c,
        r2(holdout_c, ~low) if (~low).sum() > 1 else np.nan,
    )


class Collapse(NamedTuple):
    """The RMS distance of the rescaled curves from their mean, in ln(gap)."""

    vertical: float
    horizontal: float
    amplitudes: np.ndarray
    """A_e: each curve's geometric mean. They are fitted; the horizontal rule fits nothing."""


def collapse(passes: ArrayLike, frequency: ArrayLike, gaps: ArrayLike) -> Collapse:
    """Compare gap / A_e against f with gap against e f. `gaps` is `[pass, frequency]`.

    Frequencies at which some gap is not positive are left out. Horizontal curves are interpolated
    in log-log, on the range of e f that all of them cover.
    """
    (e,), (f,), table = _columns(passes), _columns(frequency), np.asarray(gaps, float)
    if table.shape != (len(e), len(f)):
        raise pk.InputError(f"gaps must be [{len(e)}, {len(f)}], not {list(table.shape)}.")
    kept = [index for index in f.argsort() if f[index] > 0 and (table[:, index] > 0).all()]
    _require(min(len(e), len(kept)), 2, "A collapse", "passes and frequencies with positive gaps")
    x, y = np.log(f[kept]) + np.log(e)[:, None], np.log(table[:, kept])
    if x[:, 0].max() >= x[:, -1].min():
        raise pk.InputError("The curves share no range of passes x frequency. Use fewer passes.")
    grid = np.linspace(x[:, 0].max(), x[:, -1].min(), len(kept))
    shifted = np.array([np.interp(grid, *curve) for curve in zip(x, y, strict=True)])
    scaled = y - y.mean(1, keepdims=True)
    vertical, horizontal = (float(np.sqrt(z.var(0).mean())) for z in (scaled, shifted))
    return Collapse(vertical, horizontal, np.exp(y.mean(1)))


@dataclass(frozen=True)
class Recurrence:
    """G_e = G_1 + A (1 - q ** (e - 1)), written with the first rise A (1 - q) so that q may be 1."""

    first: float
    rise: float
    q: float
    passes: int

    @property
    def plateau(self) -> float:
        """G_1 + A; infinite if the rises do not shrink."""
        if self.q >= 1:
            return float(np.copysign(np.inf, self.rise))
        return self.first + self.rise / (1 - self.q)

    def curve(self, passes: int) -> np.ndarray:
        """G_1 to G_passes."""
        return self.first + self.rise * _rises(self.q, passes)


def recurrence(gaps: ArrayLike) -> Recurrence:
    """Least squares on the net gap after passes 1, 2, 3, ..., with G_1 fixed."""
    (values,) = _columns(gaps)
    _require(len(values), 4, "The recurrence", "passes")
    gained = values - values[0]

    def fit(q: float) -> tuple[float, float]:
        shape = _rises(q, len(values))
        rise = shape @ gained / (shape @ shape)
        return float(((gained - rise * shape) ** 2).sum()), float(rise)

    start = min(np.arange(0.01, 1.5, 0.01), key=fit)
    bounds = start - 0.01, start + 0.01
    q = minimize_scalar(lambda q: fit(q)[0], bounds=bounds, options={"xatol": 1e-12}).x
    return Recurrence(float(values[0]), fit(q)[1], float(q), len(values))


def plateau_drift(fits: Sequence[Recurrence]) -> float:
    """The range of the plateaus of several windows, over the longest window's.

    Where it is not small, the plateau is an artefact of the window and not a limit of the run.
    """
    _require(len(fits), 2, "A drift", "windows")
    plateaus = [fit.plateau for fit in sorted(fits, key=lambda fit: fit.passes)]
    if not np.isfinite(plateaus).all() or not plateaus[-1]:
        return float("inf")
    return float(np.ptp(plateaus) / abs(plateaus[-1]))


def _rises(q: float, passes: int) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(q ** np.arange(passes - 1))])


def _means(values: np.ndarray, weights: np.ndarray, bins: np.ndarray) -> np.ndarray:
    used = np.unique(bins)
    return np.bincount(bins, values * weights)[used] / np.bincount(bins, weights)[used]


def _columns(*arrays: ArrayLike) -> list[np.ndarray]:
    columns = [np.asarray(array, float) for array in arrays]
    if any(column.ndim != 1 or column.shape != columns[0].shape for column in columns):
        shapes = ", ".join(str(list(column.shape)) for column in columns)
        raise pk.InputError(f"A fit takes flat arrays of one length, not of the shapes {shapes}.")
    if not np.isfinite(columns).all():
        raise pk.InputError("A fit takes finite numbers. Leave out the points that are missing.")
    return columns


def _require(count: int, least: int, fit: str, what: str) -> None:
    if count < least:
        raise pk.InputError(f"{fit} needs at least {least} {what}, and has {count}.")
