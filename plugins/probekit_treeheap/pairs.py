"""What the translator's data sets share: special pieces, and examples made from sentence pairs."""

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
    train: list[Pair], test: list[Pair], specimens: list[Pair], languages: tuple[str, str]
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

    splits: dict[str, pk.Split] = {}
    for name, pairs in (("train", train), ("test", test)):
        rows = (example(name, i, pair, side) for i, pair in enumerate(pairs) for side in (0, 1))
        splits[name] = pk.Examples(rows)
    one_way = (example("specimen", i, pair, i % 2) for i, pair in enumerate(specimens))
    return splits | {"specimens": pk.Examples(one_way)}
