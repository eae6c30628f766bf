"""What a name means wherever a column is asked for: a column, a dotted path, or a template."""

import ast
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from probekit.data.written import readable, shown_columns
from probekit.ground.errors import InputError, suggest

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""")
_ABSENT: Any = object()
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Column:
    """A column of this very name wins, then a dotted path into objects and lists, then a template
    such as `Q: {question}`. A template only substitutes, and `{{` is a brace."""

    name: str

    @property
    def fields(self) -> list[str]:
        """The columns or paths that it reads."""
        return [match[1] for match in _FIELD.finditer(self.name) if match[1]] or [self.name]

    def exists(self, row: Row) -> bool:
        """Whether the row has all that it reads, even if a value there is None."""
        whole = _reach(row, self.name) is not _ABSENT
        return whole or all(_reach(row, field) is not _ABSENT for field in self.fields)

    def of(self, row: Row) -> Any:
        """Its value in one row. None if a value is missing."""
        if (value := _reach(row, self.name)) is not _ABSENT:
            return None if _missing(value) else value
        values = {field: _reach(row, field) for field in self.fields}
        if any(map(_missing, values.values())):
            return None
        for field, value in values.items():
            if isinstance(value, Mapping | list | tuple):
                if self.name == f"{{{field}}}":
                    return value
                inside = next(_paths(value, f"{field}."), field)
                raise InputError(
                    f'"{field}" holds several values, and a template takes one, such as {{{inside}}}.'
                )
        return _FIELD.sub(lambda m: str(values[m[1]]) if m[1] else m[0][0], self.name)

    def values(
        self, rows: Sequence[Row], place: Callable[[int], str], owner: str = "The data"
    ) -> list[Any]:
        """Every row's value. An error names `owner`, or the row by `place(index)`."""
        values = [self.of(row) for row in rows]
        for index, value in enumerate(values):
            if value is not None:
                continue
            row = rows[index]
            fields = [self.name] if _reach(row, self.name) is not _ABSENT else self.fields
            field = next(name for name in fields if _missing(_reach(row, name)))
            if any(_reach(other, field) is not _ABSENT for other in rows):
                raise InputError(f'{place(index)}: there is no value in "{field}".')
            hint = suggest(field, [*shown_columns(row), *_paths(readable(row), "")])
            if field == "text":
                hint += " A model that reads no text reads `ids`, `input_ids` or `input`."
            raise InputError(f'{owner} has no column "{field}". {hint}')
        return values


def _reach(value: Any, path: str) -> Any:
    """A key may hold dots itself. Nothing but mappings and lists is entered."""
    if isinstance(value, list | tuple):
        index, dot, rest = path.partition(".")
        if not re.fullmatch(r"-?\d+", index) or not -len(value) <= int(index) < len(value):
            return _ABSENT
        return _reach(value[int(index)], rest) if dot else value[int(index)]
    if not isinstance(value, Mapping):
        return _ABSENT
    if path in value:
        return value[path]
    for cut in re.finditer(r"\.", path):
        inner = _reach(value.get(path[: cut.start()]), path[cut.end() :])
        if inner is not _ABSENT:
            return inner
    return _ABSENT


def _missing(value: Any) -> bool:
    return value is None or value is _ABSENT or (isinstance(value, float) and math.isnan(value))


def _paths(value: Any, prefix: str) -> Iterator[str]:
    """The dotted paths of its leaves; of a list, those in its first member."""
    members = value.items() if isinstance(value, Mapping) else enumerate(value[:1])
    for key, member in members:
        if isinstance(member, Mapping | list | tuple):
            yield from _paths(member, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}"


def written_list(text: str) -> list[Any] | None:
    """The list that a text spells, as JSON, Python or NumPy writes one. Else None."""
    text = text.strip()
    if not text.startswith("[") or not text.endswith("]"):
        return None
    try:
        with suppress(ValueError):
            return list(json.loads(text))
        if not _QUOTED.sub("", text[1:-1]).strip():  # NumPy's ['a' 'b'], which Python would join
            return [ast.literal_eval(member) for member in _QUOTED.findall(text)]
        return list(ast.literal_eval(text))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return whole_numbers(text)


def whole_numbers(value: Any) -> list[int] | None:
    """One or several, as stored or as a CSV has them: `3`, `3 14` or `[3, 14]`. Else None."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        value = value.strip().removeprefix("[").removesuffix("]").replace(",", " ").split()
    members = value if isinstance(value, list | tuple) else [value]
    matches = [re.fullmatch(r"(-?[0-9]+)(\.0*)?", str(x)) for x in members]  # pandas saves 3.0
    return [int(match[1]) for match in matches if match] if matches and all(matches) else None
