"""A split in which each example comes once for every output that is sampled for it."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from probekit.data.splits import Example, Examples, Split
from probekit.data.written import group_of, with_values
from probekit.ground.digests import digest


class Samples(Examples):
    """The first row of an example keeps its id. The others are `ID#1`, `ID#2`, ..., and all are in
    one group. Where the data has such ids already, the numbers go on from those."""

    def __init__(self, prompts: Split, count: int) -> None:
        self._prompts, self._count = prompts, count
        examples = list(prompts)
        names = _names([example["id"] for example in examples], count)
        self._rows: list[Example] = [
            with_values(example, {"id": name, "group": group_of(example)})
            for example, own in zip(examples, names, strict=True)
            for name in own
        ]

    def describe(self, index: int) -> str:
        return self._prompts.describe(index // self._count)

    def identity(self, index: int) -> object:
        prompt, sample = divmod(index, self._count)
        identity = self._prompts.identity(prompt)
        return f"{identity} sample {sample}" if sample else identity

    def origins(self, index: int) -> Sequence[Any]:
        return self._prompts.origins(index // self._count)

    def digest(self) -> str:
        return digest(self._prompts.digest(), self._count)


def _names(ids: list[str], count: int) -> list[list[str]]:
    """Round by round, so that more samples leave the earlier ones their ids, and so their draws."""
    given, numbers = set(ids), Counter[str]()
    stems = [stem if (stem := re.sub(r"#\d+$", "", name)) in given else name for name in ids]
    names = [[name] for name in ids]
    for _ in range(1, count):
        for stem, own in zip(stems, names, strict=True):
            numbers[stem] += 1
            while f"{stem}#{numbers[stem]}" in given:
                numbers[stem] += 1
            own.append(f"{stem}#{numbers[stem]}")
    return names
