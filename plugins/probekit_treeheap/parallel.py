"""A user's own parallel text, for the translator."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any
from unicodedata import normalize

from pydantic import Field, PositiveInt
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import probekit as pk
from probekit import kit
from probekit_basics.data.corpora.corpus import require_size
from probekit_basics.data.table_files import read_table
from probekit_treeheap.fold import PIECES_IN_A_SLOT, capacity
from probekit_treeheap.pairs import SPECIAL, Pair, ending_with_eos, pair_splits

_LENGTHS = ("shortest", "short", "middling", "long", "longest")


class Parallel(pk.Dataset):
    """Sentence pairs from a CSV, TSV, JSONL or Parquet file, each translated both ways.

    The splits are `train`, `test` and `specimens`. A pair that shares a sentence with a held-out
    one is left out of training. Without a `category` column, the categories are fifths by length.
    """

    path: Path
    """The file of sentence pairs."""
    languages: tuple[str, str]
    """The two columns that hold the sentences."""
    columns: pk.Many[str] | None = None
    """The names of all the columns, in order, for a CSV or TSV without a header."""
    quoted: bool | None = None
    """Whether double quotes around a cell of a TSV only wrap it, or are part of its text."""
    vocabulary: Annotated[int, Field(ge=256 + len(SPECIAL))] = 4000
    """The size of the byte-level BPE that is trained on both languages' training sentences."""
    test: PositiveInt = 200
    """Pairs held out as `test`."""
    specimens: PositiveInt = 20
    """Pairs held out as `specimens`, from each category in turn."""
    seed: int = 0
    """The seed that chooses the held-out pairs."""
    note: str = ""
    """Shown in the report: origin and credit."""

    def load(self, tokenizer: Any, cache: kit.Cache) -> pk.Data:
        pairs = self._pairs()
        taken: set[str] = set()

        def hold_out(candidates: Sequence[Pair], count: int) -> list[Pair]:
            held: list[Pair] = []
            for pair in candidates:
                if len(held) < count and taken.isdisjoint(pair[:2]):
                    held.append(pair)
                    taken.update(pair[:2])
            return held

        categories = list(dict.fromkeys(pair.category for pair in pairs))
        pairs.sort(key=lambda pair: hashlib.sha256(f"{self.seed} {pair[:2]}".encode()).digest())
        specimens: list[Pair] = []
        for index, category in enumerate(categories):
            share = len(range(index, self.specimens, len(categories)))
            specimens += hold_out([pair for pair in pairs if pair.category == category], share)
        test = hold_out(pairs, self.test)
        train = [pair for pair in pairs if taken.isdisjoint(pair[:2])]
        if not train:
            raise pk.InputError(
                f"{self.path} has {len(pairs)} distinct pairs, and holding out {self.test} for `test` "
                f"and {self.specimens} for `specimens` leaves none to train on. Hold out fewer."
            )
        sentences = [sentence for pair in train for sentence in pair[:2]]
        if tokenizer is None:
            tokenizer = _subwords(sentences, self.vocabulary)
        else:
            require_size(self, tokenizer, self.vocabulary)
        lengths = list(map(len, kit.Codec.of(tokenizer).encode(sentences)))
        cut = ", ".join(
            f"{sum(length > capacity(depth) for length in lengths):,} at depth {depth}"
            for depth in PIECES_IN_A_SLOT
        )
        note = (
            f"{self.note} {self.path.name}: {len(train):,} of {len(pairs):,} distinct pairs are "
            f"trained on. Of their sentences, these are too long for a TreeHeap: {cut}."
        )
        splits = pair_splits(train, test, specimens, self.languages)
        return pk.Data(splits, tokenizer, note=note.strip())

    def _pairs(self) -> list[Pair]:
        """Each distinct pair once, by rising length."""
        if self.languages[0] == self.languages[1]:
            raise pk.InputError("parallel: `languages` must name two different columns.")
        categories: dict[tuple[str, str], Any] = {}
        records = read_table(self.path, self.languages, ["category"], self.columns, self.quoted)
        for record in records:
            first, second = (normalize("NFC", str(record[name]).strip()) for name in self.languages)
            categories.setdefault((first, second), record.get("category"))
        texts = sorted(categories, key=lambda pair: (len(pair[0]) + len(pair[1]), pair))
        if any(categories.values()):
            return [Pair(*pair, str(categories[pair] or "none").strip()) for pair in texts]
        return [Pair(*pair, _LENGTHS[5 * rank // len(texts)]) for rank, pair in enumerate(texts)]


def _subwords(sentences: Sequence[str], vocabulary: int) -> Tokenizer:
    """Pieces of bytes, so that a language without spaces and an unseen character both work."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=list(SPECIAL),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(sentences, trainer)
    return ending_with_eos(tokenizer)
