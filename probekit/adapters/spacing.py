"""Whether a column of answers was stored without the space that belongs before each."""

import re
import unicodedata
from collections.abc import Sequence

from probekit.data.codec import Codec

# Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese, with their punctuation.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u31a0-\u9fff\uf900-\ufaff\uff00-\uffef"
    "\U00020000-\U0003ffff]"
)
_TRIED = 1000


def fuses(prompt: str, answer: str) -> bool:
    """Whether the two, joined as they are, would run two words together."""
    last, first = prompt[-1:], answer[:1]
    if not last or not first or _UNSPACED.search(last + first):
        return False
    if first.isdigit() and re.search(r"\d[.,:]?\Z", prompt[-2:]):  # one number, or a time
        return False
    if last in ":,;?!":
        return first.isalnum() or first in "([\"'“‘$€£"
    if last == ".":  # the end of a sentence, and not `np.` before `array` or `nn.` before `Linear`
        return first.isupper() and bool(re.search(r"\w \w+\.\Z", prompt[-60:]))
    ends_word = last.isalnum() or last == ")" or unicodedata.category(last).startswith("M")
    after_word = prompt[-2:].isalpha() and re.match(r"[-$€£¥]\d|[“‘]\w", answer)
    return ends_word and (first.isalnum() or bool(after_word))


def needs_space(codec: Codec, pairs: Sequence[tuple[str, str]]) -> bool:
    """`pairs` are each prompt's text and its answer."""
    if any(answer[:1].isspace() for _, answer in pairs):
        return False
    pairs = [pair for pair in pairs if not pair[0][-1:].isspace()]  # those have their space
    if sum(fuses(*pair) for pair in pairs) * 2 <= len(pairs):
        return False
    tried = pairs[:: 1 + len(pairs) // _TRIED]
    return sum(_inside_token(codec, *pair) for pair in tried) * 2 <= len(tried)


def glued(codec: Codec, pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Those that run two words together."""
    fused = [pair for pair in pairs if fuses(*pair)]
    return [p for n, p in enumerate(fused) if n >= _TRIED or not _inside_token(codec, *p)]


def _inside_token(codec: Codec, prompt: str, answer: str) -> bool:
    """Whether a token reaches from the prompt to the end of the answer's first word: `Par` + `is`,
    but not `the` + `mat`, which merely happens to begin with `them`."""
    stem, rest = re.search(r" ?\w*\Z", prompt[-60:]), re.match(r"\w*", answer)
    if not stem or not rest or not stem[0].strip() or not rest[0]:
        return False
    [ids] = codec.encode([stem[0] + rest[0]], special=False)
    last = codec.decode(ids[-1:]).strip().removeprefix("##")
    return len(last) > len(rest[0]) and (stem[0] + rest[0]).casefold().endswith(last.casefold())
