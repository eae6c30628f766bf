"""Data sets with one example in each row: a file, or a data set on the Hugging Face hub."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveFloat, field_validator, model_validator

import probekit as pk
from probekit import kit
from probekit_basics.data.derivations import Derivation
from probekit_basics.data.downloads import downloaded, shown_url
from probekit_basics.data.hub_files import FromHub, HubSplits
from probekit_basics.data.shaping import Shaped, unit_names
from probekit_basics.data.sheet import Sheet, Written
from probekit_basics.data.table_files import as_record, read_rows, refuse_unread


class Rows(Shaped):
    """What the tabular data sets share: shaping, and seeded splits."""

    test: PositiveFloat | None = None
    """Hold out this share (below 1) or this number of rows, as nearly as whole groups allow.
    Without a group, equal texts stay together. The rest is `train`."""
    validation: PositiveFloat | None = None
    """A share or number of rows to hold out for validation, as with `test`."""

    def unused_options(self) -> dict[str, str]:
        if self.held_out or self.few_shot:
            return {}
        return {"seed": "nothing is held out by `test` or `validation`"}

    @property
    def held_out(self) -> list[str]:
        return [name for name in ("test", "validation") if getattr(self, name)]

    def sides(self, sheet: Sheet) -> list[str]:
        """Each row's split. Which side a group is on does not depend on row order."""
        keys = unit_names(sheet)
        sizes = Counter(keys)
        order = sorted(sizes, key=lambda k: hashlib.sha256(f"{self.seed} {k}".encode()).digest())
        side: dict[str, str] = {}
        for name in self.held_out:
            size = getattr(self, name)
            missing = size * len(keys) if size < 1 else size
            for rank, key in enumerate([key for key in order if key not in side]):
                if not rank or sizes[key] < 2 * missing:  # taking it comes nearer than leaving it
                    side[key], missing = name, missing - sizes[key]
                if missing <= 0:
                    break
        sides = [side.get(key, "train") for key in keys]
        if empty := [name for name in ("train", *self.held_out) if name not in sides]:
            raise pk.InputError(
                f"There is too little data for the split: {len(keys)} rows in {len(sizes)} "
                f'groups leave none for "{empty[0]}". Hold out less, or add rows.'
            )
        return sides

    def divided(
        self, sheet: Sheet, sides: Sequence[str], names: Sequence[str], tokenizer: Any
    ) -> dict[str, Sheet]:
        """The splits `names`, completed. `sides` has the split of each row that was chosen."""
        sheet.marks["split"] = sides
        self.complete(sheet, _part(sheet, "train") if self.few_shot else None, tokenizer)
        parts = {name: _part(sheet, name) for name in names}
        for name, part in parts.items():
            if part is None:
                raise pk.InputError(f'`where` and `limit` leave no row in the split "{name}".')
        return {name: part for name, part in parts.items() if part}


def _part(sheet: Sheet, split: str) -> Sheet | None:
    rows = [index for index, name in enumerate(sheet.marks["split"]) if name == split]
    return sheet.part(rows) if rows else None


class Table(Rows):
    """A CSV, TSV, JSON, JSONL, Parquet or text file, or rows given outright. Undivided, it is the
    one split `all`.

    The cells of a CSV or TSV stay text. Its delimiter may be a comma, tab, semicolon or bar.
    """

    path: Path | None = None
    """The file."""
    url: str | None = None
    """In place of `path`: the file's address. It is downloaded once, into the cache."""
    sha256: Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")] | None = None
    """The SHA-256 that the file at `url` must have."""
    rows: Any = None
    """In place of `path`: a list of mappings or texts; in Python also a DataFrame or a Dataset."""
    field: str | None = None
    """In a JSON file that is one object, the dotted path of its rows."""
    columns: pk.Many[str] | None = None
    """The names of the columns, in order, for a CSV or TSV without a header, or for JSON rows that
    are lists. With one name, each line of the file is a row."""
    quoted: bool | None = None
    """Whether double quotes around a cell only wrap it, or are part of its text. A TSV may need it."""
    split: str | None = None
    """The column that names each row's split, in place of `test` and `validation`."""

    @field_validator("url")
    @classmethod
    def _on_the_web(cls, url: str | None) -> str | None:
        if url is not None and urlsplit(url).scheme not in ("http", "https"):
            raise ValueError("an address starts with https:// or http://. For a file, give `path`")
        if url is not None and "@" in urlsplit(url).netloc:
            raise ValueError(
                "an address cannot hold a password. Download the file, and give `path`"
            )
        return url

    @model_validator(mode="after")
    def _one_origin_and_one_way_to_split(self) -> Self:
        if sum(origin is not None for origin in (self.path, self.url, self.rows)) != 1:
            raise ValueError("give one of `path`, `url` and `rows`")
        if (self.url is None) != (self.sha256 is None):
            raise ValueError(
                "`url` and `sha256` go together, so that a changed file is noticed. The command "
                "`sha256sum FILE` prints it"
            )
        if self.split and self.held_out:
            raise ValueError("give the column `split`, or `test` and `validation`, not both")
        self.require_early(*filter(None, [self.split]))
        return self

    def load(self, tokenizer: Any, cache: kit.Cache) -> pk.Data:
        sheet = self._read(cache)
        at_stake = self._splits_under_limit(sheet)
        self.choose(sheet, tokenizer)
        self.require_values([sheet], sheet.origin)
        if self.split:
            sides = [str(name).strip().lower() for name in sheet.column(self.split)]
            parts = self.divided(sheet, sides, list(dict.fromkeys(sides)), tokenizer)
            _require_whole_groups(sheet)
        elif self.held_out:
            parts = self.divided(sheet, self.sides(sheet), ["train", *self.held_out], tokenizer)
        else:
            self.complete(sheet, sheet, tokenizer)
            parts = {"all": sheet}
        splits = {name: part.examples() for name, part in parts.items()}
        if list(splits) == ["train"]:  # the others stay, empty, or a stage would measure `train`
            splits |= {name: pk.Examples([]) for name in at_stake if name != "train"}
        return pk.Data(splits, note=self.note)

    def _splits_under_limit(self, sheet: Sheet) -> list[str]:
        """Those of the file that `limit` may cut off, unless `where` chooses among them."""
        if not self.split or not self.limit or self.split in str(self.where):
            return []
        written = {str(name or "").strip().lower() for name in sheet.columns.get(self.split, ())}
        return sorted(written - {""})

    def _read(self, cache: kit.Cache) -> Sheet:
        more = [self.split] if self.split else []
        path = downloaded(self.url, self.sha256, cache) if self.url and self.sha256 else self.path
        if path is None:
            refuse_unread("`rows`", columns=self.columns, field=self.field, quoted=self.quoted)
            return self.sheet("The data", _given(self.rows), more)
        expected = [*self.expected, *more]
        if "text" in expected and "text" not in self.model_fields_set:
            expected.append("input_ids")
        origin = shown_url(self.url) if self.url else str(path)
        rows = read_rows(path, expected, self.columns, self.field, self.quoted, origin)
        return self.sheet(origin, rows, more, Path() if self.url else path.parent)


def _require_whole_groups(sheet: Sheet) -> None:
    side: dict[str, str] = {}
    for name, group in zip(sheet.marks["split"], sheet.columns.get("group", ()), strict=False):
        if group is not None and side.setdefault(str(group), name) != name:
            raise pk.InputError(
                f'{sheet.origin}: the group "{group}" is in both {side[str(group)]} and {name}, '
                "so the held-out rows are not independent. Use `test` in place of `split`."
            )


def _given(rows: Any) -> Written:
    rows = kit.as_rows(rows)
    records: list[Any] = [None]
    if isinstance(rows, list | tuple):
        records = [as_record(row) for row in rows]
    if None in records:
        raise pk.InputError("`rows` takes a list of mappings or texts, a DataFrame or a Dataset.")
    return Written.numbered(records, "The data")


class HubData(FromHub, Rows):
    """A Hugging Face data set, by its hub name or folder, with its own splits.

    The folder may be one from `save_to_disk`. Class numbers become their names, and a CSV's cells
    stay text. `limit` applies to each split; `test` and `validation` are taken from `train`, and
    replace the splits of those names. A split is downloaded when it is first used.
    """

    splits: pk.Many[str] | None = None
    """The splits to read. Default: all."""

    def load(self, tokenizer: Any, cache: kit.Cache) -> pk.Data:
        source = self.open("train" if self.held_out else "all")
        reader = _HubReader(self, source, tokenizer)
        names = reader.names
        # The digest of a split that is not read cannot cover the pictures that its paths lead to.
        has_paths = Path(self.name).is_dir() and (self.image or self.audio or self._derives_media)
        if self.splits or len(names) == 1 or source.version is None or has_paths:
            return pk.Data({name: reader.examples(name) for name in names}, note=self.note)
        options = self.model_dump(exclude={"name", "note"}, exclude_defaults=True)
        described = json.dumps([source.version, repr(options)])
        splits = {
            name: kit.LazyExamples(
                partial(reader.rows, name),
                partial(_digest, described, name),
                partial(reader.origins, name),
            )
            for name in names
        }
        return pk.Data(splits, note=self.note)

    @property
    def _derives_media(self) -> bool:
        return any(isinstance(h, Derivation) and (h.image or h.audio) for h in self.derive.values())


def _digest(*texts: str) -> str:
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:32]


class _HubReader:
    """Makes each split when it is asked for, from no more of the source than that one needs."""

    def __init__(self, options: HubData, source: HubSplits, tokenizer: Any) -> None:
        self._options, self._source, self._tokenizer = options, source, tokenizer
        self._carved = ["train", *options.held_out] if options.held_out else []
        wanted = [*self._carved[:1], *(options.splits or source.names)]
        self.names = list(dict.fromkeys([*wanted, *self._carved]))
        self._own = [name for name in self.names if name not in self._carved[1:]]
        for name in self._own:
            options.require_split(name, source.names)
        self._chosen, self._carve = cache(self._choose), cache(self._divide_train)
        self._finished = cache(self._finish)

    def examples(self, name: str) -> pk.Examples:
        return self._finished(name)[0]

    def rows(self, name: str) -> tuple[Sequence[Any], Sequence[str]]:
        examples, places = self._finished(name)
        return list(examples), places

    def origins(self, name: str, index: int) -> Sequence[Any]:
        return self.examples(name).origins(index)

    def _finish(self, name: str) -> tuple[pk.Examples, Sequence[str]]:
        sheet = self._sheet(name)
        return sheet.examples(), sheet.places

    def _sheet(self, name: str) -> Sheet:
        options, own = self._options, "train" if name in self._carved else name
        options.require_values(map(self._chosen, [own, *self._own]), options.name)
        if name in self._carved:
            return self._carve()[name]
        sheet = self._chosen(name)
        sheet = sheet.part(range(len(sheet)))
        options.complete(sheet, self._train() if options.few_shot else None, self._tokenizer)
        return sheet

    def _choose(self, name: str) -> Sheet:
        options, origin = self._options, f"{self._options.name} ({name})"
        records = self._source.records(
            name, options.expected, None if options.where else options.limit
        )
        sheet = options.sheet(origin, Written.numbered(records, origin), prefix=f"{name}-")
        options.choose(sheet, self._tokenizer)
        return sheet

    def _divide_train(self) -> dict[str, Sheet]:
        sheet = self._chosen("train")
        sheet = sheet.part(range(len(sheet)))
        return self._options.divided(
            sheet, self._options.sides(sheet), self._carved, self._tokenizer
        )

    def _train(self) -> Sheet | None:
        """The rows that may be shots."""
        name = next((name for name in ("train", "all") if name in self._source.names), None)
        if name is None:
            return None
        sheet = self._chosen(name)
        if not self._carved:
            return sheet
        return sheet.part(
            [n for n, side in enumerate(self._options.sides(sheet)) if side == "train"]
        )
