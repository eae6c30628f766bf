"""Scoring generated text with another model, or with the user's function."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Annotated, Any, Self

import torch
import torch.nn.functional as F
from pydantic import Field, FiniteFloat, PositiveFloat, PositiveInt, ValidationInfo, model_validator

import probekit as pk
from probekit import kit
from probekit_basics.decoding.rubrics import served
from probekit_basics.decoding.rubrics.local import LocalJudge
from probekit_basics.decoding.rubrics.rubric import Score, answers_of, check_columns
from probekit_basics.hub_names import HubName
from probekit_basics.readouts.classifying import class_numbers

_AT_ONCE = 16


class Judge(pk.Probe):
    """A score for each output of a `generate` stage. Give one of the first five options.

    A score is the judge's opinion: read some of the texts too. A rubric may leave an output without
    one, which the metric with `_unscored` after the name records. The other judges score every
    output: where a model would have no token to read, it reads its end token.
    """

    model: HubName | None = None
    """A Hugging Face causal language model, by hub name or folder, that answers the `rubric`."""
    api_model: Annotated[str, Field(min_length=1)] | None = None
    """The same on an OpenAI-compatible server, whose address and key are OPENAI_BASE_URL and
    OPENAI_API_KEY in the environment. It needs --allow-api."""
    classifier: HubName | None = None
    """A Hugging Face text classifier, by hub name or folder. The score is its probability of `label`."""
    perplexity: HubName | None = None
    """A Hugging Face causal language model. The score is its perplexity of the output after the
    prompt. Its logarithm comes too, with `log_` before the name, and suits means better."""
    function: str | Callable[[str], float] | None = None
    """`file.py:function` or `package.module:function`, from a text to a number. It needs
    --trust-code. In Python, also the function itself."""
    rubric: str | None = None
    """The question for the judge. `{output}` is the generated text, `{input}` its prompt, and any
    other name in braces a column of the data."""
    scores: dict[str | int | float | bool, FiniteFloat | list[int]] | None = None
    """Each answer's score, `{"no": 0, "yes": 1}`; or whole numbers that stand for themselves,
    `{range: [0, 101]}`. An output gets their mean under the judge's probabilities."""
    chat: bool | dict[str, Any] | None = None
    """Whether `model` reads the rubric as a user's turn. Default: if it has a chat template. A
    mapping also gives the template options: `{enable_thinking: false}`."""
    parallel: PositiveInt = 8
    """How many calls each process makes to the server at a time."""
    timeout: PositiveFloat = 60
    """The seconds to wait for the server's reply before trying again."""
    label: str | None = None
    """One of the classifier's classes."""
    metric: str | None = None
    """What to call the score. Default: `perplexity` for that, else `judge`."""
    with_prompt: bool = False
    """Show a classifier or function the prompt and the output, and not the output alone."""
    _named: pk.NamedFunction | None = None
    _address: str | None = None

    @model_validator(mode="after")
    def _one_judge(self, info: ValidationInfo) -> Self:
        judges = self.model, self.api_model, self.classifier, self.perplexity, self.function
        if sum(judge is not None for judge in judges) != 1:
            raise ValueError(
                "give one of `model`, `api_model`, `classifier`, `perplexity` and `function`"
            )
        if len({self.rubric is None, self.scores is None, not (self.model or self.api_model)}) > 1:
            raise ValueError(
                "`model` and `api_model` need a `rubric` and `scores`, and nothing else takes them"
            )
        if self.rubric is not None:
            if "{" not in self.rubric or "output" not in kit.Column(self.rubric).fields:
                raise ValueError("the `rubric` needs {output}, where the generated text goes")
            answers_of(self.scores or {})
        if self.api_model:
            self._address = served.address_digest()
        if (self.label is None) != (self.classifier is None):
            raise ValueError("`classifier` needs a `label`, and nothing else takes one")
        if isinstance(self.function, str) and self._named is None:
            self._named = pk.NamedFunction.locate(self.function, info)
        return self

    @property
    def metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        name = self.metric or ("perplexity" if self.perplexity else "judge")
        if self.rubric:
            return name, f"{name}_unscored"
        return (name, f"log_{name}") if self.perplexity else (name,)

    @property
    def metric_scales(self) -> dict[str, pk.Scale]:  # type: ignore[override]
        if self.perplexity:
            name, logarithm = self.metrics
            return {name: pk.Scale(low=1, long_tailed=True), logarithm: pk.Scale(low=0)}
        if self.scores:
            scores = answers_of(self.scores).values()
            return {self.metrics[0]: pk.Scale(min(scores), max(scores))}
        return {self.metrics[0]: pk.Scale(0, 1)} if self.classifier else {}

    @property
    def metric_definitions(self) -> dict[str, str]:  # type: ignore[override]
        if self.perplexity:
            texts = [
                f"The perplexity of an output after its prompt, under {self.perplexity}. Lower is "
                "more fluent.",
                f"The mean cross-entropy of an output's tokens under {self.perplexity}, in nats: the "
                "logarithm of its perplexity. Lower is more fluent.",
            ]
        elif self.rubric:
            scores = answers_of(self.scores or {}).values()
            texts = [
                f"The score, from {min(scores):g} to {max(scores):g}, that "
                f"{self.model or self.api_model} gives an output when it is asked the recipe's "
                "rubric: the mean over its answers, weighted by their probabilities.",
                "1 where the judge gave an output no score, and else 0.",
            ]
        elif self.classifier:
            texts = [f"The probability that {self.classifier} gives to the class {self.label}."]
        else:
            texts = ["The score that the recipe's own function gives an output."]
        return dict(zip(self.metrics, texts, strict=True))

    @property
    def calls_api(self) -> bool:
        return self.api_model is not None

    def fingerprint(self) -> object:
        if name := self.model or self.classifier or self.perplexity:
            return kit.Pretrained(name).fingerprint()
        return self._named.fingerprint() if self._named else self._address

    def used_libraries(self) -> list[str]:
        if name := self.model or self.classifier or self.perplexity:
            return kit.Pretrained(name).used_libraries()
        return sorted(self._named.used_libraries()) if self._named else []

    def unused_options(self) -> dict[str, str]:
        unused = {}
        if self.perplexity:
            unused["with_prompt"] = "perplexity is always that after the prompt"
        if self.rubric:
            unused["with_prompt"] = "a rubric shows the prompt where it has {input}"
        if not self.model:
            unused["chat"] = "the judge is no local `model`"
        if not self.api_model:
            unused |= dict.fromkeys(("parallel", "timeout"), "the judge is no `api_model`")
        return unused

    def check(self, cell: pk.Cell) -> None:
        if not cell.generates:
            raise pk.InputError("judge belongs in a `generate` stage.")
        if self.rubric:
            check_columns(self.rubric, cell.examples)
            if cell.examples.has(self.metrics[0]):
                raise pk.InputError(
                    f'The data has a column "{self.metrics[0]}", which would stand in for a missing '
                    "score. Give the judge another `metric`."
                )
        if name := self.model or self.classifier or self.perplexity:
            reading = _reading(name, self.chat) if self.model else {}
            with torch.device("meta"):
                outline = pk.wrap(kit.Pretrained(name).untrained(), **reading)
            if self.classifier:
                self._class(outline)
            elif not outline.traits.causal or outline.traits.encoder_decoder:
                raise pk.InputError(f'"{name}" is not a causal language model.')
            if self.model:
                self._check_room(outline, cell.examples)
        elif self._named:
            self._named.load()
        elif self.api_model:
            served.require_client()

    def _check_room(self, outline: pk.Model, examples: pk.Split) -> None:
        judge = self._local(outline)
        [prompt] = judge.prompts([{"input": "", **examples[0], "output": ""}])
        if len(prompt) >= judge.room:
            raise pk.InputError(
                f'The rubric has {len(prompt):,} tokens without an output, and "{self.model}" has '
                f"room for {judge.room:,}."
            )

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        if not cell.generates:
            raise pk.InputError("judge belongs in a `generate` stage.")
        if self.rubric:
            yield from self._by_rubric(cell)
            return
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

    def _by_rubric(self, cell: pk.Cell) -> Iterator[pk.Row]:
        name, unscored = self.metrics
        scores = cell.score_outputs(id(self), partial(self._rubric_scores, cell))
        for output, score in zip(cell.outputs, scores, strict=True):
            if isinstance(score, str):
                pk.note(f"Some outputs have no score for {name}, because {score}.")
            else:
                yield {"metric": name, "value": score, "example": output["example"]}
            yield {
                "metric": unscored,
                "value": isinstance(score, str),
                "example": output["example"],
            }

    def _rubric_scores(self, cell: pk.Cell, outputs: Sequence[Mapping[str, Any]]) -> list[Score]:
        assert self.rubric and self.scores
        check_columns(self.rubric, cell.examples)  # `check` is not run for every kind of model
        examples = {example["id"]: example for example in cell.examples}
        rows = [
            {"input": o["input"], **examples[o["example"]], "output": o["output"]} for o in outputs
        ]
        if self.model:
            fingerprint = kit.Pretrained(self.model).fingerprint()
            model = _loaded(self.model, fingerprint, cell.model.device, json.dumps(self.chat))
            return self._local(model).scores(rows, cell.model.batch_tokens)
        served.require_client()
        if served.address_digest() != self._address:
            raise pk.InputError(
                "judge: OPENAI_BASE_URL is not the same here as where the run was started, so "
                "nothing was sent. Give it one value on every machine."
            )
        judge = served.ServedJudge(str(self.api_model), self.rubric, answers_of(self.scores))
        return judge.scores(rows, self.parallel, self.timeout)

    def _local(self, model: pk.Model) -> LocalJudge:
        assert self.rubric and self.scores
        return LocalJudge(model, self.rubric, answers_of(self.scores))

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


@lru_cache(maxsize=3)
def _loaded(name: str, fingerprint: str, device: torch.device, chat: str = "false") -> pk.Model:
    """A copy of its own, so that no intervention or training of the judged model reaches it.
    `chat` is that option as JSON."""
    return pk.wrap(name, device=device, **_reading(name, json.loads(chat)))


def _reading(name: str, chat: bool | dict[str, Any] | None) -> dict[str, Any]:
    tokenizer = kit.Pretrained(name).tokenizer(required=True)
    return {"tokenizer": tokenizer, "chat": bool(tokenizer.chat_template) if chat is None else chat}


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
