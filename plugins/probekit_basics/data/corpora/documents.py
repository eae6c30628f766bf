"""From documents to rows of tokens.

The text is divided before a tokenizer sees it: passages of a few rows' length are held out at
random, so both sides sample the whole corpus. No row reaches across a passage of the other side.
If copies of one document would fall on both sides, every document is read only once.
"""

import hashlib
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tokenizers
from pydantic import Field

import probekit as pk
from probekit import kit
from probekit_basics.data.corpora.corpus import Corpus, require_size, windows

__all__ = ["Documents"]

END = "<|endoftext|>"
CHARACTERS_PER_POSITION = 16
"""A passage has this many characters for each position of a row, so it fills several rows."""
_BLANK_LINE = "\n\n"
_BREAKS = re.compile(r"(?<=\n)"), re.compile(r"(?=\s)")


class Documents(Corpus):
    """A corpus that starts as text. Implement `read` and `origin`."""

    vocabulary: Annotated[int, Field(ge=257)] = 1024
    """The size of the byte-level BPE that is trained, on the training side, if there is no tokenizer."""

    def read(self) -> Sequence[str]:
        raise NotImplementedError

    def origin(self) -> str:
        raise NotImplementedError

    def load(self, tokenizer: Any, cache: kit.Cache) -> pk.Data:
        tokenizer = self.choose_tokenizer(tokenizer)
        separator = END
        if tokenizer is not None:
            require_size(self, tokenizer, self.vocabulary)
            codec = kit.Codec.of(tokenizer)
            separator = _BLANK_LINE if codec.eos is None else codec.decode([codec.eos])
        documents = [text.strip("\n") for text in self.read() if text.strip()]
        if not documents:
            raise pk.InputError(f"The corpus is empty: there is no text in {self.origin()}.")
        if separator != _BLANK_LINE:  # a file may hold many documents, with this token between them
            documents = [part for document in documents for part in document.split(separator)]
        given = len(documents)
        if self._parts_copies(documents, separator):
            documents = _distinct(documents)
        text = separator.join(documents)
        sides = self.divide(text, separator)
        content = hashlib.sha256(text.encode()).hexdigest()
        code = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
        key = [content, code, self.length, self.held_out, self.seed, tokenizers.__version__]
        note = f"{self.origin()}: {len(text):,} characters, SHA-256 {content[:12]}."
        if len(documents) < given:
            note += f" Copies of a document that were left out: {given - len(documents):,}."
        if tokenizer is None:
            write = partial(_write_bpe, sides["train"], self.vocabulary)
            file = cache.file("bpe.json", [key, self.vocabulary], write)
            tokenizer = tokenizers.Tokenizer.from_file(str(file))
            note += f" Byte-level BPE of {tokenizer.get_vocab_size():,}, from the training side."
        codec = kit.Codec.of(tokenizer)

        def rows(side: str) -> kit.TokenRows:
            write = partial(self._write_rows, sides[side], codec)
            file = cache.file(f"{side}.npy", [key, codec.digest()], write)
            return kit.TokenRows(np.asarray(np.load(file, mmap_mode="r")))

        return pk.Data(self.pools(rows("train"), rows("validation")), tokenizer, note=note)

    def divide(self, text: str, separator: str = END) -> dict[str, list[str]]:
        """The unbroken stretches of text on each side."""
        edges, held = self._passages(text, separator)
        sides: dict[str, list[str]] = {"train": [], "validation": []}
        for out, group in groupby(range(len(held)), held.__getitem__):
            run = list(group)
            sides["validation" if out else "train"].append(text[edges[run[0]] : edges[run[-1] + 1]])
        return sides

    def _parts_copies(self, documents: Sequence[str], separator: str) -> bool:
        """Whether dividing them as they are would put copies of a document on both sides."""
        copies = Counter(document.strip() for document in documents)
        if len(copies) == len(documents):
            return False
        edges, held = self._passages(separator.join(documents), separator)
        sides: dict[str, set[bool]] = {}
        start = 0
        for document in documents:
            end, content = start + len(document), document.strip()
            if content and copies[content] > 1:
                touched = held[bisect_right(edges, start) - 1 : bisect_left(edges, end)]
                sides.setdefault(content, set()).update(touched.tolist())
            start = end + len(separator)
        return any(len(seen) > 1 for seen in sides.values())

    def _passages(self, text: str, separator: str) -> tuple[list[int], np.ndarray]:
        """The edges of the passages, and whether each passage is held out."""
        size, edges = CHARACTERS_PER_POSITION * self.length, [0]
        while (cut := edges[-1] + size) + size <= len(text):
            matches = filter(None, (kind.search(text, cut, cut + size // 2) for kind in _BREAKS))
            cut = next((match.start() for match in matches), cut)
            split = text.find(separator, cut - len(separator) + 1, cut + len(separator) - 1)
            edges.append(cut if split < 0 else split)
        passages = len(edges)
        edges.append(len(text))
        held = self.shuffled(passages, "passages") < max(1, round(self.held_out * passages))
        return edges, held

    def _write_rows(self, stretches: Sequence[str], codec: kit.Codec, path: Path) -> None:
        dtype = np.uint16 if codec.size <= 1 << 16 else np.uint32
        parts = [np.empty((0, self.length + 1), dtype)]
        for start in range(0, len(stretches), 64):
            encoded = codec.encode(stretches[start : start + 64], special=False)
            parts += [windows(np.array(ids, dtype), self.length) for ids in encoded]
        with path.open("wb") as stream:
            np.save(stream, np.concatenate(parts))


def _distinct(documents: Sequence[str]) -> list[str]:
    firsts: dict[str, str] = {}
    for document in documents:
        firsts.setdefault(document.strip(), document)
    return list(firsts.values())


def _write_bpe(texts: Sequence[str], vocabulary: int, path: Path) -> None:
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=[END],
        initial_alphabet=bytewise.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((part for text in texts for part in text.split(END)), trainer)
    tokenizer.save(str(path))
