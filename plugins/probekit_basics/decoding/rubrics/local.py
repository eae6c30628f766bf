"""A language model on this machine as the judge."""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any

import torch

import probekit as pk
from probekit import kit
from probekit_basics.decoding.rubrics.rubric import TOO_LONG, Score, filled, mean_score, spellings

_Ids = tuple[int, ...]


class LocalJudge:
    def __init__(self, model: pk.Model, rubric: str, answers: Mapping[str, float]) -> None:
        self._model, self._rubric, self._markup = model, rubric, _markup(model.tokenizer)
        self._replies = _replies(model.codec, answers)
        longest = max(map(len, self._replies))
        self.room = (model.traits.context_length or torch.inf) - longest + 1
        """The most tokens that a prompt may have."""

    def prompts(self, rows: Sequence[Mapping[str, Any]]) -> list[list[int]]:
        """The space before an answer belongs to the answer's first token."""
        texts = [filled(self._rubric, row, self._markup).rstrip(" ") or "\n" for row in rows]
        return self._model.encode(texts)

    def scores(self, rows: Sequence[Mapping[str, Any]], batch_tokens: int) -> list[Score]:
        prompts = list(map(tuple, self.prompts(rows)))
        distinct = [prompt for prompt in dict.fromkeys(prompts) if len(prompt) <= self.room]
        if not distinct:
            return [TOO_LONG] * len(rows)
        replies = list(self._replies)
        starts = kit.continuation_probabilities(self._model, distinct, replies, batch_tokens)
        if not starts.isfinite().all():
            raise pk.InputError("judge: the model's probabilities are NaN.")
        # A reply counts for the longest of these that it starts with: "10" is not also a "1".
        own, columns = starts.clone(), {ids: column for column, ids in enumerate(replies)}
        for ids, column in columns.items():
            if shorter := _longest_start(ids, self._replies):
                own[:, columns[shorter]] -= starts[:, column]
        scores = list(self._replies.values())
        found = {
            prompt: mean_score((p, s) for p, s in zip(row, scores, strict=True) if s is not None)
            for prompt, row in zip(distinct, own.clamp(min=0).tolist(), strict=True)
        }
        return [found.get(prompt, TOO_LONG) for prompt in prompts]


def _markup(tokenizer: Any) -> re.Pattern[str]:
    """It finds the first character of each token that is not ordinary text."""
    bracketed = [t for t in tokenizer.get_added_vocab() if t.startswith(("<", "["))]
    tokens = sorted({*tokenizer.all_special_tokens, *bracketed})
    return re.compile(f"(?={'|'.join(map(re.escape, tokens)) or '(?!)'}).", re.DOTALL)


def _replies(codec: kit.Codec, answers: Mapping[str, float]) -> dict[_Ids, float | None]:
    """The tokens of each spelling, with its score. None is that of a number which starts with an
    answer's tokens and is no answer itself, such as 150."""
    replies: dict[_Ids, float | None] = {}
    spelt = spellings(answers)
    for text, score in spelt.items():
        ways = _ways(codec, text)
        if text in answers and not ways:
            raise pk.InputError(f'The judge\'s tokenizer cannot write the answer "{text}".')
        if any(replies.setdefault(ids, score) != score for ids in ways):
            raise pk.InputError(f'The judge\'s tokenizer writes "{text}" just as another answer.')
    longer = [text + digit for text in spelt if text[-1].isdecimal() for digit in string.digits]
    others = [ids for text in longer for ids in _ways(codec, text) if _longest_start(ids, replies)]
    return dict.fromkeys(others) | replies


def _ways(codec: kit.Codec, text: str) -> list[_Ids]:
    """At the start of a line, and after a space. Encoded alone, a text may get a stray space."""
    ways = []
    for before, reply in (("a\n", text), ("a", f" {text}")):
        head, whole, alone = codec.encode([before, before + reply, reply], False)
        ids = whole[len(head) :] if whole[: len(head)] == head else alone
        if ids and codec.unknown not in ids:
            ways.append(tuple(ids))
    return ways


def _longest_start(ids: _Ids, among: Mapping[_Ids, object]) -> _Ids | None:
    return next((ids[:n] for n in range(len(ids) - 1, 0, -1) if ids[:n] in among), None)
