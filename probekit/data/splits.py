"""A split is a sequence of examples: a table's rows, or a corpus cut into rows of tokens."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from probekit.contents import contents
from probekit.digests import digest
from probekit.errors import InputError, suggest

Example = Mapping[str, Any]


def as_rows(value: Any) -> Any:
    """A DataFrame, or a pandas or NumPy column of texts, as a list. Anything else stays as it is."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        return value.astype(object).where(value.notna(), None).to_dict("records")
    column = isinstance(value, np.ndarray) or (pandas and isinstance(value, pandas.Series))
    return value.tolist() if column and value.dtype.kind in "OUT" else value


class Split:
    """Examples in a fixed order. Each is a mapping with an `id` and the data's columns."""

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Example:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def take(self, indices: Iterable[int]) -> "Split":
        """The examples at `indices`, as a split of the same kind."""
        raise NotImplementedError

    def digest(self) -> str:
        raise NotImplementedError

    def batches(self, size: int) -> Iterator["Split"]:
        for start in range(0, len(self), size):
            yield self.take(range(start, min(start + size, len(self))))

    def has(self, name: str) -> bool:
        return len(self) > 0 and name in self[0]

    def column(self, name: str) -> list[Any]:
        """Every example's value of one column. A missing column or value is an error."""
        if len(self) and not self.has(name):
            other = " A model that reads no text reads `ids` or `input`." * (name == "text")
            raise InputError(f'The data has no column "{name}". {suggest(name, self[0])}{other}')
        values = [example.get(name) for example in self]
        for index, value in enumerate(values):
            if value is None:
                raise InputError(f'Example {self[index]["id"]} has no value in "{name}".')
        return values


class Examples(Split):
    """Examples held as mappings, or given as bare texts or token ids.

    The model reads an example's `ids` (token ids) if it has them, else `input` (a tensor), else
    `text`. An example without an `id` gets its index.
    """

    def __init__(self, examples: Iterable[Example | str | list[int]]) -> None:
        self._rows: list[Example] = []
        for index, example in enumerate(examples):
            if isinstance(example, list) and all(isinstance(token, int) for token in example):
                example = {"ids": example}
            if not isinstance(example, str | Mapping):
                raise InputError(
                    f"Example {index} must be a text, ids or a mapping, not {example!r}."
                )
            row = {"text": example} if isinstance(example, str) else example
            self._rows.append({**row, "id": str(row.get("id", index))})
        for name, count in Counter(row["id"] for row in self._rows).most_common(1):
            if count > 1:
                raise InputError(f'{count} examples have the id "{name}". Ids must differ.')

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        return self._rows[index]

    def take(self, indices: Iterable[int]) -> "Examples":
        return _Taken([self._rows[index] for index in indices])

    def digest(self) -> str:
        return digest(contents(self._rows))


class _Taken(Examples):
    """Rows that have been checked already. In a batch, one may come twice."""

    def __init__(self, rows: list[Example]) -> None:
        self._rows = rows


class TokenRows(Split):
    """A corpus as `[rows, length + 1]` token ids: the model reads all but a row's last token.

    `source` is an integer array, or anything with its `shape` and its indexing by an array of
    row numbers, such as memory-mapped shards. `rows` picks and orders rows of it without a copy.
    """

    def __init__(self, source: Any, rows: Sequence[int] | np.ndarray | None = None) -> None:
        self._source = source.cpu().numpy() if isinstance(source, torch.Tensor) else source
        if len(self._source.shape) != 2 or self._source.shape[1] < 2:
            shape = list(self._source.shape)
            raise InputError(f"Token rows must be [rows, length + 1] ids, not of shape {shape}.")
        self._rows = np.arange(self._source.shape[0]) if rows is None else np.asarray(rows)

    @property
    def length(self) -> int:
        return int(self._source.shape[1]) - 1

    def tokens(self) -> torch.Tensor:
        """All of the split as `[rows, length + 1]` int64. Take `batches` of a large one first."""
        return torch.from_numpy(self._source[self._rows].astype(np.int64))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        row = self._rows[index]
        return {"id": str(row), "ids": self._source[np.array([row])][0, :-1].tolist()}

    def take(self, indices: Iterable[int]) -> "TokenRows":
        return TokenRows(self._source, self._rows[np.fromiter(indices, np.int64)])

    def digest(self) -> str:
        total = hashlib.sha256(self._rows.tobytes())
        for batch in self.batches(1024):
            total.update(batch.tokens().numpy())  # type: ignore[attr-defined]
        return digest(self.length, total.hexdigest())
