"""Choosing a table's rows, and making new columns from its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

import probekit as pk
from probekit import kit

Record = dict[str, Any]
Placed = list[tuple[str, Record]]
"""Rows, each after the place where it was written."""


class Derivation(pk.Options):
    """A new column that a template cannot make."""

    fill: str | None = None
    """A column that holds each row's own template, with `{}` where the value goes."""
    with_: str | None = Field(default=None, alias="with")
    """The column of that value."""
    ids: str | None = None
    """A column of token numbers written as text, such as `464 3290` or `[464, 3290]`."""
    image: str | None = None
    """A column of pictures, or of their paths from the table's folder."""
    audio: str | None = None
    """A column of sounds, or of their paths."""
    value: Any = None
    """A value that every row gets."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [self.fill, self.ids, self.image, self.audio, self.value]
        given = [kind for kind in kinds if kind is not None]
        if len(given) != 1 or (self.fill is None) != (self.with_ is None):
            raise ValueError(
                "a derived column takes `fill` and `with`, or `ids`, `image`, `audio` or `value`"
            )
        return self


def names_read(how: str | Derivation) -> list[str]:
    if isinstance(how, str):
        return list(kit.Column(how).fields)
    names = filter(None, (how.fill, how.with_, how.ids, how.image, how.audio))
    return [path for name in names for path in kit.Column(name).fields]


def folded(name: str) -> str:
    return name.strip().casefold()


class Sheet:
    """Rows with the same keys, each with its place in `origin` and its number there.

    The columns `wanted` are found in any letter case, and spelt as asked. The paths in its cells
    start at `folder`.
    """

    def __init__(self, origin: str, rows: Placed, wanted: Sequence[str], folder: Path) -> None:
        if not rows:
            raise pk.InputError(f"{origin} has no rows.")
        keys = list(dict.fromkeys(key for _, record in rows for key in record))
        written = {key: key for key in keys}
        for column in (name for name in wanted if name not in keys):
            alike = [key for key in keys if folded(str(key)) == folded(column)]
            if len(alike) > 1:
                raise pk.InputError(f'{origin}: "{column}" could be "{alike[0]}" or "{alike[1]}".')
            if alike:
                written[column] = alike[0]
        self.origin, self.folder, self.numbers = origin, folder, list(range(len(rows)))
        self.places = [f"{origin}, {place}" for place, _ in rows]
        self.records: list[Record] = [{k: row.get(written[k]) for k in written} for _, row in rows]
        self.present: dict[str, set[str]] = {}
        """The values that `select` found in each column, kept or not."""

    def keep(self, indices: Sequence[int]) -> None:
        self.places = [self.places[index] for index in indices]
        self.records = [self.records[index] for index in indices]
        self.numbers = [self.numbers[index] for index in indices]

    def column(self, name: str) -> list[Any]:
        """Every row's value. One that is blank counts as missing."""
        values = kit.Column(name).values(self.records, self.places.__getitem__, self.origin)
        for place, value in zip(self.places, values, strict=True):
            if isinstance(value, str) and not value.strip():
                raise pk.InputError(f'{place}: there is no value in "{name}".')
        return values

    def select(self, where: Mapping[str, Any]) -> None:
        kept = set(range(len(self.records)))
        for name, wanted in where.items():
            values = [kit.Column(name).of(record) for record in self.records]
            if not any(map(kit.Column(name).exists, self.records)):
                self.column(name)  # to say that there is no such column
            spellings, choices = [_spelling(value) for value in values], _choices(wanted)
            self.present[name] = set(spellings)
            kept -= {index for index, text in enumerate(spellings) if text not in choices}
        self.keep(sorted(kept))
        if not self.records:
            require_present(where, [self], self.origin)
            raise pk.InputError(
                f"No row of {self.origin} has all the values that `where` asks for."
            )

    def derive(self, name: str, how: str | Derivation) -> None:
        for record, value in zip(self.records, self._derived(how), strict=True):
            record[name] = value

    def _derived(self, how: str | Derivation) -> list[Any]:
        if isinstance(how, str):
            return self.column(how)
        if column := how.image or how.audio:
            media = []
            for place, value in zip(self.places, self.column(column), strict=True):
                try:
                    media.append(pk.Media.of("image" if how.image else "audio", value, self.folder))
                except pk.InputError as error:
                    raise pk.InputError(f'{place}, "{column}": {error}') from None
            return media
        if how.ids:
            rows = [kit.whole_numbers(value) for value in self.column(how.ids)]
            for place, ids in zip(self.places, rows, strict=True):
                if ids is None or min(ids) < 0:
                    raise pk.InputError(f'{place}: "{how.ids}" does not hold token numbers.')
            return rows
        if not how.fill or not how.with_:
            return [how.value] * len(self.records)
        templates, values = self.column(how.fill), self.column(how.with_)
        for place, template, value in zip(self.places, templates, values, strict=True):
            if not isinstance(template, str) or "{}" not in template:
                raise pk.InputError(f'{place}: "{how.fill}" has no {{}} to fill: {template!r:.80}.')
            if isinstance(value, dict | list):
                raise pk.InputError(f'{place}: "{how.with_}" holds several values. Name one.')
        return [text.replace("{}", str(v)) for text, v in zip(templates, values, strict=True)]


def require_present(where: Mapping[str, Any], sheets: Sequence[Sheet], origin: str) -> None:
    """Refuse a value of `where` that none of the sheets had."""
    for name, wanted in where.items():
        present = set[str]().union(*(sheet.present[name] for sheet in sheets))
        if missing := _choices(wanted) - present:
            hint = kit.suggest(min(missing), sorted(present))
            raise pk.InputError(f'No row of {origin} has "{min(missing)}" in "{name}". {hint}')


def _choices(wanted: Any) -> set[str]:
    return {_spelling(value) for value in (wanted if isinstance(wanted, list) else [wanted])}


def _spelling(value: Any) -> str:
    """The same for a value as JSON has it, and as a CSV or a spreadsheet writes it."""
    text = "null" if value is None else str(value).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    return text.removesuffix(".0") if text.removesuffix(".0").lstrip("-").isdecimal() else text
