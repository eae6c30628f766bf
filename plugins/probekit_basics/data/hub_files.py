"""Reading a Hugging Face data set, so that its values are what its files say."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import probekit as pk
from probekit import kit
from probekit_basics.data.cells import Record, cell_value
from probekit_basics.data.table_files import refuse_unread
from probekit_basics.hub_names import HubName

# A folder of pictures numbers its classes by looking at all its splits, so it is read whole.
_SPLIT_BY_SPLIT = ("arrow", "csv", "json", "parquet", "text")


class FromHub(pk.Options):
    """The options that name a Hugging Face data set."""

    name: HubName
    """Its name on the hub, or a folder of data files or from `save_to_disk`."""
    subset: str | None = None
    """Which of its configurations to read."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Report what `datasets` cannot load as bad input."""
        import datasets

        if Path(self.name).is_dir():
            refuse_unread(f"the folder {self.name}", revision=self.revision)
        try:
            yield
        except pk.InputError:
            raise
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise pk.InputError(
                f'Could not load the data set "{self.name}". Check the name or folder, and the '
                f"network if it has not been downloaded before. Hugging Face says: {error}"
            ) from error

    def saved(self, undivided: str) -> Any:
        """The splits of a folder from `save_to_disk`, or its one split `undivided`. Else None."""
        import datasets

        if not any(Path(self.name, file).exists() for file in ("dataset_dict.json", "state.json")):
            return None
        refuse_unread(f"the saved data set {self.name}", subset=self.subset)
        saved = datasets.load_from_disk(self.name)
        return {undivided: saved} if isinstance(saved, datasets.Dataset) else saved

    def pinned_revision(self) -> str | None:
        """On the hub, the whole run reads one commit."""
        if Path(self.name).exists():
            return self.revision
        return kit.pinned(f"datasets/{self.name}@{self.revision or 'main'}", self._commit)

    def _commit(self) -> str:
        from huggingface_hub import dataset_info

        with suppress(Exception):  # `datasets` then reads its cache, or says what is wrong
            return str(dataset_info(self.name, revision=self.revision, timeout=10).sha)
        return self.revision or "main"

    def require_split(self, split: str, splits: Collection[str]) -> None:
        if split not in splits:
            raise pk.InputError(f'{self.name} has no split "{split}". {kit.suggest(split, splits)}')

    def open(self, undivided: str) -> "HubSplits":
        """Find its splits, and download none. A saved one without splits has that of `undivided`."""
        import datasets

        with self.loading():
            if (saved := self.saved(undivided)) is not None:
                return HubSplits(self, None, list(saved), whole=saved, is_saved=True)
            revision = self.pinned_revision()
            listing = _folder(self, "") / "splits.json"  # for a later run without a network
            try:
                builder = datasets.load_dataset_builder(self.name, self.subset, revision=revision)
            except ConnectionError:
                if not listing.exists():
                    raise
                return HubSplits(self, revision, **json.loads(listing.read_text()))
            files = builder.config.data_files
            if not files or builder.info.builder_name not in _SPLIT_BY_SPLIT:
                whole = datasets.load_dataset(self.name, self.subset, revision=revision)
                return HubSplits(self, revision, list(whole), whole=whole)
            names = list(map(str, files))
            if Path(self.name).exists():
                return HubSplits(self, revision, names, _contents(Path(self.name), files))
            version = f"{self.name}@{builder.hash}"
            written = json.dumps({"names": names, "version": version})
            if not listing.exists() or listing.read_text() != written:
                listing.parent.mkdir(parents=True, exist_ok=True)
                listing.write_text(written)
            return HubSplits(self, revision, names, version)


def _folder(source: FromHub, split: str) -> Path:
    """`datasets` takes a cached data set to be whole, so each split gets a cache of its own."""
    import datasets

    name = hashlib.sha256(json.dumps([source.name, source.subset, source.revision]).encode())
    return Path(datasets.config.HF_DATASETS_CACHE, "by_split", name.hexdigest()[:16], split)


def _contents(folder: Path, files: Mapping[str, Sequence[str]]) -> str:
    """A digest of each split's files, and of the card that says how to read them."""
    total = hashlib.sha256()
    for split, paths in {**files, "": [*map(str, folder.glob("README.md"))]}.items():
        total.update(str(split).encode())
        for path in paths:
            with Path(path).open("rb") as stream:
                total.update(hashlib.file_digest(stream, "sha256").digest())
    return total.hexdigest()


@dataclass
class HubSplits:
    source: FromHub
    revision: str | None
    names: list[str]
    version: str | None = None
    """What decides the contents of the splits, where each can be fetched alone."""
    whole: Mapping[str, Any] | None = None
    """All the splits, where not."""
    is_saved: bool = False
    """Whether it is a folder from `save_to_disk`."""

    def split(self, name: str, **options: Any) -> Any:
        """As `load_dataset` gives it with these options. It also takes such as `train[:10%]`."""
        import datasets

        source = self.source
        parts = sorted({part.partition("[")[0].strip() for part in name.split("+")})
        if name == "all" and name not in self.names and not self.is_saved:
            parts = self.names
        for part in [name] if self.is_saved else parts:
            source.require_split(part, self.names)
        with source.loading():
            if self.whole is not None and name in self.whole and not options:
                return self.whole[name]
            if self.whole is None:
                options["cache_dir"] = str(_folder(source, "+".join(parts)))
            builder = datasets.load_dataset_builder(
                source.name, source.subset, revision=self.revision, **options
            )
            # Asked for one split, `load_dataset` would still download them all.
            if self.whole is None:
                for other in [key for key in builder.config.data_files or () if key not in parts]:
                    del builder.config.data_files[other]
            builder.info.size_in_bytes = None  # the disk need not have room for the others
            builder.download_and_prepare(verification_mode="no_checks")
            return builder.as_dataset(name)

    def records(self, name: str, used: Sequence[str], limit: int | None) -> list[Record]:
        """The first rows of a split, of which the caller is going to read the columns `used`. A
        CSV's plain columns are read as text: pandas would make 7 of `007`, and nothing of `NA`."""
        import datasets

        typed = self.split(name)
        records = _first_rows(typed, limit)
        kind = None if self.is_saved else typed.info.builder_name
        plain = {k: v for k, v in typed.features.items() if isinstance(v, datasets.Value)}
        if kind == "csv":
            texts = datasets.Features(
                {column: datasets.Value("string") for column in typed.features}
            )
            cells = _first_rows(self.split(name, features=texts, keep_default_na=False), limit)
            for record, written in zip(records, cells, strict=True):
                record |= {column: cell_value(written[column]) for column in plain}
        for column, feature in plain.items():
            if kind == "json" and column in used and feature.dtype.startswith("timestamp"):
                raise pk.InputError(
                    f'datasets has turned the texts in "{column}" into times, which are spelt '
                    "differently. Read the JSON file with `use: table`."
                )
        return records


def _first_rows(split: Any, limit: int | None) -> list[Record]:
    return list(kit.as_rows(split.select(range(limit)) if limit and limit < len(split) else split))
