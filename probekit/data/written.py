"""Examples that a `generate` stage has written, or is still to write.

Such an example has columns that no table has. They follow it through whatever shapes its row.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

WRITTEN = "(written tokens)"
"""The ids of the prompt and of the output. Where it is there, they are what the model is fed."""
ORIGINS = "(written for)"
"""The digests of the inputs that it descends from. To a claim, it has each of them too."""
OUTPUT = "(output)"
"""The id of the output that its row was made of."""
_HIDDEN = (WRITTEN, ORIGINS, OUTPUT)
LEAVE_EMPTY_OUT = 'To leave out such outputs, give the data `where: "len(output_ids) > 0"`.'
_NO_METRICS = ("id", "group", "text", "ids", "input", "split", *_HIDDEN)


class OwnGroup(str):
    """The group of an example that had none, which is its id. It means nothing in other data."""

    __slots__ = ()


class NotYetWritten(Exception):
    """A check has come to a value that only the run will make. It ends there, and has not failed."""


@dataclass(frozen=True, eq=False)
class Foreseen(Mapping[str, Any]):
    """An example before its output exists. Reading an `awaited` column raises `NotYetWritten`."""

    known: Mapping[str, Any]
    awaited: Collection[str]
    open: bool = False
    """Some probe does not say which metrics it yields, so any other column may be one."""

    def __contains__(self, name: object) -> bool:
        return name in self.known or name in self.awaited or (self.open and name not in _NO_METRICS)

    def __getitem__(self, name: str) -> Any:
        if name not in self.known and name in self:
            raise NotYetWritten(name)
        return self.known[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.known, *self.awaited])

    def __len__(self) -> int:
        return len(self.known) + len(self.awaited)


def shown_columns(example: Mapping[str, Any]) -> list[str]:
    return [name for name in example if name not in _HIDDEN]


def readable(example: Mapping[str, Any]) -> dict[str, Any]:
    """Those of its `shown_columns` that have their values."""
    known = example.known if isinstance(example, Foreseen) else example
    return {name: known[name] for name in shown_columns(known)}


def with_values(example: Mapping[str, Any], values: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(example, Foreseen):
        return replace(example, known={**example.known, **values})
    return {**example, **values}


def group_of(example: Mapping[str, Any]) -> Any:
    """The one that the rows made of it share."""
    group = example.get("group")
    blank = group is None or group != group or not str(group).strip()
    return OwnGroup(example["id"]) if blank else group
