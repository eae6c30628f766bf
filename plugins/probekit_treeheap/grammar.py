"""A generated Chinese-English corpus, small enough to learn on a laptop."""

import random
import re
from functools import partial
from itertools import chain
from typing import Annotated, Any

from pydantic import Field
from tokenizers import Tokenizer, decoders, models

import probekit as pk
from probekit import kit
from probekit_treeheap.lexicon import TEMPLATES, WORDS
from probekit_treeheap.pairs import SPECIAL, Pair, ending_with_eos, pair_splits

_SLOT = re.compile(r"\{([a-z]+)(\d?)(?:\.(\d))?\}")
_TEST_PAIRS, _SPECIMENS = 40, 4  # of each category


def sentence(category: str, draw: random.Random) -> tuple[str, str]:
    """An English sentence and its translation, whose words still have spaces between them."""
    chosen = {kind: draw.sample(entries, 2) for kind, entries in WORDS.items()}

    def word(language: int, slot: re.Match[str]) -> str:
        entry = chosen[slot[1]][int(slot[2] or 1) - 1]
        return entry[language].split("/")[int(slot[3] or 0)]

    english, chinese = draw.choice(TEMPLATES[category])
    return _SLOT.sub(partial(word, 0), english), _SLOT.sub(partial(word, 1), chinese)


def word_tokenizer() -> Tokenizer:
    """One piece for each word of the grammar. An English word owns the space before it."""
    phrases = list(chain(*WORDS.values(), *TEMPLATES.values()))
    english, chinese = (_SLOT.sub("", " ".join(side)) for side in zip(*phrases, strict=True))
    words = set(re.findall(r"\w+", english))
    pieces = {f" {word}" for word in words} | {word for word in words if word.istitle()}
    pieces |= {".", ",", *chinese.replace("/", " ").split()}
    vocabulary = [(piece, -1.0) for piece in (*SPECIAL, *sorted(pieces))]
    tokenizer = Tokenizer(models.Unigram(vocabulary, unk_id=SPECIAL.index("<unk>")))
    tokenizer.decoder = decoders.Fuse()
    return ending_with_eos(tokenizer)


class BilingualGrammar(pk.Dataset):
    """Generated Chinese-English pairs in five categories, each pair translated both ways.

    The splits share no sentence: `train`, `test` (400 examples), and `specimens` (4 of each
    category, half in each direction).
    """

    pairs: Annotated[int, Field(ge=5, le=50_000)] = 10_000
    """How many pairs to generate for training."""
    seed: int = 0
    """The seed from which the sentences are drawn."""

    def load(self, tokenizer: Any, cache: kit.Cache) -> pk.Data:
        draw, seen = random.Random(self.seed), set[str]()

        def fresh(category: str) -> Pair:
            while True:
                english, chinese = sentence(category, draw)
                if english not in seen:
                    seen.add(english)
                    return Pair(english, chinese.replace(" ", ""), category)

        categories = list(TEMPLATES)
        specimens = [fresh(category) for category in categories for _ in range(_SPECIMENS)]
        test = [fresh(category) for category in categories for _ in range(_TEST_PAIRS)]
        train = [fresh(categories[index % len(categories)]) for index in range(self.pairs)]
        return pk.Data(
            pair_splits(train, test, specimens, ("English", "Chinese")),
            word_tokenizer() if tokenizer is None else tokenizer,
            note="Generated from a model-written grammar. No held-out sentence is trained on, "
            "but all come from the same templates and words.",
        )
