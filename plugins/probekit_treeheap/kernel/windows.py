"""Short windows of real text, one for each tree."""

import platform
import pydoc_data.topics
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, NonNegativeInt

import probekit as pk
from probekit import kit
from probekit_basics.data.corpora.documents import Documents
from probekit_basics.data.corpora.files import Text
from probekit_treeheap.kernel.spans import LEAVES, TOKENS

_SHORTEST = 4


class _PythonReference(Documents):
    def origin(self) -> str:
        return f"The language reference that comes with Python {platform.python_version()} (PSF licence)"

    def read(self) -> Sequence[str]:
        return ["\n".join(sorted(set(pydoc_data.topics.topics.values())))]


class HeapWindows(pk.Dataset):
    """Distinct windows of 4 to 8 tokens of a text, with ids from 1 to 512.

    One shuffled pool is split 80/10/10 into `train`, `validation` and `test`, so the last two are
    held out but not out of distribution.
    """

    path: Path | None = None
    """A UTF-8 text file or a folder of them. Default: the language reference that comes with Python."""
    windows: Annotated[int, Field(ge=10)] = 3000
    """How many windows the three splits have together."""
    seed: NonNegativeInt = 0
    """The seed that shuffles the windows and draws their lengths."""

    def fingerprint(self) -> object:
        return None if self.path else platform.python_version()

    def load(self, tokenizer: Any, cache: kit.Cache) -> pk.Data:
        # The corpus gives id 0 to the end of a document, and 1 to 512 to its BPE pieces.
        options: dict[str, Any] = {"vocabulary": TOKENS, "length": LEAVES - 1, "seed": self.seed}
        documents = Text(path=self.path, **options) if self.path else _PythonReference(**options)
        corpus = documents.load(None, cache)
        rows = corpus.split("train")
        assert isinstance(rows, kit.TokenRows)
        tokens = rows.take(range(min(len(rows), 10 * self.windows))).tokens().tolist()
        lengths = np.random.default_rng(self.seed).integers(_SHORTEST, LEAVES + 1, len(tokens))
        cut = (tuple(row[:length]) for row, length in zip(tokens, lengths, strict=True))
        pool = [window for window in dict.fromkeys(cut) if all(window)][: self.windows]
        if len(pool) < self.windows:
            raise pk.InputError(
                f"{documents.origin()} gives {len(pool):,} distinct windows, and `windows` is "
                f"{self.windows:,}. Give more text, or ask for fewer."
            )
        examples = [{"id": index, "ids": list(window)} for index, window in enumerate(pool)]
        tenth = self.windows // 10
        parts = examples[: -2 * tenth], examples[-2 * tenth : -tenth], examples[-tenth:]
        splits = dict(zip(("train", "validation", "test"), map(pk.Examples, parts), strict=True))
        return pk.Data(splits, corpus.tokenizer, note=corpus.note)
