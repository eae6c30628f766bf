"""Scoring generated text with another model, or with the user's function."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import ValidationInfo, model_validator

import probekit as pk
from probekit import kit
from probekit_basics.hub_names import HubName
from probekit_basics.readouts.classifying import class_numbers

_AT_ONCE = 16


class Judge(pk.Probe):
    """A score for each output of a `generate` stage. Give one of the first three options.

    Every output is scored. Where a model would have no token to read, it reads its end token. A
    score is the judge's opinion: read some of the texts too.
    """

    classifier: HubName | None = None
    """A Hugging Face text classifier, by hub name or folder. The score is its probability of `label`."""
    perplexity: HubName | None = None
    """A Hugging Face causal language model. The score is its perplexity of the output after the
    prompt. Its logarithm comes too, with `log_` before the name, and suits means better."""
    function: str | Callable[[str], float] | None = None
    """`file.py:function` or `package.module:function`, from a text to a number. It needs
    --trust-code. In Python, also the function itself."""
    label: str | None = None
    """One of the classifier's classes."""
    metric: str | None = None
    """What to call the score. Default: `perplexity` for that, else `judge`."""
    with_prompt: bool = False
    """Show a classifier or function the prompt and the output, and not the output alone."""
    _named: pk.NamedFunction | None = None

    @model_validator(mode="after")
    def _one_judge(self, info: ValidationInfo) -> Self:
        if [self.classifier, self.perplexity, self.function].count(None) != 2:
            raise ValueError("give one of `classifier`, `perplexity` and `function`")
        if (self.label is None) != (self.classifier is None):
            raise ValueError("`classifier` needs a `label`, and nothing else takes one")
        if isinstance(self.function, str) and self._named is None:
            self._named = pk.NamedFunction.locate(self.function, info)
        return self

    @property
    def metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        name = self.metric or ("perplexity" if self.perplexity else "judge")
        return (name, f"log_{name}") if self.perplexity else (name,)

    @property
    def metric_scales(self) -> dict[str, pk.Scale]:  # type: ignore[override]
        if self.perplexity:
            name, logarithm = self.metrics
            return {name: pk.Scale(low=1, long_tailed=True), logarithm: pk.Scale(low=0)}
        return {self.metrics[0]: pk.Scale(0, 1)} if self.classifier else {}

    def fingerprint(self) -> object:
        if name := self.classifier or self.perplexity:
            return kit.Pretrained(name).fingerprint()
        return self._named.fingerprint() if self._named else None

    def used_libraries(self) -> list[str]:
        if name := self.classifier or self.perplexity:
            return kit.Pretrained(name).used_libraries()
        return sorted(self._named.used_libraries()) if self._named else []

    def unused_options(self) -> dict[str, str]:
        reason = "perplexity is always that after the prompt"
        return {"with_prompt": reason} if self.perplexity else {}

    def check(self, cell: pk.Cell) -> None:
        if not cell.generates:
            raise pk.InputError("judge belongs in a `generate` stage.")
        if name := self.classifier or self.perplexity:
            with torch.device("meta"):
                outline = pk.wrap(kit.Pretrained(name).untrained())
            if self.perplexity and (not outline.traits.causal or outline.traits.encoder_decoder):
                raise pk.InputError(f'"{name}" is not a causal language model.')
            if self.classifier:
                self._class(outline)
        elif self._named:
            self._named.load()

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        if not cell.generates:
            raise pk.InputError("judge belongs in a `generate` stage.")
        for output, score in zip(cell.outputs, self._scores(cell, cell.outputs), strict=True):
            if score is None:
                raise pk.InputError(
                    f"judge: the function gives no score to the output of {output['example']}, "
                    f"{output['output']!r:.80}. A mean without it would favour a cell that writes "
                    "such texts, so return the number that they should count as."
                )
            values = (math.exp(score), score) if self.perplexity else (score,)
            for metric, value in zip(self.metrics, values, strict=True):
                yield {"metric": metric, "value": value, "example": output["example"]}

    def _scores(self, cell: pk.Cell, outputs: Sequence[Mapping[str, Any]]) -> Iterator[Any]:
        texts = [(o["input"] if self.with_prompt else "") + o["output"] for o in outputs]
        if self.function:
            function: Any = self._named.load() if self._named else self.function
            yield from map(function, texts)
            return
        name = str(self.classifier or self.perplexity)
        judge = _loaded(name, kit.Pretrained(name).fingerprint(), cell.model.device)
        padded = judge.traits.pad_token is not None or judge.traits.causal
        size = _AT_ONCE if padded else 1
        for start in range(0, len(outputs), size):
            if self.classifier:
                shown = [_readable(judge, text, True) for text in texts[start : start + size]]
                logits = judge.logits(shown).float()
                several = judge.config.problem_type == "multi_label_classification"
                p = logits.sigmoid() if several or logits.shape[1] == 1 else logits.softmax(1)
                yield from p[:, self._class(judge)].tolist()
            else:
                continues = not cell.model.traits.encoder_decoder
                yield from _mean_losses(judge, outputs[start : start + size], continues)

    def _class(self, judge: pk.Model) -> int:
        classes = judge.traits.classes
        if classes is None or "Sequence" not in type(judge.module).__name__:
            raise pk.InputError(f'"{self.classifier}" is not a text classifier.')
        # Where some class has a numeral as its name, a numeral can only be a name.
        numbered = str(self.label).isdecimal() and not any(map(str.isdecimal, classes))
        label = pk.Examples([{"label": self.label}])
        number = int(class_numbers(judge, label, "label", "numbers" if numbered else "names"))
        if number not in classes.values():
            hint = kit.suggest("", classes)
            raise pk.InputError(f'The model has no class "{self.label}". {hint}')
        return number


@lru_cache(maxsize=2)
def _loaded(name: str, fingerprint: str, device: torch.device) -> pk.Model:
    return pk.wrap(name, device=device)


def _readable(judge: pk.Model, text: str, special: bool) -> str:
    """The text, or the judge's end token if it has no tokens."""
    if judge.encode([text], special)[0]:
        return text
    if (end := judge.codec.eos) is None:
        raise pk.InputError("judge: an output is empty, and this judge has no end token to read.")
    return judge.decode([end])


def _mean_losses(
    judge: pk.Model, outputs: Sequence[Mapping[str, Any]], continues: bool
) -> list[float]:
    """A decoder's output does not continue its input, so it gets a line of its own."""
    gap = "" if continues else "\n"
    rows = [
        {"text": row["input"] + gap, "output": _readable(judge, row["output"], False)}
        for row in outputs
    ]
    feed = judge.feed(rows, target=kit.Answers("output", join="none"))
    assert feed.labels is not None
    scored = feed.labels != -100
    logits = judge.logits(feed)[scored].float()
    losses = F.cross_entropy(logits, feed.labels[scored], reduction="none")
    return [part.mean().item() for part in losses.split(scored.sum(1).tolist())]
