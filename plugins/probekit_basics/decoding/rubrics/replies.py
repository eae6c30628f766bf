"""A score from a server's reply: the tokens that it wrote, each with its likeliest alternatives.

What would have followed an alternative is not known. So one counts only if it is a whole answer
that no other answer starts with.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import probekit as pk
from probekit_basics.decoding.rubrics.rubric import MARKUP, Score, mean_score, spellings

_MOST_UNKNOWN = 0.01
_UNFINISHED = (
    "the server's likely tokens start an answer and do not say which. Use answers of one token, "
    "such as `yes` and `no` or single digits"
)
_CONTRADICTED = (
    "the server wrote other words before its answer, and its probabilities favour another. Ask for "
    "the answer alone"
)


class ReplyReader:
    def __init__(self, answers: Mapping[str, float]) -> None:
        self._scores = spellings(answers)
        self._starts = {text[:n] for text in self._scores for n in range(1, len(text))}
        passed = "".join(set(MARKUP) - {text[0] for text in self._scores})
        self._lead = re.compile(rf"^[\s{re.escape(passed)}]+")

    def score(self, steps: Sequence[Mapping[str, Any]]) -> Score:
        """Each step has its `token`, its `logprob`, and pairs of them in `top`."""
        tokens = [token for step in steps for token, _ in [(step["token"], 0), *step["top"]]]
        whole_numbers = any(re.search(r"\d\d", token) for token in tokens)
        text, reached, unknown, ends = "", 1.0, 0.0, []
        for step in steps:
            others = [tuple(pair) for pair in step["top"]]
            written = [pair for pair in others if pair[0] == step["token"]]
            if written:  # two tokens may have one text
                others.remove(max(written))
            for token, logprob in others:
                reply, share = self._lead.sub("", text + token), reached * math.exp(logprob)
                if reply in self._starts and not (whole_numbers and reply.isdecimal()):
                    unknown += share
                else:
                    ends.append((share, reply))
            text = self._lead.sub("", text + step["token"])
            reached *= math.exp(step["logprob"])
            if text and text not in self._starts and text not in self._scores:
                break
        answered = [(share, self._answer(reply)) for share, reply in [*ends, (reached, text)]]
        weighted = [(share, score) for share, score in answered if score is not None]
        if unknown <= _MOST_UNKNOWN * sum(share for share, _ in weighted) or not unknown:
            score = mean_score(weighted)
            if self._answer(text) is None and self._contradicts(score, steps):
                return _CONTRADICTED
            return score
        if not whole_numbers and re.match(r"\d\d", text):
            raise pk.InputError(
                "judge: this server writes numbers digit by digit, so its reply does not say how "
                "likely the other numbers were. Ask for one digit, with `scores: {range: [0, 10]}`."
            )
        return _UNFINISHED

    def _contradicts(self, score: Score, steps: Sequence[Mapping[str, Any]]) -> bool:
        """Whether the reply holds an answer, anywhere, that is not the nearest to the score."""
        if isinstance(score, str):
            return False
        reply = "".join(step["token"] for step in steps)
        starts = re.finditer(r"(?<![A-Za-z0-9])\S", reply)
        written = [self._answer(reply[start.start() :]) for start in starts]
        nearest = min(abs(score - other) for other in self._scores.values())
        return any(abs(score - other) > nearest for other in written if other is not None)

    def _answer(self, reply: str) -> float | None:
        """The score of the longest answer that the reply starts with, as a whole word."""
        for end in range(len(reply), 0, -1):
            if reply[:end] in self._scores and not re.match("[A-Za-z0-9]", reply[end:]):
                return self._scores[reply[:end]]
        return None
