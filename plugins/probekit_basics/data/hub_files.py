"""Reading a Hugging Face data set, so that its values are what its files say."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import probekit as pk
from probekit import kit
from probekit_basics.data.csv_files import cell_value
from probekit_basics.data.shaping import Record
from probekit_basics.data.table_files import refuse_unread


@dataclass(frozen=True)
class HubSplit:
    typed: Any
    """As `datasets` loads it."""
    cells: Any = None
    """Of a CSV, the same rows as text. pandas would make 7 of `007`, and nothing of `NA`."""
    from_json: bool = False

    def rows(self, limit: int | None, used: Sequence[str]) -> list[Record]:
        """The first `limit` rows. The caller is going to read the columns `used`."""
        import datasets

        features = self.typed.features
        plain = [name for name, kind in features.items() if isinstance(kind, datasets.Value)]
        for name in plain:
            if self.from_json and name in used and features[name].dtype.startswith("timestamp"):
                raise pk.InputError(
                    f'datasets has turned the texts in "{name}" into times, which are spelt '
                    "differently. Read the JSON file with `use: table`."
                )
        records = _first(self.typed, limit)
        if self.cells is not None:
            for record, cells in zip(records, _first(self.cells, limit), strict=True):
                record |= {name: cell_value(cells[name]) for name in plain}
        return records


def _first(dataset: Any, limit: int | None) -> list[Record]:
    if limit and limit < len(dataset):
        dataset = dataset.select(range(limit))
    return list(kit.as_rows(dataset))


def data_revision(name: str, revision: str | None) -> str | None:
    """For a data set on the hub, the commit that the whole run reads."""

    def resolve() -> str:
        from huggingface_hub import dataset_info

        with suppress(Exception):  # `datasets` then reads its cache, or says what is wrong
            return str(dataset_info(name, revision=revision, timeout=10).sha)
        return revision or "main"

    if Path(name).exists():
        return revision
    return kit.pinned(f"datasets/{name}@{revision or 'main'}", resolve)


def load_splits(name: str, subset: str | None, revision: str | None) -> dict[str, HubSplit]:
    """A saved data set without splits is the one split `all`."""
    import datasets

    require_hub_options(name, subset, revision)
    with loading(name):
        if is_saved(name):
            saved = datasets.load_from_disk(name)
            parts = {"all": saved} if isinstance(saved, datasets.Dataset) else saved
            return {split: HubSplit(part) for split, part in parts.items()}
        load = partial(datasets.load_dataset, name, subset, revision=data_revision(name, revision))
        typed = load()
        first = next(iter(typed.values()))
        kind, cells = first.info.builder_name, {}
        if kind == "csv":
            texts = {column: datasets.Value("string") for column in first.features}
            cells = load(features=datasets.Features(texts), keep_default_na=False)
    return {
        split: HubSplit(part, cells.get(split), kind == "json") for split, part in typed.items()
    }


def is_saved(name: str) -> bool:
    """Whether it is a folder from `save_to_disk`."""
    return any((Path(name) / file).exists() for file in ("dataset_dict.json", "state.json"))


def require_hub_options(name: str, subset: str | None, revision: str | None) -> None:
    if Path(name).is_dir():
        refuse_unread(f"the folder {name}", revision=revision)
    if is_saved(name):
        refuse_unread(f"the saved data set {name}", subset=subset)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Report what `datasets` cannot load as bad input."""
    import datasets

    try:
        yield
    except pk.InputError:
        raise
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise pk.InputError(
            f'Could not load the data set "{name}". Check the name or folder, and the network if '
            f"it has not been downloaded before. Hugging Face says: {error}"
        ) from error
