"""Scores that are stored as an artifact's tensors, and become rows only when someone reads them.

An artifact says so in `about["as_rows"]`, which has an entry for each such tensor:

    {"metric": "edge_score", "tensor": "scores", "axes": [["sender", names], ["receiver", names]]}

An axis whose names are None is numbered. Optional are `where`, a tensor that is true for the scores
that exist; `columns`, which all its rows have; `ranked`, which puts the largest in size first; and
`probe`, the name that tells its rows from those of another probe of the stage.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from probekit.ground.errors import InputError
from probekit.results.artifacts import Artifact
from probekit.results.tables import frame_of

Entry = Mapping[str, Any]


def metrics_in(about: Mapping[str, Any]) -> list[str]:
    """The metrics whose rows an artifact stands for."""
    return list(dict.fromkeys(matrix["metric"] for matrix in about.get("as_rows", ())))


def require_fitting(artifact: Artifact) -> None:
    """Refuse a description that could not be turned into rows later."""
    for matrix in artifact.about.get("as_rows", ()):
        try:
            shape = artifact[matrix["tensor"]].shape
            axes = zip(matrix["axes"], shape, strict=True)
            fits = all(names is None or len(names) == size for (_, names), size in axes)
            fits &= "where" not in matrix or artifact[matrix["where"]].shape == shape
            fits &= isinstance(matrix["metric"], str)
        except (KeyError, TypeError, ValueError):
            fits = False
        if not fits:
            raise InputError(
                f"Each entry in `as_rows` of the artifact {artifact.name} needs a `metric`, a "
                "`tensor`, and `axes`: for each axis, its column and as many names as it is long."
            )


def rows_in(artifact: Artifact, metrics: Collection[str], named: bool) -> Iterator[pd.DataFrame]:
    """The rows of each tensor of these metrics. If `named`, they have the column `probe`."""
    for matrix in artifact.about.get("as_rows", ()):
        if matrix["metric"] not in metrics:
            continue
        scores = artifact[matrix["tensor"]]
        exists = artifact[matrix["where"]] if "where" in matrix else torch.ones(scores.shape)
        places, values = exists.nonzero(), scores[exists.bool()].double()
        if matrix.get("ranked"):
            order = (-values.abs()).argsort(stable=True)
            places, values = places[order], values[order]
        columns = {"metric": matrix["metric"], "value": values.numpy(), **matrix.get("columns", {})}
        for (column, names), at in zip(matrix["axes"], places.T.numpy(), strict=True):
            columns[column] = at if names is None else _as_column(names).take(at)
        if named:
            columns["probe"] = matrix.get("probe", artifact.name)
        yield pd.DataFrame({name: x for name, x in columns.items() if x is not None})


def _as_column(names: Sequence[Any]) -> pd.Index:
    """As in the table of metrics, names of mixed kinds become text."""
    return pd.Index(names if len(set(map(type, names))) < 2 else list(map(str, names)))


def with_matrices(
    table: pd.DataFrame,
    run: Mapping[str, Any],
    read: Callable[[Entry], Artifact],
    metrics: Collection[str] | None = None,
) -> pd.DataFrame:
    """`table`, and the rows that the run's artifacts stand for: by default those of every metric."""
    entries = [entry for entry in run.get("artifacts", ()) if entry.get("metrics")]
    if metrics is None:
        metrics = {metric for entry in entries for metric in entry["metrics"]}
    entries = [entry for entry in entries if any(name in metrics for name in entry["metrics"])]
    if not entries:
        return table
    cells = frame_of(
        [{"cell": c["id"], "arm": c["arm"], "seed": c["seed"], **c["axes"]} for c in run["cells"]],
        (),
    )
    makers = Counter((entry["stage"], name) for entry in entries for name in entry["cells"])
    parts = []
    for entry in entries:
        named = makers[entry["stage"], entry["cells"][0]] > 1
        rows = pd.concat(rows_in(read(entry), metrics, named))
        users = cells[cells["cell"].isin(entry["cells"])].assign(stage=entry["stage"])
        parts.append(users.merge(rows, how="cross"))
    added = pd.concat(parts, ignore_index=True)
    if len(table):
        return pd.concat([table, added], ignore_index=True)
    lacking = {name: dtype for name, dtype in table.dtypes.items() if name not in added}
    return added.reindex(columns=list(dict.fromkeys([*table, *added]))).astype(lacking)
