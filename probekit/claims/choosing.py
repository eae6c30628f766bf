"""A claim's `choose`: the best setting on one stage's rows, to be judged on another's."""

from typing import Any

import pandas as pd

from probekit.claims.claim import Choose, Claim, Selector
from probekit.claims.selectors import fills, require_one_setting, select
from probekit.ground.errors import InputError


def candidates(claim: Claim, choose: Choose, metrics: pd.DataFrame) -> "pd.Series[Any]":
    """The ranking metric's mean in each setting that meets `subject_to`, the best first."""
    metric = claim.ranked_by
    ranked = _means(claim, choose, metrics, metric)
    if absent := [name for name in choose.over if name not in ranked]:
        raise InputError(f'The rows of {metric} in "{choose.stage}" have no `{absent[0]}`.')
    for name, limit in choose.subject_to.items():
        means = _means(claim, choose, metrics, name)
        allowed = means.loc[means["value"].map(limit.admits)].drop(columns="value")
        ranked = ranked.merge(allowed, how="inner" if len(allowed.columns) else "cross")
    values = ranked.set_index(list(choose.over))["value"]
    return values.sort_values(ascending=choose.best == "lowest", kind="stable")


def tuning_rows(claim: Claim, choose: Choose, metrics: pd.DataFrame) -> pd.DataFrame:
    """The rows that the choice rests on."""
    names = claim.ranked_by, *choose.subject_to
    return pd.concat([_rows(claim, choose, metrics, metric) for metric in names])


def _rows(claim: Claim, choose: Choose, metrics: pd.DataFrame, metric: str) -> pd.DataFrame:
    rows = select(metrics, {"metric": metric, "stage": choose.stage}, last=False)
    setting = {name: value for name, value in claim.left.items() if name not in ("metric", "stage")}
    return select(rows, _applying(setting, rows), last=False)


def _means(claim: Claim, choose: Choose, metrics: pd.DataFrame, metric: str) -> pd.DataFrame:
    """By those of the chosen columns that this metric has."""
    rows = _rows(claim, choose, metrics, metric)
    by_step = bool({"step", "epoch"} & {*choose.over, *claim.left})
    rows = select(rows, {}, last=not by_step)
    keys = [name for name in choose.over if fills(rows, name)]
    if "arm" not in keys:
        rows = rows.dropna(subset=keys)  # an arm may lack an axis
    require_one_setting(rows, [*keys, "seed", claim.over or "seed"], "one choice")
    if not keys:
        return pd.DataFrame({"value": [rows["value"].mean()]})
    return rows.groupby(keys, sort=False, dropna=False)["value"].mean().reset_index()


def bound(claim: Claim, chosen: Selector, metrics: pd.DataFrame) -> list[Selector]:
    """The claim's selectors with the choice filled in. `right` takes the part of it that its rows
    have and that it does not name itself."""
    left, *rights = claim.selectors
    stated: Selector = {name: value for name, value in chosen.items() if value is not None}
    rights = [_applying(stated, select(metrics, right, last=False)) | right for right in rights]
    return [left | chosen, *rights]


def require_other_examples(
    choose: Choose, selector: Selector, judged: pd.DataFrame, metrics: pd.DataFrame
) -> None:
    """For probes that make their own examples, which no check of the data can see. Only values
    that mostly differ from each other are unlikely to come twice by chance."""
    if not judged["value"].nunique() > len(judged) / 2 > 2:
        return
    keys = ["cell", "example", "metric", "value"]
    tuned = metrics.loc[metrics["stage"] == choose.stage, keys].drop_duplicates()
    if len(judged.merge(tuned, on=keys)) == len(judged):
        raise InputError(
            f'The stages "{choose.stage}" and "{selector["stage"]}" gave the same rows, so the '
            "choice would be judged on the examples that made it."
        )


def _applying(selector: Selector, rows: pd.DataFrame) -> Selector:
    """Without the columns that these rows leave empty."""
    return {key: value for key, value in selector.items() if key not in rows or fills(rows, key)}
