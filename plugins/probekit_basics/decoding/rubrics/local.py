"""A language model on this machine as the judge."""

import re
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

import probekit as pk
from probekit import kit
from probekit_basics.decoding.rubrics.rubric import (
    MARKUP,
    TOO_LONG,
    Score,
    filled,
    mean_score,
    spellings,
)

_Ids = tuple[int, ...]
_MOST_LEADS, _LEAST_LEAD = 3, 0.01
"""How many tokens of markup are passed over, and how likely they must be: each costs a pass."""


class LocalJudge:
    def __init__(self, model: pk.Model, rubric: str, answers: Mapping[str, float]) -> None:
        self._model, self._rubric, self._markup = model, rubric, _markup(model.tokenizer)
        self._replies = _replies(model.codec, answers)
        self._leads = _leads(model.codec, self._replies)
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
        replies, starts = list(self._replies), self._starts(distinct, batch_tokens)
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

    def _starts(self, prompts: Sequence[_Ids], batch_tokens: int) -> torch.Tensor:
        """`[prompt, reply]`: how likely the judge is to begin with each, at once or after markup."""
        count, wanted = len(self._replies), [*self._replies, *self._leads]
        starts = torch.zeros(len(prompts), count, dtype=torch.float64)
        begun = [(index, prompt, 1.0) for index, prompt in enumerate(prompts)]
        for _ in range(_MOST_LEADS + 1):
            read = [ids for _, ids, _ in begun]
            found = kit.continuation_probabilities(self._model, read, wanted, batch_tokens)
            if not found.isfinite().all():
                raise pk.InputError("judge: the model's probabilities are NaN.")
            longer = []
            for (index, ids, reached), row in zip(begun, found, strict=True):
                starts[index] += reached * row[:count]
                for lead, share in zip(self._leads, (reached * row[count:]).tolist(), strict=True):
                    if share >= _LEAST_LEAD and len(ids) < self.room:
                        longer.append((index, ids + lead, share))
            if not longer:
                break
            begun = longer
        return starts


def _leads(codec: kit.Codec, replies: Iterable[_Ids]) -> list[_Ids]:
    """The single tokens of markup and line breaks with which no answer starts."""
    texts = [mark * times for mark in f"\n{MARKUP}" for times in (1, 2, 3)]
    tokens = {ids for text in texts for ids in _ways(codec, text) if len(ids) == 1}
    return sorted(tokens - {ids[:1] for ids in replies})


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
