"""What the translator's data sets share: special pieces, and examples made from sentence pairs."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer, processors

import probekit as pk

SPECIAL = ("<pad>", "<s>", "</s>", "<unk>")


class Pair(NamedTuple):
    first: str
    second: str
    category: str


def ending_with_eos(tokenizer: Tokenizer) -> Tokenizer:
    eos = [("</s>", SPECIAL.index("</s>"))]
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=eos)
    return tokenizer


def pair_splits(
    train: Sequence[Pair],
    test: Sequence[Pair],
    specimens: Sequence[Pair],
    languages: tuple[str, str],
) -> dict[str, pk.Split]:
    """Training and test pairs go both ways. Specimens go one way each, in turn."""

    def example(name: str, index: int, pair: Pair, side: int) -> dict[str, str]:
        return {
            "id": f"{name}-{index + 1}{'ab'[side]}",
            "text": pair[side],
            "reference": pair[1 - side],
            "group": f"{name}-{index + 1}",
            "category": pair.category,
            "direction": f"{languages[side]} to {languages[1 - side]}",
        }

    def both_ways(name: str, pairs: Sequence[Pair]) -> pk.Split:
        return pk.Examples(
            example(name, index, pair, side) for index, pair in enumerate(pairs) for side in (0, 1)
        )

    one_way = (example("specimen", i, pair, i % 2) for i, pair in enumerate(specimens))
    return {
        "train": both_ways("train", train),
        "test": both_ways("test", test),
        "specimens": pk.Examples(one_way),
    }
