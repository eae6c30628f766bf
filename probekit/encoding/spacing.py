"""Whether an answer was stored without the space that belongs before it."""

import re
import unicodedata
from typing import Literal

from probekit.data.codec import Codec

# Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese, with their punctuation.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u31a0-\u9fff\uf900-\ufaff\uff00-\uffef"
    "\U00020000-\U0003ffff]"
)
_OPERATOR = re.compile(r"\s(?:[-=<]*[=>]|[+*/×÷→⇒|])\Z")  # spaced on its left, so also on its right

Join = Literal["needs space", "has space", "closed", "whole"]
"""`closed`: it reads as one word, number or piece of code. `whole`: no space could be missing."""


def fuses(prompt: str, answer: str) -> bool:
    """Whether the two, joined as they are, would run two words together."""
    last, first = prompt[-1:], answer[:1]
    if not last or not first or _UNSPACED.search(last + first):
        return False
    if first.isdigit() and re.search(r"\d[.,:]?\Z", prompt[-2:]):  # one number, or a time
        return False
    if last in ":,;?!" or _OPERATOR.search(prompt[-8:]):
        return first.isalnum() or first in "([\"'“‘$€£" or bool(re.match(r"-\d", answer))
    closed = prompt.count('"') % 2 == 0
    if last == "”" or (last == '"' and closed) or re.fullmatch(r"\d%", prompt[-2:]):
        return first.isalnum()
    if closed and last.isalpha() and re.match(r'"\w', answer):
        return True
    if last == ".":  # the end of a sentence, and not `np.` before `array` or `nn.` before `Linear`
        return first.isupper() and bool(re.search(r"\w \w+\.\Z", prompt[-60:]))
    ends_word = last.isalnum() or last == ")" or unicodedata.category(last).startswith("M")
    after_word = prompt[-2:].isalpha() and re.match(r"[-$€£¥]\d|[“‘]\w", answer)
    return ends_word and (first.isalnum() or bool(after_word))


def join_of(codec: Codec, prompt: str, answer: str) -> Join:
    """It depends on this prompt and this answer alone."""
    last, first = prompt[-1:], answer[:1]
    if not last or not first or last.isspace():
        return "whole"
    if first.isspace():
        return "has space"
    if last in "([{“‘" or _UNSPACED.search(last + first):
        return "whole"
    apart = fuses(prompt, answer) and not _inside_token(codec, prompt, answer)
    return "needs space" if apart else "closed"


def _inside_token(codec: Codec, prompt: str, answer: str) -> bool:
    """Whether a token reaches from the prompt to the end of the answer's first word: `Par` + `is`,
    but not `the` + `mat`, which merely happens to begin with `them`."""
    stem, rest = re.search(r" ?\w*\Z", prompt[-60:]), re.match(r"\w*", answer)
    if not stem or not rest or not stem[0].strip() or not rest[0]:
        return False
    [ids] = codec.encode([stem[0] + rest[0]], special=False)
    last = codec.decode(ids[-1:]).strip().removeprefix("##")
    return len(last) > len(rest[0]) and (stem[0] + rest[0]).casefold().endswith(last.casefold())
