"""A Hugging Face data set as a corpus."""

from collections.abc import Sequence
from itertools import islice

from pydantic import PositiveInt

import probekit as pk
from probekit import kit
from probekit_basics.data.corpora.documents import Documents
from probekit_basics.data.hub_files import FromHub


class HubText(FromHub, Documents):
    """One text column of a Hugging Face data set as a corpus. Each row is one document."""

    split: str = "train"
    """The split to read. Validation is held out of it."""
    text: str = "text"
    """The column that holds the documents."""
    documents: PositiveInt | None = None
    """Stream only this many from the start. Default: download them all."""

    def origin(self) -> str:
        return f"The data set {self.name}, split {self.split}"

    def read(self) -> Sequence[str]:
        import datasets

        with self.loading():
            if self.documents is None or self.saved("train") is not None:
                rows = self.open("train").split(self.split)
            else:
                where = {"revision": self.pinned_revision(), "split": self.split}
                rows = datasets.load_dataset(self.name, self.subset, streaming=True, **where)
            return [self._text(row) for row in islice(rows, self.documents)]

    def _text(self, row: dict[str, object]) -> str:
        if self.text not in row:
            hint = kit.suggest(self.text, row)
            raise pk.InputError(f'{self.name} has no column "{self.text}". {hint}')
        value = row[self.text]
        if not isinstance(value, str | None):
            raise pk.InputError(f'The column "{self.text}" holds {type(value).__name__}, not text.')
        return value or ""
