"""Claims about rows that a test makes up."""

import numpy as np
import pandas as pd

from probekit.results.claim import Claim
from probekit.results.verdicts import Judge

A, B = {"arm": "a"}, {"arm": "b"}
_EMPTY = {"step": np.nan, "epoch": np.nan, "low": np.nan, "high": np.nan, "group": None}


class Trained:
    id, coordinates, trains = "", {}, True


def table(arm, values, **columns):
    """`values` are `[example]` or `[seed, example]`."""
    values = np.atleast_2d(values).astype(float)
    seed, example = np.indices(values.shape).reshape(2, -1)
    fixed = {"cell": arm, "arm": arm, "stage": "test", "metric": "m", **_EMPTY}
    own = {"seed": seed, "example": example.astype(str), "value": values.ravel()}
    return pd.DataFrame(fixed | own | columns)


def evidence(tables, relation="above", trains=False, **claim):
    stated = Claim(**{"says": "", "metric": "m", "left": A, "right": B, "is": relation} | claim)
    return Judge(pd.concat(tables, ignore_index=True), [Trained] * trains, ()).evidence(stated)


def verdict(*tables, **claim):
    return evidence(tables, **claim).verdict()
