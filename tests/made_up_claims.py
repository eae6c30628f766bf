"""Claims about rows that a test makes up."""

import numpy as np
import pandas as pd

from probekit.claims.claim import Claim
from probekit.claims.scales import RIGHT_OR_WRONG, UNKNOWN, Scale
from probekit.claims.verdicts import Judge

A, B = {"arm": "a"}, {"arm": "b"}
_EMPTY = {"step": np.nan, "epoch": np.nan, "low": np.nan, "high": np.nan, "group": None}


class Trained:
    id, coordinates, trains = "", {}, True


def table(arm, values, **columns):
    """`values` are `[example]` or `[seed, example]`. Booleans are right or wrong, as in a run."""
    scale = RIGHT_OR_WRONG if np.asarray(values).dtype == bool else UNKNOWN
    values = np.atleast_2d(values).astype(float)
    seed, example = np.indices(values.shape).reshape(2, -1)
    fixed = {"cell": arm, "arm": arm, "stage": "test", "metric": "m", **_EMPTY}
    own = {"seed": seed, "example": example.astype(str), "value": values.ravel()}
    frame = pd.DataFrame(fixed | own | columns)
    frame.attrs["bounds"] = scale[:2]
    return frame


def evidence(tables, relation="above", trains=False, scale=None, examples=None, **claim):
    stated = Claim(**{"says": "", "metric": "m", "left": A, "right": B, "is": relation} | claim)
    scales = {"m": scale or Scale(*tables[0].attrs["bounds"])}
    metrics = pd.concat(tables, ignore_index=True)
    metrics.attrs = {}
    return Judge(metrics, [Trained] * trains, (), scales, examples).evidence(stated)


def verdict(*tables, **claim):
    return evidence(tables, **claim).verdict()
