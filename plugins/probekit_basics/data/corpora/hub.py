"""A Hugging Face data set as a corpus."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import datasets
from pydantic import PositiveInt

import probekit as pk
from probekit import kit
from probekit_basics.data.corpora.documents import Documents
from probekit_basics.data.hub_files import data_revision, is_saved, loading, require_hub_options
from probekit_basics.hub_names import HubName


class HubText(Documents):
    """One text column of a Hugging Face data set as a corpus. Each row is one document."""

    name: HubName
    """Its name on the hub, or a folder of data files or from `save_to_disk`."""
    subset: str | None = None
    """Which of its configurations to read."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    split: str = "train"
    """The split to read. Validation is held out of it."""
    text: str = "text"
    """The column that holds the documents."""
    documents: PositiveInt | None = None
    """Stream only this many from the start. Default: download them all."""

    def origin(self) -> str:
        return f"The data set {self.name}, split {self.split}"

    def read(self) -> Sequence[str]:
        require_hub_options(self.name, self.subset, self.revision)
        with loading(self.name):
            rows = self._saved() if is_saved(self.name) else self._published()
            return [self._text(row) for row in islice(rows, self.documents)]

    def _published(self) -> Any:
        return datasets.load_dataset(
            self.name,
            self.subset,
            split=self.split,
            revision=data_revision(self.name, self.revision),
            streaming=self.documents is not None,
        )

    def _saved(self) -> Any:
        saved = datasets.load_from_disk(self.name)
        splits = {"train": saved} if isinstance(saved, datasets.Dataset) else saved
        if self.split not in splits:
            hint = kit.suggest(self.split, splits)
            raise pk.InputError(f'{self.name} has no split "{self.split}". {hint}')
        return splits[self.split]

    def _text(self, row: dict[str, object]) -> str:
        if self.text not in row:
            hint = kit.suggest(self.text, row)
            raise pk.InputError(f'{self.name} has no column "{self.text}". {hint}')
        value = row[self.text]
        if not isinstance(value, str | None):
            raise pk.InputError(f'The column "{self.text}" holds {type(value).__name__}, not text.')
        return value or ""
