"""From rows to examples, wherever the rows come from.

Few-shot prompts draw on `train`, so the work has two halves, with the split between them: `choose`
does all that comes before the first few-shot column, and `complete` does the rest.
"""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, PositiveInt, model_validator

import probekit as pk
from probekit import kit
from probekit_basics.data import shots
from probekit_basics.data.cells import Cells
from probekit_basics.data.derivations import Derivation, How, derive, fields_of, names_read
from probekit_basics.data.expressions import Expression, conditions, source_of
from probekit_basics.data.filters import Filter, starts_at
from probekit_basics.data.origins import as_text
from probekit_basics.data.sheet import Sheet, Written, require_present

_ROLES = ("text", "label", "group", "reference", "id")
_WRITTEN_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


def _condition(where: Any) -> Any:
    if not isinstance(where, str):
        return where
    source = source_of(where)
    if isinstance(where, kit.Filled) and where.parts[::2] == ["", ""]:
        raise ValueError(
            "an axis is a value in an expression, and never its code. To try several conditions, "
            "write `where: {sweep: ...}`"
        )
    return source


class Shaped(pk.Dataset):
    """The options that choose rows, add columns, and say what the model reads."""

    shown_options: ClassVar = ("where",)

    where: Annotated[dict[str, Any] | str, BeforeValidator(_condition)] = {}
    """Keep only the rows with these values; a list means any of its values. Or an expression, such
    as `"int(year) > 1900"`, which also sees the columns of `derive`."""
    derive: dict[str, How] = {}
    """New columns, in order. Each is a column, a dotted path, a template such as
    `"{rewrite.subject}"`, the turns of a chat, or a mapping such as `{expr: ...}`."""
    text: str = "text"
    """What the model reads: a column, a dotted path, or a template such as `"Q: {question}"`."""
    ids: str | None = None
    """In place of `text`: a column of token numbers, which a CSV writes as `464 3290`."""
    image: str | None = None
    """In place of `text`: a column of pictures, or of their paths from the table's folder."""
    audio: str | None = None
    """In place of `text`: a column of sounds, or of their paths."""
    label: str | None = None
    """The column of classes. This and the next three default to a column of their own name."""
    group: str | None = None
    """The column that says which examples are not independent. A group is never split."""
    reference: str | None = None
    """The column of expected outputs."""
    id: str | None = None
    """The column that names each example. Without one, rows are numbered from 0."""
    seed: int = 0
    """The seed of the split and of the shots. It does not follow the recipe's seeds, so every cell
    sees the same data."""
    limit: PositiveInt | None = None
    """Read only the first rows that `where` keeps, before any are held out. The rows that `each`
    makes of one count as one."""
    note: str = ""
    """Shown in the report: origin, credit, who wrote and labelled the data."""

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        inputs = [name for name in ("ids", "image", "audio") if getattr(self, name)]
        if self.text != "text":
            inputs.append("text")
        if len(inputs) > 1:
            raise ValueError(f"the model reads one column: give `{inputs[0]}` or `{inputs[1]}`")
        return self

    @model_validator(mode="after")
    def _shots_have_their_columns(self) -> Self:
        shown = [name for how in self.few_shot for name in fields_of(how.of or "")]
        self.require_early(*shown, *kit.Column(self.group or "group").fields)
        return self

    def require_early(self, *paths: str) -> None:
        for path in paths:
            if starts_at(path, self._late):
                raise ValueError(
                    f'shots need "{path}", so it must come before the first few-shot column in '
                    "`derive`"
                )

    @property
    def few_shot(self) -> list[Derivation]:
        """The entries of `derive` that draw shots."""
        return [how for how in self.derive.values() if _draws(how)]  # type: ignore[misc]

    @property
    def _late(self) -> list[str]:
        """The first few-shot column, and those that follow it."""
        draws = [_draws(how) for how in self.derive.values()]
        return list(self.derive)[draws.index(True) :] if any(draws) else []

    @property
    def expected(self) -> list[str]:
        """The columns of the source that the options name."""
        reads = self.ids or self.image or self.audio or self.text
        roles = filter(None, (reads, self.label, self.group, self.reference, self.id))
        where = [Derivation(expr=self.where)] if isinstance(self.where, str) else self.where
        named: list[How] = [*roles, *where, *self.derive.values()]
        fields = [field for how in named for field in names_read(how)]
        derived = {name for name, how in self.derive.items() if name not in names_read(how)}
        return [field for field in fields if field not in derived]

    def sheet(
        self,
        origin: str,
        rows: Written,
        more: Sequence[str] = (),
        folder: Path = Path(),
        prefix: str = "",
    ) -> Sheet:
        """One in which the columns that the options name, and `more`, are spelt as they do."""
        return Sheet(origin, rows, [*self.expected, *more, *_ROLES], folder, prefix)

    def choose(self, sheet: Sheet, tokenizer: Any) -> None:
        """Apply `where`, `derive` and `limit`, as far as they need no split."""
        values, tests = self._where(late=False)
        derived = {name: value for name, value in values.items() if starts_at(name, self.derive)}
        sheet.select({name: value for name, value in values.items() if name not in derived})
        waits = any(self._where(late=True))
        if not derived and not tests and not waits:
            sheet.keep_first(self.limit)
        early = [(name, how) for name, how in self.derive.items() if name not in self._late]
        where = Filter(derived, tests, tokenizer)
        where.derive(sheet, early, partial(derive, tokenizer=tokenizer))
        where.apply(sheet)
        if not waits:
            sheet.keep_first(self.limit)
        if not self.few_shot:
            self._give_roles(sheet)
            return
        groups = sheet.column(self.group) if self.group else sheet.columns.get("group")
        sheet.marks["group"] = [_group_name(group) for group in groups or [None] * len(sheet)]
        sheet.marks["question"] = list(map(str, shots.questions(sheet, self.few_shot[0])))

    def require_values(self, sheets: Iterable[Sheet], origin: str) -> None:
        """Refuse a value of `where` that `choose` found in none of the sheets."""
        require_present(self._where(late=False)[0], sheets, origin)

    def complete(self, sheet: Sheet, train: Sheet | None, tokenizer: Any) -> None:
        """Finish what `choose` began. Shots come from `train`, as `choose` left it; without
        few-shot columns it is not needed. Then `sheet.examples()` gives the split."""
        if self.few_shot:
            if train is None:
                raise pk.InputError(
                    f'Shots are drawn from the split "train", and {sheet.origin} has none.'
                )
            train = train.part(range(len(train)))  # it may be this very sheet
            shots.draw(sheet, train, max(how.shots or 0 for how in self.few_shot), self.seed)
            where = Filter(*self._where(late=True), tokenizer)
            late = [(name, self.derive[name]) for name in self._late]
            where.derive(sheet, late, partial(_derive_late, train=train, tokenizer=tokenizer))
            where.apply(sheet)
            require_present(where.values, [sheet], sheet.origin)
            sheet.keep_first(self.limit)
            self._mark_without_shots(sheet)
            self._give_roles(sheet)
        if "copy" in sheet.marks:
            self._name_copies(sheet)

    def _mark_without_shots(self, sheet: Sheet) -> None:
        """If the model reads shots, mark each row with all else that its input is made of."""
        paths, asked = names_read(self.text), []
        for name in reversed(self._late):
            how, others = self.derive[name], [p for p in paths if not starts_at(p, [name])]
            if others == paths:
                continue
            if _draws(how):
                asked.append(sheet.marks[f"then of {name}"])
                paths = others
            else:
                paths = others + [p for p in names_read(how) if not starts_at(p, [name])]
        if asked:
            beside = [[kit.Column(path).of(row) for row in sheet.records] for path in paths]
            rows = zip(*asked, *beside, strict=True)
            sheet.marks["without_shots"] = [r[0] if len(r) == 1 else as_text(r) for r in rows]

    def _where(self, late: bool) -> tuple[dict[str, Any], list[str]]:
        """The values and the conditions that must wait for the shots, or those that need not."""
        if not isinstance(self.where, str):
            return {k: v for k, v in self.where.items() if starts_at(k, self._late) == late}, []
        if not self._late:
            return {}, [] if late else [self.where]

        def waits(test: Expression) -> bool:
            return test.reads_any or bool({*test.columns} & {*self._late})

        return {}, [test for test in conditions(self.where) if waits(Expression(test)) == late]

    def _give_roles(self, sheet: Sheet) -> None:
        columns = sheet.columns
        roles = {role: getattr(self, role) for role in _ROLES if getattr(self, role)}
        if not self._reads_text(sheet):
            del roles["text"]
        values = {role: sheet.column(name) for role, name in roles.items()}
        if "text" in roles and "text" in self.model_fields_set:
            # A model reads numbers in `ids` or `input` before any `text`. Hold them as a CSV would.
            for name in ({"ids", "input"} & {*columns}) - {*self.derive}:
                if not isinstance(columns[name], Cells):
                    columns[name] = [_as_cell(value) for value in columns[name]]
        columns |= values
        for role in {"label", "group", "id"} & {*columns}:
            columns[role] = _stripped(columns[role])
        ids, numbers = columns.get("id"), sheet.marks["number"]
        if ids is None:
            columns["id"] = numbers
        elif not isinstance(ids, Cells) or ids.has_blanks():
            columns["id"] = [
                n if name is None else name for name, n in zip(ids, numbers, strict=True)
            ]
        if "text" in columns:
            self._require_texts(sheet, is_read="text" in roles)

    def _reads_text(self, sheet: Sheet) -> bool:
        """If the model reads something else, that gets its column here."""
        first = sheet.records[0]
        bare = "text" not in {*self.model_fields_set, *first}
        ids = self.ids or ("ids" if bare and "ids" in first else None)
        media, tensors = self.image or self.audio, isinstance(first.get("input"), list)
        if not ids and bare and "input_ids" in first and not media and not tensors:
            ids = "input_ids"
        if ids == "input_ids":
            _read_input_ids(sheet)
        elif ids:
            derive(sheet, "ids", Derivation(ids=ids))
        if media:
            derive(sheet, "input", Derivation(image=self.image, audio=self.audio))
        return not (ids or media or (bare and tensors))

    def _require_texts(self, sheet: Sheet, is_read: bool) -> None:
        texts = sheet.columns["text"]
        if isinstance(texts[0], dict):
            raise pk.InputError(
                f'{sheet.places[0]}: "{self.text}" is an object. Name a part of it, such as '
                f'"{self.text}.{next(iter(texts[0]), "")}".'
            )
        if not is_read:
            return
        for index in texts.starting_with("[") if isinstance(texts, Cells) else range(len(texts)):
            if isinstance(texts[index], kit.Untyped) and _WRITTEN_CHAT.match(texts[index]):
                raise pk.InputError(
                    f'{sheet.places[index]}: "{self.text}" looks like a chat, which a CSV can only '
                    f'hold as text. Save the table as JSON lines, or give `text: "{{{self.text}}}"` '
                    "to read it as it is written."
                )

    def _name_copies(self, sheet: Sheet) -> None:
        """The rows that `each` made of one share its group, and get the ids `ID#1`, `ID#2`, ..."""
        ids = [str(name) for name in sheet.columns["id"]]
        groups = sheet.columns.get("group", [None] * len(sheet))
        firsts: dict[str, str] = {}
        sheet.columns["group"] = [
            firsts.setdefault(number, name) if _group_name(group) is None else group
            for number, name, group in zip(sheet.marks["number"], ids, groups, strict=True)
        ]
        if self._follows_each(self.id or "id"):
            return
        used = set(ids)
        for index, copy in enumerate(sheet.marks["copy"]):
            while copy and ids[index] in used:  # another row may be called `ID#1` already
                ids[index] += f"#{copy}"
            used.add(ids[index])
        sheet.columns["id"] = ids

    def _follows_each(self, column: str) -> bool:
        """Whether it is made from a member of `each`, and so differs between a row's copies."""
        varying: set[str] = set()
        for name, how in self.derive.items():
            multiplies = isinstance(how, Derivation) and how.each is not None
            if multiplies or any(starts_at(path, varying) for path in names_read(how)):
                varying.add(name)
        return any(starts_at(path, varying) for path in names_read(column))


def unit_names(sheet: Sheet) -> list[str]:
    """After `choose`, a name for each row. Those with one name must be in one split: they have the
    same group, or without one the same input, or were made of one row."""
    if "question" in sheet.marks:
        groups, inputs = sheet.marks["group"], sheet.marks["question"]
    else:
        groups = sheet.columns.get("group", [None] * len(sheet))
        inputs = sheet.columns.get("text") or list(map(pk.Model.input_of, sheet.records))
    names = [str(x if group is None else group) for group, x in zip(groups, inputs, strict=True)]
    if "copy" not in sheet.marks:
        return names
    rows = ({"text": n, "group": row} for n, row in zip(names, sheet.marks["number"], strict=True))
    units = kit.units(pk.Examples(rows))
    least: dict[str, str] = {}  # unlike a row's number, it does not depend on the order of rows
    for unit, name in zip(units, names, strict=True):
        least[unit] = min(name, least.get(unit, name))
    return [least[unit] for unit in units]


def _draws(how: How) -> bool:
    return isinstance(how, Derivation) and how.shots is not None


def _derive_late(sheet: Sheet, name: str, how: How, train: Sheet, tokenizer: Any) -> None:
    if isinstance(how, Derivation) and _draws(how):
        sheet.marks[f"then of {name}"] = shots.questions(sheet, how)
        sheet.columns[name] = shots.prompts(sheet, train, how)
    else:
        derive(sheet, name, how, tokenizer)


def _group_name(group: Any) -> str | None:
    return None if group is None else str(group).strip() or None


def _as_cell(value: Any) -> Any:
    return kit.Untyped(value) if isinstance(value, int | float | list) else value


def _stripped(column: Sequence[Any]) -> Sequence[Any]:
    if isinstance(column, Cells) and column.is_stripped():
        return column
    return [
        type(v)(v.strip()) if isinstance(v, str) and not isinstance(v, kit.ClassName) else v
        for v in column
    ]


def _read_input_ids(sheet: Sheet) -> None:
    masks = sheet.columns.get("attention_mask", [None] * len(sheet))
    pairs = zip(sheet.column("input_ids"), masks, strict=True)
    rows = [{"input_ids": ids, "attention_mask": mask} for ids, mask in pairs]
    sheet.columns["ids"] = [example["ids"] for example in pk.Examples(rows, sheet.places)]
