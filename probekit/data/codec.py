"""One face for the tokenizers that users bring. The tokenizer itself is never changed."""

import json
import re
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import tokenizers

from probekit.data.chat_templates import ChatTemplate
from probekit.ground.digests import digest
from probekit.ground.errors import InputError
from probekit.ground.options import as_tuple

# A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


def _role(name: str) -> Any:
    """Read at each use, as people set `pad_token` whenever they first need it."""
    return property(attrgetter(f"_tokenizer.{name}_token_id"))


class Codec:
    """Text to token ids and back, as `model.codec` or `Codec.of(tokenizer)`.

    `bos`, `eos`, `pad`, `mask` and `unknown` are the ids of its special tokens, or None.
    """

    bos: int | None = _role("bos")
    eos: int | None = _role("eos")
    pad: int | None = _role("pad")
    mask: int | None = _role("mask")
    unknown: int | None = _role("unk")

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @staticmethod
    def of(tokenizer: Any) -> "Codec":
        """The codec of a Hugging Face tokenizer or of a `tokenizers.Tokenizer`."""
        if isinstance(tokenizer, tokenizers.Tokenizer):
            return _Bare(tokenizer)
        from transformers import PreTrainedTokenizerBase

        if isinstance(tokenizer, PreTrainedTokenizerBase):
            return Codec(tokenizer)
        raise InputError(
            f"A {type(tokenizer).__name__} is not a tokenizer that probekit can use. "
            "Give a Hugging Face tokenizer or a tokenizers.Tokenizer, or pass token ids."
        )

    @property
    def size(self) -> int:
        """How many tokens it has."""
        return len(self._tokenizer)

    @property
    def pads_left(self) -> bool:
        """Whether the tokenizer is set to pad on the left."""
        return bool(self._tokenizer.padding_side == "left")

    def encode(self, texts: Sequence[str], special: bool = True) -> list[list[int]]:
        """Unpadded and uncut ids. `special` lets the tokenizer add its BOS, EOS or CLS."""
        encoded = self._tokenizer(list(as_tuple(texts)), add_special_tokens=special, verbose=False)
        return list(encoded["input_ids"])

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, with their special tokens."""
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def ranges(self, text: str, special: bool) -> tuple[list[int], list[tuple[int, int]]]:
        """A text's ids, and each one's range of characters. Both are empty if the tokenizer does not tell."""
        if not self._tokenizer.is_fast:
            return [], []
        encoded = self._tokenizer(
            text, add_special_tokens=special, return_offsets_mapping=True, verbose=False
        )
        return encoded["input_ids"], encoded["offset_mapping"]

    def piece(self, token: int) -> str:
        """One token as it reads inside a text. One that is part of a character shows its bytes."""
        text, name = self.decode([token]), self._name(token) or ""
        if "\ufffd" not in text:
            lost_its_space = name.startswith("▁") and not text.startswith(" ")
            return f" {text}" if lost_its_space else text
        if byte := re.fullmatch("<0x(..)>", name):
            return bytes.fromhex(byte[1]).decode(errors="backslashreplace")
        if all(letter in _BYTES for letter in name):
            return bytes(_BYTES[letter] for letter in name).decode(errors="backslashreplace")
        return text

    def _name(self, token: int) -> str | None:
        """As the vocabulary spells it."""
        return self._tokenizer.convert_ids_to_tokens(token)

    def chat(
        self, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any] | None = None
    ) -> str:
        """A chat as one text. The assistant's turn is opened, or continued if the chat ends in its text.

        `options` go to the template, such as `enable_thinking`.
        """
        options = options or {}
        return ChatTemplate.of(self._tokenizer, options).render(self._tokenizer, messages, options)

    def digest(self) -> str:
        """A hash of its vocabulary and rules, for the key of what is made with it."""
        if self._tokenizer.is_fast:
            # The backend remembers the padding and truncation of its latest call.
            rules = json.loads(self._tokenizer.backend_tokenizer.to_str())
            rules |= {"padding": None, "truncation": None}
        else:
            rules = sorted(self._tokenizer.get_vocab().items())
        return digest(rules, self._tokenizer.chat_template, self.bos, self.eos)


class _Bare(Codec):
    """A `tokenizers.Tokenizer` has no roles for its tokens, so they are found by their usual names."""

    bos = eos = pad = mask = unknown = None
    pads_left = False

    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        if tokenizer.padding or tokenizer.truncation:
            tokenizer = tokenizers.Tokenizer.from_str(tokenizer.to_str())
            tokenizer.no_padding()
            tokenizer.no_truncation()
        super().__init__(tokenizer)
        self.bos = self._find("<s>", "<bos>", "[BOS]", "<|endoftext|>")
        self.eos = self._find("</s>", "<eos>", "[EOS]", "<|endoftext|>")
        self.pad = self._find("<pad>", "[PAD]")
        self.mask = self._find("<mask>", "[MASK]")
        self.unknown = self._find("<unk>", "[UNK]")

    def _name(self, token: int) -> str | None:
        return self._tokenizer.id_to_token(token)

    def ranges(self, text: str, special: bool) -> tuple[list[int], list[tuple[int, int]]]:
        encoded = self._tokenizer.encode(text, add_special_tokens=special)
        return encoded.ids, encoded.offsets

    def _find(self, *names: str) -> int | None:
        return next((i for i in map(self._tokenizer.token_to_id, names) if i is not None), None)

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    def encode(self, texts: Sequence[str], special: bool = True) -> list[list[int]]:
        encoded = self._tokenizer.encode_batch_fast(
            list(as_tuple(texts)), add_special_tokens=special
        )
        return [row.ids for row in encoded]

    def digest(self) -> str:
        return digest(self._tokenizer.to_str())
