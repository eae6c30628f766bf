"""Data sets with one example in each row: a file, or a data set on the Hugging Face hub."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

import probekit as pk
from probekit_basics.models import folder_or_name
from probekit_basics.table_files import Record, named_columns, read_table

_ROLES = ("text", "label", "group", "reference", "id")


class Rows(pk.Dataset):
    """What the tabular data sets share: the columns' roles, and seeded splits."""

    text: str = "text"
    """The column that the model reads."""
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
    """Like `test`."""
    seed: int = 0
    """Of the split. It does not follow the recipe's seeds, so every cell sees the same data."""
    limit: PositiveInt | None = None
    """Read only the first rows, before any are held out."""
    note: str = ""
    """Shown in the report: source, credit, who wrote and labelled the data."""

    @property
    def required(self) -> list[str]:
        return [name for role in _ROLES if (name := getattr(self, role))]

    @property
    def optional(self) -> list[str]:
        return [role for role in _ROLES if not getattr(self, role)]

    def examples(self, records: Sequence[Record], prefix: str = "") -> list[Record]:
        examples = []
        for number, record in enumerate(records[: self.limit]):
            example = dict(record)
            for role in _ROLES:
                if (column := getattr(self, role) or role) in record:
                    value = record[column]
                    tidy = isinstance(value, str) and role in ("label", "group", "id")
                    example[role] = value.strip() if tidy else value
            if isinstance(example["text"], int | float):
                example["text"] = str(example["text"])
            if example.get("id") is None:
                example["id"] = f"{prefix}{number}"
            examples.append(example)
        return examples

    def held_out(self, examples: list[Record]) -> dict[str, list[Record]]:
        """`train` and the held-out splits. Which side a group is on does not depend on row order."""
        keys = [str(e["text"] if e.get("group") is None else e["group"]) for e in examples]
        sizes: dict[str, int] = {}
        for key in keys:
            sizes[key] = sizes.get(key, 0) + 1
        order = sorted(sizes, key=lambda k: hashlib.sha256(f"{self.seed} {k}".encode()).digest())
        side: dict[str, str] = {}
        names = [name for name in ("test", "validation") if getattr(self, name)]
        for name in names:
            size = getattr(self, name)
            missing = size * len(examples) if size < 1 else size
            for rank, key in enumerate([key for key in order if key not in side]):
                if not rank or sizes[key] < 2 * missing:  # taking it comes nearer than leaving it
                    side[key], missing = name, missing - sizes[key]
        splits: dict[str, list[Record]] = {name: [] for name in ("train", *names)}
        for key, example in zip(keys, examples, strict=True):
            splits[side.get(key, "train")].append(example)
        if empty := [name for name, part in splits.items() if not part]:
            raise pk.InputError(
                f"There is too little data for the split: {len(examples)} rows in {len(sizes)} "
                f'groups leave none for "{empty[0]}". Hold out less, or add rows.'
            )
        return splits

    def data(self, splits: dict[str, list[Record]]) -> pk.Data:
        return pk.Data({name: pk.Examples(part) for name, part in splits.items()}, note=self.note)


class Table(Rows):
    """A CSV, TSV, JSONL or Parquet file. Undivided, it is the one split `all`.

    The cells of a CSV or TSV stay text. Its delimiter may be a comma, tab, semicolon or bar.
    """

    path: Path
    columns: pk.Many[str] | None = None
    """The names of the columns, in order, for a CSV or TSV without a header."""
    split: str | None = None
    """The column that names each row's split, in place of `test` and `validation`."""

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        if self.split and (self.test or self.validation):
            raise ValueError("give the column `split`, or `test` and `validation`, not both")
        return self

    def load(self, tokenizer: Any, cache: pk.Cache) -> pk.Data:
        required = self.required + ([self.split] if self.split else [])
        examples = self.examples(read_table(self.path, required, self.optional, self.columns))
        if self.split is None:
            divided = self.test or self.validation
            return self.data(self.held_out(examples) if divided else {"all": examples})
        splits: dict[str, list[Record]] = {}
        side: dict[object, str] = {}
        for example in examples:
            name, group = str(example[self.split]).strip().lower(), example.get("group")
            splits.setdefault(name, []).append(example)
            if group is not None and side.setdefault(group, name) != name:
                raise pk.InputError(
                    f'{self.path}: the group "{group}" is in both {side[group]} and {name}, so '
                    "the held-out rows are not independent. Use `test` in place of `split`."
                )
        return self.data(splits)


class HubData(Rows):
    """A Hugging Face data set, by its hub name or folder, with its own splits.

    Class numbers become their names. `limit` applies to each split; `test` and `validation` are
    taken from `train`, and replace the splits of those names.
    """

    name: str
    subset: str | None = None
    revision: str | None = None
    splits: pk.Many[str] | None = None
    """The splits to read. Default: all."""

    @field_validator("name")
    @classmethod
    def _local(cls, name: str, info: ValidationInfo) -> str:
        return folder_or_name(name, info)

    def load(self, tokenizer: Any, cache: pk.Cache) -> pk.Data:
        import datasets

        try:
            if (Path(self.name) / "dataset_dict.json").exists():
                loaded = datasets.load_from_disk(self.name)
            else:
                loaded = datasets.load_dataset(self.name, self.subset, revision=self.revision)
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise pk.InputError(
                f'Could not load the data set "{self.name}". Check the name or folder, and the '
                f"network if it has not been downloaded before. Hugging Face says: {error}"
            ) from error
        divided = ["train"] if self.test or self.validation else []
        for name in (*(self.splits or ()), *divided):
            if name not in loaded:
                raise pk.InputError(
                    f'{self.name} has no split "{name}". {pk.suggest(name, loaded)}'
                )
        splits = {}
        for name in dict.fromkeys((*divided, *(self.splits or loaded))):
            part = loaded[name]
            records = part.select(range(min(self.limit or len(part), len(part)))).to_list()
            for column, kind in part.features.items():
                if isinstance(kind, datasets.ClassLabel):
                    names = dict(enumerate(kind.names))  # a hidden label is -1
                    records = [record | {column: names.get(record[column])} for record in records]
            rows = [(f"row {number}", record) for number, record in enumerate(records)]
            named = named_columns(rows, self.required, self.optional, f"{self.name} ({name})")
            splits[name] = self.examples(named, f"{name}-")
        return self.data(splits | self.held_out(splits["train"]) if divided else splits)
