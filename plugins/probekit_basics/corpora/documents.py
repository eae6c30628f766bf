"""From documents to rows of tokens.

The text is divided before a tokenizer sees it: passages of a few rows' length are held out at
random, so both sides sample the whole corpus. No row reaches across a passage of the other side.
"""

import hashlib
import re
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tokenizers
from pydantic import Field

import probekit as pk
from probekit_basics.corpora.corpus import Corpus, windows

END = "<|endoftext|>"
CHARACTERS_PER_POSITION = 16
"""A passage has this many characters for each position of a row, so it fills several rows."""
_BREAKS = re.compile(r"(?<=\n)"), re.compile(r"(?=\s)")


class Documents(Corpus):
    """A corpus that starts as text. Implement `read` and `source`."""

    vocabulary: Annotated[int, Field(ge=257)] = 1024
    """Of the byte-level BPE that is trained, on the training side, if there is no tokenizer."""

    def read(self) -> Sequence[str]:
        raise NotImplementedError

    def source(self) -> str:
        raise NotImplementedError

    def load(self, tokenizer: Any, cache: pk.Cache) -> pk.Data:
        tokenizer = self.choose_tokenizer(tokenizer)
        documents = [text.strip("\n") for text in self.read() if text.strip()]
        if not documents:
            raise pk.InputError(f"The corpus is empty: there is no text in {self.source()}.")
        text = _separator(tokenizer).join(documents)
        sides = self.divide(text, _separator(tokenizer))
        content = hashlib.sha256(text.encode()).hexdigest()
        code = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
        key = [content, code, self.length, self.held_out, self.seed, tokenizers.__version__]
        note = f"{self.source()}: {len(text):,} characters, SHA-256 {content[:12]}."
        if tokenizer is None:
            file = cache.file(
                "bpe.json",
                [key, self.vocabulary],
                lambda path: train_bpe(sides["train"], self.vocabulary).save(str(path)),
            )
            tokenizer = tokenizers.Tokenizer.from_file(str(file))
            note += f" Byte-level BPE of {tokenizer.get_vocab_size():,}, from the training side."
        codec = pk.Codec.of(tokenizer)

        def rows(side: str) -> pk.TokenRows:
            file = cache.file(
                f"{side}.npy",
                [key, codec.digest()],
                lambda path: self._write_rows(sides[side], codec, path),
            )
            return pk.TokenRows(np.asarray(np.load(file, mmap_mode="r")))

        return pk.Data(self.pools(rows("train"), rows("validation")), tokenizer, note=note)

    def divide(self, text: str, separator: str = END) -> dict[str, list[str]]:
        """The unbroken stretches of text on each side."""
        size, edges = CHARACTERS_PER_POSITION * self.length, [0]
        while (cut := edges[-1] + size) + size <= len(text):
            found = filter(None, (each.search(text, cut, cut + size // 2) for each in _BREAKS))
            cut = next((match.start() for match in found), cut)
            split = text.find(separator, cut - len(separator) + 1, cut + len(separator) - 1)
            edges.append(cut if split < 0 else split)
        passages = len(edges)
        edges.append(len(text))
        held = self.shuffled(passages, "passages") < max(1, round(self.held_out * passages))
        sides: dict[str, list[str]] = {"train": [], "validation": []}
        for out, group in groupby(range(passages), held.__getitem__):
            run = list(group)
            sides["validation" if out else "train"].append(text[edges[run[0]] : edges[run[-1] + 1]])
        return sides

    def _write_rows(self, stretches: Sequence[str], codec: pk.Codec, path: Path) -> None:
        dtype = np.uint16 if codec.size <= 1 << 16 else np.uint32
        parts = [np.empty((0, self.length + 1), dtype)]
        for start in range(0, len(stretches), 64):
            encoded = codec.encode(stretches[start : start + 64], special=False)
            parts += [windows(np.array(ids, dtype), self.length) for ids in encoded]
        with path.open("wb") as stream:
            np.save(stream, np.concatenate(parts))


def _separator(tokenizer: Any) -> str:
    if tokenizer is None:
        return END
    codec = pk.Codec.of(tokenizer)
    return "\n\n" if codec.eos is None else codec.decode([codec.eos])


def train_bpe(texts: Sequence[str], vocabulary: int) -> tokenizers.Tokenizer:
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
    return tokenizer
