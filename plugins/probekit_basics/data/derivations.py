"""New columns, made from a table's own."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

import probekit as pk
from probekit import kit
from probekit_basics.data.cells import Record
from probekit_basics.data.expressions import Expression, source_of
from probekit_basics.data.sheet import Sheet

_MOST_ROWS = 5_000_000


class Turn(pk.Options):
    """One message of a chat that is made from columns."""

    role: str
    """Such as `system`, `user` or `assistant`."""
    content: str
    """A template, such as `"{question}"`."""


Chat = Annotated[list[Turn], Field(min_length=1)]
Template = str | Chat


class Derivation(pk.Options):
    """A new column that a template cannot make."""

    shown_options: ClassVar = ("each",)

    expr: Annotated[str, BeforeValidator(source_of)] | None = None
    """A Python expression over the row's columns, such as `"incorrect.split('; ')"`."""
    each: str | list[Any] | None = None
    """A list, or a column of lists. The row becomes one row for each member."""
    shots: NonNegativeInt | None = None
    """How many other rows of `train` are shown first, in a few-shot prompt."""
    of: Template | None = None
    """The template of one shot: a text, or the turns of a chat."""
    then: Template | None = None
    """The template of the row itself, which follows the shots."""
    shuffle: str | None = None
    """A column whose values change places among the shots."""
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
        given = {name for name, value in self if value is not None}
        alone = ({name} for name in ("expr", "each", "ids", "image", "audio", "value"))
        shots = {"shots", "of", "then"}
        if given not in (*alone, {"fill", "with_"}, shots, {*shots, "shuffle"}):
            raise ValueError(
                "a derived column takes `fill` and `with`; `shots`, `of` and `then`; or one of "
                "`expr`, `each`, `ids`, `image`, `audio` and `value`"
            )
        if self.each == []:
            raise ValueError("`each` has no members")
        return self

    @model_validator(mode="after")
    def _shots_can_be_joined(self) -> Self:
        if self.of is None or self.then is None:
            return self
        if isinstance(self.of, str) != isinstance(self.then, str):
            raise ValueError("`of` and `then` must both be texts, or both be chats")
        for name, template in (("of", self.of), ("then", self.then)):
            if not fields_of(template):
                raise ValueError(f'`{name}` reads no column. Write a template, as "Q: {{input}}"')
        if self.shuffle and self.shuffle not in fields_of(self.of):
            hint = kit.suggest(self.shuffle, fields_of(self.of))
            raise ValueError(f'`shuffle` names "{self.shuffle}", which `of` does not read. {hint}')
        if self.shuffle and self.shots == 1:
            raise ValueError("`shuffle` needs at least 2 shots")
        return self


def _of_its_kind(how: Any) -> Any:
    """So that an error is about the one kind that was meant."""
    if isinstance(how, Mapping):
        return Derivation.model_validate(how)
    return [Turn.model_validate(turn) for turn in how] if isinstance(how, list) else how


How = Annotated[str | Chat | Derivation, BeforeValidator(_of_its_kind)]


def fields_of(template: Template) -> list[str]:
    """The columns between its braces."""
    if not isinstance(template, str):
        return [name for turn in template for name in fields_of(turn.role + turn.content)]
    return [name for name in kit.Column(template).fields if name != template]


def names_read(how: How) -> list[str]:
    if isinstance(how, str):
        return list(kit.Column(how).fields)
    if isinstance(how, list):
        return fields_of(how)
    if how.expr is not None:
        return Expression(how.expr).columns
    if how.of and how.then:
        return [*fields_of(how.of), *fields_of(how.then)]
    names = (how.fill, how.with_, how.ids, how.image, how.audio, how.each)
    return [path for name in names if isinstance(name, str) for path in kit.Column(name).fields]


def filled(template: Template, row: Record, place: str) -> Any:
    """A text, or the messages of a chat. A template without a column in braces is only text."""
    if not isinstance(template, str):
        for turn in template:
            if turn.content in row:
                raise pk.InputError(
                    f'A turn says only "{turn.content}". To read that column, write '
                    f'"{{{turn.content}}}".'
                )
        return [{key: filled(text, row, place) for key, text in turn} for turn in template]
    if not fields_of(template):
        return template.replace("{{", "{").replace("}}", "}")
    [text] = kit.Column(template).values([row], lambda _: place, place)
    if not isinstance(text, str):
        raise pk.InputError(f"{place}: {template} holds several values. Name one.")
    return text


def derive(sheet: Sheet, name: str, how: How, tokenizer: Any = None) -> None:
    """Add the column `name`. Few-shot prompts need more than the sheet, and are made in `shots`."""
    values: Sequence[Any]
    if isinstance(how, str):
        values = sheet.column(how)
    elif isinstance(how, list):
        values = [filled(how, *pair) for pair in zip(sheet.records, sheet.places, strict=True)]
    elif how.expr is not None:
        values = Expression(how.expr).values(sheet, f'"{name}"', tokenizer)
    elif how.each is not None:
        values = _members(sheet, name, how.each)
    elif how.image or how.audio:
        values = _media(sheet, how)
    elif how.ids:
        values = _token_numbers(sheet, how.ids)
    elif how.fill and how.with_:
        values = _own_templates(sheet, how.fill, how.with_)
    else:
        values = [how.value] * len(sheet)
    sheet.columns[name] = values


def _members(sheet: Sheet, name: str, each: str | list[Any]) -> list[Any]:
    """It also makes a row for each of them."""
    lists = list(sheet.column(each)) if isinstance(each, str) else [each] * len(sheet)
    for index, members in enumerate(lists):
        if isinstance(members, kit.Untyped):
            lists[index] = members = kit.written_list(members)
        if not isinstance(members, list | tuple):
            raise pk.InputError(
                f'{sheet.places[index]}: "{each}" is not a list. Make one first, as with '
                "`expr: \"answers.split(';')\"`."
            )
        if not members:
            raise pk.InputError(
                f'{sheet.places[index]}: "{each}" is empty, so the row would be lost. Give it a '
                f'member, as with `expr: "{each} or [None]"`, and leave that out with `where`.'
            )
    counts = list(map(len, lists))
    if sum(counts) > max(_MOST_ROWS, len(sheet)):
        raise pk.InputError(
            f'"{name}" would make {sum(counts):,} rows, and `each` makes at most {_MOST_ROWS:,}.'
        )
    sheet.repeat(counts)
    return [member for members in lists for member in members]


def _media(sheet: Sheet, how: Derivation) -> list[pk.Media]:
    column, media = str(how.image or how.audio), []
    for place, value in zip(sheet.places, sheet.column(column), strict=True):
        try:
            media.append(pk.Media.of("image" if how.image else "audio", value, sheet.folder))
        except pk.InputError as error:
            raise pk.InputError(f'{place}, "{column}": {error}') from None
    sheet.marks["folder"] = [str(sheet.folder.resolve())] * len(sheet)
    return media


def _token_numbers(sheet: Sheet, column: str) -> list[Any]:
    rows = [kit.whole_numbers(value) for value in sheet.column(column)]
    for place, ids in zip(sheet.places, rows, strict=True):
        if ids is None or min(ids) < 0:
            raise pk.InputError(f'{place}: "{column}" does not hold token numbers.')
    return rows


def _own_templates(sheet: Sheet, fill: str, with_: str) -> list[str]:
    templates, values = sheet.column(fill), sheet.column(with_)
    for place, template, value in zip(sheet.places, templates, values, strict=True):
        if not isinstance(template, str) or "{}" not in template:
            raise pk.InputError(f'{place}: "{fill}" has no {{}} to fill: {template!r:.80}.')
        if isinstance(value, dict | list):
            raise pk.InputError(f'{place}: "{with_}" holds several values. Name one.')
    return [text.replace("{}", str(v)) for text, v in zip(templates, values, strict=True)]
