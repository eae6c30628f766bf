"""The class means that the criteria are differences of, in float64."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

Term = tuple[str, *tuple[int, ...]]
"""A kind and the numbers of its classes, in order: `("intra", 0)`, `("cross", 0, 2)`."""


@dataclass(frozen=True)
class Sample:
    """One row a prompt."""

    hidden: np.ndarray
    scalars: dict[str, np.ndarray]
    """By the kind of term that their class means are."""

    def take(self, rows: np.ndarray) -> "Sample":
        return Sample(self.hidden[rows], {kind: v[rows] for kind, v in self.scalars.items()})

    def unit(self, centred: bool) -> "Sample":
        """With hidden states of length 1. Centring first removes what all prompts share."""
        hidden = self.hidden - self.hidden.mean(0) if centred else self.hidden
        lengths = np.linalg.norm(hidden, axis=1, keepdims=True)
        return Sample(hidden / lengths.clip(min=1e-12), {} if centred else self.scalars)

    def terms(self, labels: np.ndarray) -> dict[Term, float]:
        """Of a `unit` sample. Sums over classes give every mean cosine without forming the pairs."""
        members = (labels == np.arange(3)[:, None]).astype(float)
        sizes, sums = members.sum(1), members @ self.hidden
        dots, diagonal = sums @ sums.T, members @ np.einsum("nd,nd->n", self.hidden, self.hidden)
        terms: dict[Term, float] = {}
        for x in range(3):
            terms["intra", x] = (dots[x, x] - diagonal[x]) / (sizes[x] * (sizes[x] - 1))
        for x, y in combinations(range(3), 2):
            terms["cross", x, y] = dots[x, y] / (sizes[x] * sizes[y])
        for kind, values in self.scalars.items():
            terms |= {(kind, x): mean for x, mean in enumerate(members @ values / sizes)}
        return terms


def measurable(labels: np.ndarray) -> bool:
    """Whether each class has a pair of prompts."""
    return bool(np.bincount(labels, minlength=3).min() >= 2)
