"""Cross-validation in which nothing is learnt from a held-out fold: no scale, and no choice of site."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler

__all__ = ["logistic_fit"]


def logistic_fit(standardised: Any, labels: Any, C: float) -> LogisticRegression:
    return LogisticRegression(C=C, max_iter=1000).fit(standardised, labels)


def assign_folds(labels: np.ndarray, groups: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Each example's fold, numbered from 0."""
    splitter = StratifiedGroupKFold(count, shuffle=True, random_state=seed % 2**32)
    folds = np.empty(len(labels), int)
    for fold, (_, held) in enumerate(splitter.split(labels, labels, groups)):
        folds[held] = fold
    return np.unique(folds, return_inverse=True)[1]


@dataclass(frozen=True)
class Validation:
    folds: np.ndarray
    C: float

    @property
    def count(self) -> int:
        return int(self.folds.max()) + 1

    def correct(self, features: Sequence[Any], labellings: np.ndarray) -> np.ndarray:
        """`[labelling, example]`: whether each example is classified right while it is held out.

        `features` has one `[example, feature]` matrix for each fold.
        """
        hits = np.empty(labellings.shape, bool)
        for fold, matrix in enumerate(features):
            held = self.folds == fold
            hits[:, held] = self._hits(matrix, labellings, held)
        return hits

    def choose(self, sites: Sequence[np.ndarray], labels: np.ndarray) -> list[int]:
        """For each fold, the site that cross-validates best over the other folds; the first of equals.

        One fit without folds i and j scores j on behalf of i, and i on behalf of j.
        """
        if len(sites) == 1:
            return [0] * self.count
        scores = np.zeros((self.count, len(sites)))
        for i, j in combinations(range(self.count), 2):
            held = np.isin(self.folds, (i, j))
            for site, matrix in enumerate(sites):
                [hits] = self._hits(matrix, labels[None], held)
                scores[i, site] += hits[self.folds[held] == j].sum()
                scores[j, site] += hits[self.folds[held] == i].sum()
        return scores.argmax(1).tolist()

    def _hits(self, matrix: Any, labellings: np.ndarray, held: np.ndarray) -> np.ndarray:
        train, test = matrix[~held], matrix[held]
        if not issparse(matrix):  # a bag of tokens is zeros and ones, and needs no scaling
            scaler = StandardScaler().fit(train)
            train, test = scaler.transform(train), scaler.transform(test)
        hits = np.empty((len(labellings), held.sum()), bool)
        for row, labels in zip(hits, labellings, strict=True):
            known = labels[~held]
            if (known == known[0]).all():
                row[:] = labels[held] == known[0]
            else:
                row[:] = labels[held] == logistic_fit(train, known, self.C).predict(test)
        return hits
