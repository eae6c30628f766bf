"""The tables of pandas and `datasets`, as the rows that a JSON file of them would give."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from probekit.data.values import ClassName
from probekit.ground.errors import InputError


def as_rows(value: Any) -> Any:
    """A DataFrame, a `datasets.Dataset`, or a pandas or NumPy column of texts, as a list. Anything
    else stays as it is."""
    pandas, datasets = sys.modules.get("pandas"), sys.modules.get("datasets")
    if pandas and isinstance(value, pandas.DataFrame):
        return _frame_rows(value)
    if datasets and hasattr(value, "features") and isinstance(value, datasets.Dataset):
        return _dataset_rows(value)
    column = isinstance(value, np.ndarray) or (pandas and isinstance(value, pandas.Series))
    return _with_lists(value.tolist()) if column and value.dtype.kind in "OUT" else value


def batch_rows(batch: Mapping[str, Any]) -> list[dict[str, Any]]:
    """What a tokenizer returns for a batch, as one mapping for each sequence."""
    columns = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in batch.items()}
    ids = columns["input_ids"]
    nested = isinstance(ids, list) and all(hasattr(row, "__len__") for row in ids)
    if not nested or any(not isinstance(v, list) or len(v) != len(ids) for v in columns.values()):
        raise InputError(
            'A mapping with "input_ids" must be a batch: each of its values has one entry for each '
            "sequence. Put a single example in a list."
        )
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _frame_rows(frame: Any) -> list[dict[str, Any]]:
    """An index that has a name is a column, as it is in the frame's Parquet file."""
    if frame.columns.has_duplicates:
        name = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f'The DataFrame has two columns called "{name}". Rename one.')
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named:
        frame = frame.reset_index(named)
    records = frame.astype(object).where(frame.notna(), None).to_dict("records")
    return [{str(key): _with_lists(value) for key, value in row.items()} for row in records]


def _with_lists(value: Any) -> Any:
    """pandas holds the lists of an Arrow table as flat arrays, at any depth."""
    if isinstance(value, np.ndarray) and value.ndim == 1:
        return _with_lists(value.tolist()) if value.dtype == object else value.tolist()
    if isinstance(value, dict):
        return {key: _with_lists(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_with_lists(inner) for inner in value]
    return value


def _dataset_rows(dataset: Any) -> list[dict[str, Any]]:
    if dataset.format["type"] == "custom":  # `with_transform`, which `to_list` passes over
        return list(dataset)
    rows: list[dict[str, Any]] = dataset.to_list()
    for column, feature in dataset.features.items():
        if _changes_values(feature):
            for row in rows:
                row[column] = _as_declared(row[column], feature)
    return rows


def _inner(feature: Any) -> Any:
    """The feature of a list's members; None if it is no list."""
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)


def _changes_values(feature: Any) -> bool:
    """Whether it says more than is stored: the names of classes, or the colours of pictures."""
    import datasets

    if isinstance(feature, Mapping):
        return any(map(_changes_values, feature.values()))
    if _inner(feature) is not None:
        return _changes_values(_inner(feature))
    if isinstance(feature, datasets.Image):
        return feature.decode and feature.mode not in (None, "RGB")
    return isinstance(feature, datasets.ClassLabel)


def _as_declared(value: Any, feature: Any) -> Any:
    import datasets

    if value is None or not _changes_values(feature):
        return value
    if isinstance(value, list):
        inner = feature if _inner(feature) is None else _inner(feature)
        return [_as_declared(member, inner) for member in value]
    if isinstance(feature, datasets.ClassLabel):
        hidden = not 0 <= value < len(feature.names)  # a test split's labels may be -1
        return None if hidden else ClassName(feature.names[value], value)
    if isinstance(feature, datasets.Image):
        return feature.decode_example(value)
    # Before datasets 4, a Sequence of mappings is stored as a mapping of lists.
    fields = feature if isinstance(feature, Mapping) else _inner(feature)
    return {key: _as_declared(inner, fields[key]) for key, inner in value.items()}
