"""A split is a sequence of examples: a table's rows, or a corpus cut into rows of tokens."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch

from probekit.data.columns import Column, whole_numbers
from probekit.data.frames import as_rows
from probekit.data.media import Media
from probekit.data.naming import by_content
from probekit.data.values import ClassName
from probekit.data.written import WRITTEN, Foreseen
from probekit.ground.contents import contents
from probekit.ground.digests import digest
from probekit.ground.errors import InputError

Example = Mapping[str, Any]
Origins = Callable[[int], Sequence[Any]]


def input_column(example: Example) -> str:
    return next(_fed_columns(example), "text")


def _fed_columns(example: Example) -> Iterator[str]:
    """A table may well have columns of text that are called `ids` or `input`; those are not read."""
    if isinstance(example, Foreseen) and "ids" not in example.awaited:
        example = example.known  # an awaited `input` is the prompt's text
    other = (str, Mapping, type(None))
    return (key for key in ("ids", "input") if not isinstance(example.get(key), other))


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

    def identity(self, index: int) -> object:
        """What an example is known by in any list, as on any rank: its id, if it was given one."""
        return self[index]["id"]

    def origins(self, index: int) -> Sequence[Any]:
        """The inputs that an example was made from. To a claim, it has each of them too."""
        return ()

    def digest(self) -> str:
        """A hash of its examples and their order."""
        raise NotImplementedError

    def batches(self, size: int) -> Iterator["Split"]:
        """Its examples in order, `size` at a time. `model.batches` groups them by length instead."""
        for start in range(0, len(self), size):
            yield self.take(range(start, min(start + size, len(self))))

    @property
    def whole(self) -> "Split":
        """The split that this batch was taken from; else itself."""
        return self

    def describe(self, index: int) -> str:
        """How an error names an example: by its id, and its file and row if it has them."""
        return f"Example {self[index]['id']}"

    def generated_ids(self) -> list[list[int]] | None:
        """In the data `outputs`, the tokens that follow each example's prompt. Else None."""
        return [example[WRITTEN][1] for example in self] if are_outputs(self) else None

    def has(self, name: str) -> bool:
        """Whether its first example has this column, dotted path or template."""
        return len(self) > 0 and Column(name).exists(self[0])

    def column(self, name: str) -> list[Any]:
        """Every example's value of a column, a dotted path or a template. None may be missing."""
        return Column(name).values(list(self), self.describe)

    def reading(self, name: str) -> "Examples":
        """The same examples, with another column as what the model reads."""
        rows: list[Any] = []
        for example, value in zip(self, self.column(name), strict=True):
            unread: dict[str, Any] = dict.fromkeys(_fed_columns(example))
            rows.append({**example, **unread, "input" if _is_tensor(value) else "text": value})
            rows[-1].pop(WRITTEN, None)
        return _Taken(rows, self, range(len(rows)), None)


def _is_tensor(value: Any) -> bool:
    """Whether it is a picture, a sound or real numbers, which a file gives as nested lists."""
    while isinstance(value, list) and value:
        if isinstance(value[0], float):
            return True
        value = value[0]
    if hasattr(value, "shape"):
        return torch.as_tensor(value).is_floating_point()
    return isinstance(value, Media) or hasattr(value, "getbands")


def are_outputs(inputs: object) -> bool:
    """Whether they are examples that go on with the tokens that were generated for them."""
    return isinstance(inputs, Examples) and len(inputs) > 0 and WRITTEN in inputs[0]


def name_of(inputs: object, index: int) -> str:
    return inputs.describe(index) if isinstance(inputs, Split) else f"Input {index}"


class Examples(Split):
    """Examples held as mappings, or given as bare texts, chats or token ids.

    The model reads an example's `ids` (token ids) if it has them, else `input` (a tensor), else
    `text`. One with none of these gets `ids` from its `input_ids`. An example without an `id`
    gets its index. `places` says, for error messages, where each was written: `facts.csv, line 2`.
    `origins(index)` gives the texts that one was made from, such as its row before any template.
    """

    def __init__(
        self,
        examples: Iterable[Example | str | list[Any]],
        places: Sequence[str] = (),
        origins: Origins | None = None,
    ) -> None:
        rows: list[Example] = []
        self._rows: Sequence[Example] = rows
        self._places, self._origins, self._has_ids = places, origins, False
        for index, example in enumerate(as_rows(examples)):
            if isinstance(example, torch.Tensor | np.ndarray) and example.ndim == 1:
                example = example.tolist()
            if isinstance(example, list) and all(isinstance(token, int) for token in example):
                example = {"ids": example}
            elif isinstance(example, str) or (
                isinstance(example, list) and isinstance(example[0], Mapping)
            ):
                example = {"text": example}
            if not isinstance(example, Mapping):
                raise InputError(
                    f"Example {index} must be a text, a chat, ids or a mapping, not {example!r:.80}."
                )
            row = {**example, "id": str(index if example.get("id") is None else example["id"])}
            self._has_ids |= example.get("id") is not None
            if hasattr(row.get("input"), "getbands"):
                row["input"] = Media.of("image", row["input"])
            if isinstance(row.get("text"), int | float) and Column("text").of(row) is not None:
                row["text"] = str(row["text"])
            if row.get("input_ids") is not None and row.get(input_column(row)) is None:
                row["ids"] = _unpadded(row, places[index] if places else f"Example {row['id']}")
            rows.append(row)
        for name, count in Counter(row["id"] for row in self._rows).most_common(1):
            if count > 1:
                raise InputError(f'{count} examples have the id "{name}". Ids must differ.')
        self._require_one_input()

    def _require_one_input(self) -> None:
        """A batch is read as its first example is, which must not change what the others give."""
        columns = [input_column(row) for row in self._rows]
        kinds = set(columns)
        for index, read in enumerate(columns):
            for other in kinds - {read}:
                if self._rows[index].get(other) is not None:
                    raise InputError(
                        f'{self.describe(index)} has both "{read}" and "{other}", and other examples '
                        f'have no "{read}". Give all of them the same columns.'
                    )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        return self._rows[index]

    def __iter__(self) -> Iterator[Example]:
        return iter(self._rows)

    def describe(self, index: int) -> str:
        return super().describe(index) + (f" ({self._places[index]})" if self._places else "")

    def take(self, indices: Iterable[int]) -> "Examples":
        chosen = list(indices)
        return _Taken([self._rows[index] for index in chosen], self, chosen, self.whole)

    def identity(self, index: int) -> object:
        return self._rows[index]["id"] if self._has_ids else self._by_content[index]

    def origins(self, index: int) -> Sequence[Any]:
        return self._origins(index) if self._origins else ()

    @cached_property
    def _by_content(self) -> list[str]:
        return by_content(row.get(input_column(row)) for row in self._rows)

    def digest(self) -> str:
        return digest(contents(self._rows), *_class_numbers(self._rows))


class LazyExamples(Examples):
    """Examples that are too many to hold as mappings, or that may never be needed.

    `load` is called at their first use. It returns a sequence of rows, which may make each when it
    is asked for, and their places. Nothing checks the rows: each needs an `id` of its own.
    """

    def __init__(
        self,
        load: Callable[[], tuple[Sequence[Example], Sequence[str]]],
        digest: Callable[[], str],
        origins: Origins | None = None,
    ) -> None:
        self._load, self._digest, self._origins, self._has_ids = load, digest, origins, True

    @cached_property
    def _loaded(self) -> tuple[Sequence[Example], Sequence[str]]:
        return self._load()

    @cached_property
    def _rows(self) -> Sequence[Example]:  # type: ignore[override]
        return self._loaded[0]

    @cached_property
    def _places(self) -> Sequence[str]:  # type: ignore[override]
        return self._loaded[1]

    def digest(self) -> str:
        return self._digest()


def is_loaded(split: Split) -> bool:
    return not isinstance(split, LazyExamples) or "_loaded" in vars(split)


def _unpadded(row: Example, place: str) -> list[int]:
    """The `input_ids` of a tokenizer, without those that its `attention_mask` calls padding."""
    ids, mask = _numbers(row["input_ids"]), row.get("attention_mask")
    if ids is None or min(ids) < 0:
        raise InputError(f'{place}: "input_ids" does not hold token numbers.')
    real = [1] * len(ids) if mask is None else _numbers(mask)
    if real is None or len(real) != len(ids):
        raise InputError(f'{place}: "attention_mask" needs a 0 or a 1 for each of the "input_ids".')
    return list(compress(ids, real))


def _numbers(value: Any) -> list[int] | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and value and all(isinstance(n, int) for n in value):
        return value
    return whole_numbers(value)


def _class_numbers(rows: Iterable[Example]) -> Iterator[int]:
    for row in rows:
        for value in row.values():
            if isinstance(value, ClassName):
                yield value.number
            elif isinstance(value, dict):
                yield from _class_numbers([value])


class _Taken(Examples):
    """Checked rows, from these `indices` of `parent`. In a batch, one may come twice."""

    def __init__(
        self, rows: list[Example], parent: Split, indices: Sequence[int], whole: Split | None
    ) -> None:
        self._rows, self._parent, self._indices, self._whole = rows, parent, indices, whole

    @property
    def whole(self) -> Split:
        return self if self._whole is None else self._whole

    def describe(self, index: int) -> str:
        return self._parent.describe(self._indices[index])

    def identity(self, index: int) -> object:
        return self._parent.identity(self._indices[index])

    def origins(self, index: int) -> Sequence[Any]:
        return self._parent.origins(self._indices[index])


class TokenRows(Split):
    """A corpus as `[rows, length + 1]` token ids: the model reads all but a row's last token.

    `array` is an integer array, or anything with its `shape` and its indexing by an array of
    row numbers, such as memory-mapped shards. `rows` picks and orders rows of it without a copy.
    """

    def __init__(self, array: Any, rows: Sequence[int] | np.ndarray | None = None) -> None:
        self._array = array.cpu().numpy() if isinstance(array, torch.Tensor) else array
        if len(self._array.shape) != 2 or self._array.shape[1] < 2:
            shape = list(self._array.shape)
            raise InputError(f"Token rows must be [rows, length + 1] ids, not of shape {shape}.")
        self._rows = np.arange(self._array.shape[0]) if rows is None else np.asarray(rows)

    @property
    def length(self) -> int:
        """How many tokens of a row the model reads."""
        return int(self._array.shape[1]) - 1

    def tokens(self) -> torch.Tensor:
        """All of the split as `[rows, length + 1]` int64. Take `batches` of a large one first."""
        return torch.from_numpy(self._array[self._rows].astype(np.int64))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        row = self._rows[index]
        return {"id": str(row), "ids": self._array[np.array([row])][0, :-1].tolist()}

    def take(self, indices: Iterable[int]) -> "TokenRows":
        return TokenRows(self._array, self._rows[np.fromiter(indices, np.int64)])

    def digest(self) -> str:
        total = hashlib.sha256(self._rows.tobytes())
        for batch in self.batches(1024):
            total.update(batch.tokens().numpy())  # type: ignore[attr-defined]
        return digest(self.length, total.hexdigest())
