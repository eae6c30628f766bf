"""Data sets with one example in each row: a file, or a data set on the Hugging Face hub."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

import probekit as pk
from probekit import kit
from probekit_basics.data.hub_files import FromHub, first_rows
from probekit_basics.data.shaping import Derivation, Placed, Sheet, names_read, require_present
from probekit_basics.data.table_files import as_record, numbered, read_rows, refuse_unread

_ROLES = ("text", "label", "group", "reference", "id")
_WRITTEN_CHAT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")


class Rows(pk.Dataset):
    """What the tabular data sets share: choosing rows, the columns' roles, and seeded splits."""

    shown_options: ClassVar = ("where",)

    where: dict[str, Any] = {}
    """Keep only the rows with these values; a list means any of its values."""
    derive: dict[str, str | Derivation] = {}
    """New columns, in order. Each is a column, a dotted path, a template such as
    `"{rewrite.subject}"`, or a mapping with `fill` and `with`, `ids`, `image`, `audio` or `value`."""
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
    test: PositiveFloat | None = None
    """Hold out this share (below 1) or this number of rows, as nearly as whole groups allow.
    Without a group, equal texts stay together. The rest is `train`."""
    validation: PositiveFloat | None = None
    """A share or number of rows to hold out for validation, as with `test`."""
    seed: int = 0
    """The seed of the split. It does not follow the recipe's seeds, so every cell sees the same data."""
    limit: PositiveInt | None = None
    """Read only the first rows that `where` keeps, before any are held out."""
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

    def unused_options(self) -> dict[str, str]:
        return {} if self.divides else {"seed": "nothing is held out by `test` or `validation`"}

    @property
    def divides(self) -> bool:
        return bool(self.test or self.validation)

    @property
    def expected(self) -> list[str]:
        """The columns of the file that the options name."""
        reads = self.ids or self.image or self.audio or self.text
        roles = filter(None, (reads, self.label, self.group, self.reference, self.id))
        named = [*roles, *self.where, *self.derive.values()]
        fields = [field for how in named for field in names_read(how)]
        derived = {name for name, how in self.derive.items() if name not in names_read(how)}
        return [field for field in fields if field not in derived]

    def sheet(self, origin: str, rows: Placed, more: Sequence[str], folder: Path) -> Sheet:
        """The chosen rows, with the derived columns. The paths in their cells start at `folder`."""
        sheet = Sheet(origin, rows, [*self.expected, *more, *_ROLES], folder)
        late = {k: v for k, v in self.where.items() if k.partition(".")[0] in self.derive}
        sheet.select({name: value for name, value in self.where.items() if name not in late})
        if not late:
            sheet.keep(range(len(sheet.records))[: self.limit])
        for name, how in self.derive.items():
            sheet.derive(name, how)
        sheet.select(late)
        sheet.keep(range(len(sheet.records))[: self.limit])
        return sheet

    def examples(self, sheet: Sheet, prefix: str = "") -> Placed:
        first = sheet.records[0]
        roles = {role: getattr(self, role) for role in _ROLES if getattr(self, role)}
        bare = "text" not in {*self.model_fields_set, *first}
        ids = self.ids or ("ids" if bare and "ids" in first else None)
        reads_other = self.image or self.audio or isinstance(first.get("input"), list)
        if not ids and bare and "input_ids" in first and not reads_other:
            ids = "input_ids"
        if ids == "input_ids":
            _read_input_ids(sheet)
        elif ids:
            sheet.derive("ids", Derivation(ids=ids))
        if media := self.image or self.audio:
            sheet.derive("input", Derivation(image=self.image, audio=self.audio))
        if ids or media or (bare and isinstance(first.get("input"), list)):
            del roles["text"]
        values = {role: sheet.column(name) for role, name in roles.items()}
        if "text" in roles and "text" in self.model_fields_set:
            # A model reads numbers in `ids` or `input` before any `text`. Hold them as a CSV would.
            for name, record in product({"ids", "input"} - {*self.derive}, sheet.records):
                if isinstance(record.get(name), int | float | list):
                    record[name] = kit.Untyped(record[name])
        for index, example in enumerate(sheet.records):
            example |= {role: column[index] for role, column in values.items()}
            for role in ("label", "group", "id"):
                value = example.get(role)
                if isinstance(value, str) and not isinstance(value, kit.ClassName):
                    example[role] = type(value)(value.strip())
            if example.get("id") is None:
                example["id"] = f"{prefix}{sheet.numbers[index]}"
        if isinstance(first.get("text"), dict):
            raise pk.InputError(
                f'{sheet.places[0]}: "{self.text}" is an object. Name a part of it, such as '
                f'"{self.text}.{next(iter(first["text"]), "")}".'
            )
        for place, example in zip(sheet.places, sheet.records, strict=True):
            text = example.get("text") if "text" in roles else None
            if isinstance(text, kit.Untyped) and _WRITTEN_CHAT.match(text):
                raise pk.InputError(
                    f'{place}: "{self.text}" looks like a chat, which a CSV can only hold as text. '
                    f'Save the table as JSON lines, or give `text: "{{{self.text}}}"` to read it '
                    "as it is written."
                )
        return list(zip(sheet.places, sheet.records, strict=True))

    def held_out(self, examples: Placed) -> dict[str, Placed]:
        """`train` and the held-out splits. Which side a group is on does not depend on row order."""
        keys = [
            str(e.get("text", pk.Model.input_of(e)) if e.get("group") is None else e["group"])
            for _, e in examples
        ]
        sizes = Counter(keys)
        order = sorted(sizes, key=lambda k: hashlib.sha256(f"{self.seed} {k}".encode()).digest())
        side: dict[str, str] = {}
        names = [name for name in ("test", "validation") if getattr(self, name)]
        for name in names:
            size = getattr(self, name)
            missing = size * len(examples) if size < 1 else size
            for rank, key in enumerate([key for key in order if key not in side]):
                if not rank or sizes[key] < 2 * missing:  # taking it comes nearer than leaving it
                    side[key], missing = name, missing - sizes[key]
        splits: dict[str, Placed] = {name: [] for name in ("train", *names)}
        for key, example in zip(keys, examples, strict=True):
            splits[side.get(key, "train")].append(example)
        if empty := [name for name, part in splits.items() if not part]:
            raise pk.InputError(
                f"There is too little data for the split: {len(examples)} rows in {len(sizes)} "
                f'groups leave none for "{empty[0]}". Hold out less, or add rows.'
            )
        return splits

    def data(self, splits: dict[str, Placed]) -> pk.Data:
        parts = {
            name: pk.Examples([example for _, example in part], [place for place, _ in part])
            for name, part in splits.items()
        }
        return pk.Data(parts, note=self.note)


def _read_input_ids(sheet: Sheet) -> None:
    pairs = zip(sheet.column("input_ids"), sheet.records, strict=True)
    rows = [{"input_ids": ids, "attention_mask": row.get("attention_mask")} for ids, row in pairs]
    for record, example in zip(sheet.records, pk.Examples(rows, sheet.places), strict=True):
        record["ids"] = example["ids"]


class Table(Rows):
    """A CSV, TSV, JSON, JSONL or Parquet file, or rows given outright. Undivided, it is the one
    split `all`.

    The cells of a CSV or TSV stay text. Its delimiter may be a comma, tab, semicolon or bar.
    """

    path: Path | None = None
    """The file."""
    rows: Any = None
    """In place of `path`: a list of mappings or texts; in Python also a DataFrame or a Dataset."""
    field: str | None = None
    """In a JSON file that is one object, the dotted path of its array of rows."""
    columns: pk.Many[str] | None = None
    """The names of the columns, in order, for a CSV or TSV without a header, or for JSON rows that
    are lists."""
    quoted: bool | None = None
    """Whether double quotes around a cell only wrap it, or are part of its text. A TSV may need it."""
    split: str | None = None
    """The column that names each row's split, in place of `test` and `validation`."""

    @model_validator(mode="after")
    def _one_origin_and_one_way_to_split(self) -> Self:
        if (self.path is None) == (self.rows is None):
            raise ValueError("give one of `path` and `rows`")
        if self.split and self.divides:
            raise ValueError("give the column `split`, or `test` and `validation`, not both")
        return self

    def load(self, tokenizer: Any, cache: kit.Cache) -> pk.Data:
        more = [self.split] if self.split else []
        if self.path:
            expected = [*self.expected, *more]
            if "text" in expected and "text" not in self.model_fields_set:
                expected.append("input_ids")
            rows = read_rows(self.path, expected, self.columns, self.field, self.quoted)
        else:
            refuse_unread("`rows`", columns=self.columns, field=self.field, quoted=self.quoted)
            rows = _given(self.rows)
        folder = self.path.parent if self.path else Path()
        sheet = self.sheet(str(self.path or "The data"), rows, more, folder)
        require_present(self.where, [sheet], sheet.origin)
        if not self.split:
            examples = self.examples(sheet)
            return self.data(self.held_out(examples) if self.divides else {"all": examples})
        names = [str(name).strip().lower() for name in sheet.column(self.split)]
        splits: dict[str, Placed] = {}
        side: dict[str, str] = {}
        for name, (place, example) in zip(names, self.examples(sheet), strict=True):
            splits.setdefault(name, []).append((place, example))
            group = example.get("group")
            if group is not None and side.setdefault(str(group), name) != name:
                raise pk.InputError(
                    f'{sheet.origin}: the group "{group}" is in both {side[str(group)]} and {name}, '
                    "so the held-out rows are not independent. Use `test` in place of `split`."
                )
        return self.data(splits)


def _given(rows: Any) -> Placed:
    rows = kit.as_rows(rows)
    records = [as_record(row) for row in rows] if isinstance(rows, list | tuple) else [None]
    if None in records:
        raise pk.InputError("`rows` takes a list of mappings or texts, a DataFrame or a Dataset.")
    return numbered(records)


class HubData(FromHub, Rows):
    """A Hugging Face data set, by its hub name or folder, with its own splits.

    The folder may be one from `save_to_disk`. Class numbers become their names, and a CSV's cells
    stay text. `limit` applies to each split; `test` and `validation` are taken from `train`, and
    replace the splits of those names.
    """

    splits: pk.Many[str] | None = None
    """The splits to read. Default: all."""

    def load(self, tokenizer: Any, cache: kit.Cache) -> pk.Data:
        loaded, cells = self.load_splits(self.expected)
        if self.divides and list(loaded) == ["all"]:
            loaded, cells = {"train": loaded["all"]}, {"train": cells.get("all")}
        divided = ["train"] if self.divides else []
        sheets = {}
        for name in dict.fromkeys((*divided, *(self.splits or loaded))):
            self.require_split(name, loaded)
            records = first_rows(loaded[name], cells.get(name), None if self.where else self.limit)
            sheets[name] = self.sheet(f"{self.name} ({name})", numbered(records), (), Path())
        require_present(self.where, list(sheets.values()), self.name)
        splits = {name: self.examples(sheet, f"{name}-") for name, sheet in sheets.items()}
        return self.data(splits | self.held_out(splits["train"]) if divided else splits)
