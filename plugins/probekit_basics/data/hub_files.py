"""Reading a Hugging Face data set, so that its values are what its files say."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import probekit as pk
from probekit import kit
from probekit_basics.data.csv_files import cell_value
from probekit_basics.data.shaping import Record
from probekit_basics.data.table_files import refuse_unread
from probekit_basics.hub_names import HubName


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

    def published(self, **options: Any) -> Any:
        """As `load_dataset` gives it. On the hub, the whole run reads one commit."""
        import datasets

        revision = self.revision
        if not Path(self.name).exists():
            revision = kit.pinned(f"datasets/{self.name}@{revision or 'main'}", self._commit)
        return datasets.load_dataset(self.name, self.subset, revision=revision, **options)

    def _commit(self) -> str:
        from huggingface_hub import dataset_info

        with suppress(Exception):  # `datasets` then reads its cache, or says what is wrong
            return str(dataset_info(self.name, revision=self.revision, timeout=10).sha)
        return self.revision or "main"

    def require_split(self, split: str, splits: Collection[str]) -> None:
        if split not in splits:
            raise pk.InputError(f'{self.name} has no split "{split}". {kit.suggest(split, splits)}')

    def load_splits(self, used: Sequence[str]) -> tuple[Any, Any]:
        """The splits as `datasets` types them, and those of a CSV as text too: pandas would make 7
        of `007`, and nothing of `NA`. The caller is going to read the columns `used`."""
        import datasets

        with self.loading():
            if (saved := self.saved("all")) is not None:
                return saved, {}
            typed = self.published()
            first = next(iter(typed.values()))
            if first.info.builder_name == "csv":
                texts = {column: datasets.Value("string") for column in first.features}
                cells = self.published(features=datasets.Features(texts), keep_default_na=False)
                return typed, cells
        for name, kind in first.features.items():
            is_time = isinstance(kind, datasets.Value) and kind.dtype.startswith("timestamp")
            if is_time and name in used and first.info.builder_name == "json":
                raise pk.InputError(
                    f'datasets has turned the texts in "{name}" into times, which are spelt '
                    "differently. Read the JSON file with `use: table`."
                )
        return typed, {}


def first_rows(typed: Any, cells: Any, limit: int | None) -> list[Record]:
    """The first `limit` rows of a split. If it has `cells`, its plain columns are read from those."""
    import datasets

    if limit and limit < len(typed):
        typed = typed.select(range(limit))
    records = list(kit.as_rows(typed))
    if cells is not None:
        plain = [name for name, kind in typed.features.items() if isinstance(kind, datasets.Value)]
        for record, texts in zip(records, first_rows(cells, None, limit), strict=True):
            record |= {name: cell_value(texts[name]) for name in plain}
    return records
