"""How a model of an unknown family may be called, found by comparing each way with its plain call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from probekit.adapters.adapter import Adapter
from probekit.adapters.discovery.trial import CallArguments, Trial, isolated
from probekit.ground.changes import override
from probekit.ground.interrupts import interruptibly, uninterrupted
from probekit.tokens.feed import Feed, pad
from probekit.tokens.positions import Tokens

_SHORT = 4


@dataclass(frozen=True)
class Conduct:
    first_position: int | None = 0
    """The position id of a row's first token. None: leave the numbering to the model."""
    pads_right: bool = True
    pads_left: bool = True
    caches: bool = True
    rows_alone: bool = True
    """A row's result does not depend on its batch mates."""
    head_narrows: bool = True
    """The head may be given only some positions."""
    head_is_last: bool = True
    """Its output is the logits."""


CallBy = Callable[[Conduct, Feed, Mapping[str, Any], dict[str, Any] | None], CallArguments]
"""As `Adapter.call`, in a way that is given."""


@uninterrupted
def find_conduct(model: Adapter, call_by: CallBy, first_positions: list[int]) -> Conduct:
    """`first_positions` are those to try. What cannot be compared is left as is usual."""
    try:
        with isolated(model) as trial:
            return _Comparison(model, call_by, trial).conduct(first_positions)
    except Exception:  # it reads no tokens, or needs more than these
        return Conduct(next(iter(first_positions), None), head_narrows=False, head_is_last=False)


class _Comparison:
    def __init__(self, model: Adapter, call_by: CallBy, trial: Trial) -> None:
        self.model, self.call_by, self.trial = model, call_by, trial
        _, named = model.trial_call()
        self.two_sided, self.device = "decoder_input_ids" in named, named["input_ids"].device
        self.rows = named["input_ids"].tolist()
        self.decoded = named["decoder_input_ids"].tolist() if self.two_sided else []
        self.way = Conduct(None)

    def conduct(self, first_positions: list[int]) -> Conduct:
        long, short = self.rows[0], self.rows[1][:_SHORT]
        long_alone, short_alone = self._result([long])[0], self._result([short])[0]
        for first in first_positions:
            self.way = Conduct(first)
            if self._same(lambda: self._result([long])[0], long_alone):
                break
        else:
            self.way = Conduct(None)
        one_result = self.two_sided or short_alone.ndim == 1  # whatever the input's length
        real = slice(None) if one_result else slice(_SHORT)
        right = self._same(lambda: self._result([long, short])[1, real], short_alone)
        left = False
        if self.model.causal and self.way.first_position is not None:
            left = self._same(lambda: self._result([long, short], True)[1, -_SHORT:], short_alone)
        alone = self._same(lambda: self._result([self.rows[1], long, long])[2], long_alone)
        caches = self.model.causal and self._same(lambda: self._stepped([long]), long_alone[-1:])
        if left and caches:
            left = self._same(lambda: self._stepped([long, short])[1:], short_alone[-1:])
        return Conduct(self.way.first_position, right, left, caches, alone, *self._head(long_alone))

    def _same(self, compute: Callable[[], Tensor], expected: Tensor) -> bool:
        try:
            return self.trial.close(compute(), expected)
        except Exception:  # whatever the model raises at being called so
            return False

    def _feed(self, rows: list[list[int]], left: bool) -> Feed:
        text = pad(rows, self.model.pad_token or 0, left, self.device)  # a classifier looks for it
        if not self.two_sided:
            return Feed(text)
        return Feed(pad(self.decoded[:1] * len(rows), 0, False, self.device), text)

    def _run(self, feed: Feed, cache: dict[str, Any] | None = None) -> Tensor:
        args, named = self.call_by(self.way, feed, {}, cache)
        output = interruptibly(self.model.root, *args, **named)
        if cache is not None and not self.model.keep(output, cache):
            raise LookupError("It returns no cache.")
        logits: Tensor = output["logits"] if "logits" in output else output[0]
        return logits.clamp(min=-1e4)  # some tokens may be ruled out

    def _result(self, rows: list[list[int]], left: bool = False) -> Tensor:
        return self._run(self._feed(rows, left))

    def _stepped(self, rows: list[list[int]]) -> Tensor:
        """The last token's logits, after a prompt and two steps from the cache."""
        feed, cache = self._feed(rows, left=True), dict[str, Any]()
        assert feed.main is not None and feed.main.ids is not None
        ids, mask, past = feed.main.ids, feed.main.mask, 0
        for end in range(ids.shape[1] - 2, ids.shape[1] + 1):
            tokens = Tokens(ids[:, :end], mask[:, :end], feed.main.prompt - 2, past)
            logits, past = self._run(replace(feed, main=tokens), cache), end
        return logits[:, -1]

    def _head(self, alone: Tensor) -> tuple[bool, bool]:
        """`head_narrows` and `head_is_last`. `alone` has the first row's logits."""
        if (head := self.model.head()) is None or alone.ndim != 2:
            return False, False
        outputs: list[Tensor] = []

        def narrowed(whole: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
            outputs.append(whole(x[:, [2, 0]]))
            return outputs[-1].clone()

        expected = alone[[2, 0]]
        undo = override(head, "forward", narrowed)
        try:
            narrows = self._same(lambda: self._result(self.rows[:1])[0], expected)
        finally:
            undo()
        return narrows, narrows and len(outputs) == 1 and self.trial.close(outputs[0][0], expected)
