"""Which of the examples that are measured also served to train, fit or choose something."""

from collections.abc import Collection, Iterator
from typing import Any

import torch

from probekit.data.codec import Codec
from probekit.data.splits import Split, input_column
from probekit.data.units import origin_marks, stated_groups

_SHORTEST_START = 4  # tokens; shorter texts begin others by chance
_Tokens = tuple[int | str, ...]


def with_marks(measured: Split, marks: Collection[str]) -> list[str]:
    """The ids of the examples whose inputs have one of these digests."""
    return list(dict.fromkeys(name for name, mark in origin_marks(measured) if mark in marks))


def overlap(measured: Split, used: Split, tokenizer: Any, starts: bool) -> list[str]:
    """The ids of the measured examples that have the input or the group of a used one.

    With `starts`, every token of the used ones was learnt. An input then also counts if it is the
    beginning of a used one, as a prompt is of the text that it was cut from, or the reverse.
    """
    names = [example["id"] for example in measured]
    if used is measured:
        return names
    inputs = list(origin_marks(measured))
    wanted = {mark for _, mark in inputs}
    marks = {mark for _, mark in origin_marks(used) if mark in wanted}
    groups = stated_groups(measured)
    taken = set(stated_groups(used).values()) if groups else set()
    shared = {name for name, mark in inputs if mark in marks}
    shared |= {name for name, group in groups.items() if group in taken}
    if len(used) and (starts or input_column(used[0]) != input_column(measured[0])):
        codec = Codec.of(tokenizer) if tokenizer else None
        shared |= _same_tokens(measured, used, codec, starts)
    return [name for name in names if name in shared]


def _same_tokens(measured: Split, used: Split, codec: Codec | None, starts: bool) -> set[str]:
    by_start: dict[_Tokens, list[tuple[str, _Tokens]]] = {}
    for name, tokens in _tokens(measured, codec):
        by_start.setdefault(tokens[:_SHORTEST_START], []).append((name, tokens))
    shared = set()
    for _, other in _tokens(used, codec):
        for name, tokens in by_start.get(other[:_SHORTEST_START], ()):
            if tokens == other or (starts and tokens[: len(other)] == other[: len(tokens)]):
                shared.add(name)
    return shared


def _tokens(split: Split, codec: Codec | None) -> Iterator[tuple[str, _Tokens]]:
    """Of each example that is token ids or a plain text, without a BOS. Without a tokenizer, words
    stand for tokens."""
    for example in split:
        column = input_column(example)
        value: Any = example.get(column)
        if column == "ids":
            tokens = torch.as_tensor(value).flatten().tolist()
        elif codec and isinstance(value, str):
            [tokens] = codec.encode([value.strip()], special=False)
        elif isinstance(value, str):
            tokens = value.split()
        else:
            continue
        if codec and tokens[:1] == [codec.bos]:
            tokens = tokens[1:]
        yield example["id"], tuple(tokens)
