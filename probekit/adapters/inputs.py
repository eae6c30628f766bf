"""From texts, chats, token ids or tensors to a `Feed`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F

from probekit.adapters.adapter import Adapter
from probekit.data.codec import Codec
from probekit.data.splits import Examples, Split, TokenRows, as_rows
from probekit.errors import InputError
from probekit.tokens.feed import IGNORED, Feed, pad, unpadded


def as_batch(inputs: Any) -> Any:
    """One text or one chat is a batch of one, and mappings are examples."""
    inputs = as_rows(inputs)
    if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping):
        return [inputs] if "role" in inputs[0] else Examples(inputs)
    return [inputs] if isinstance(inputs, str) else inputs


def as_examples(inputs: Any) -> Split:
    """Whatever a model can be called on, as a split."""

    def example(value: Any) -> Any:
        if isinstance(value, str) or not len(value) or isinstance(value[0], Mapping):
            return {"text": value}
        return {"input" if torch.as_tensor(value).is_floating_point() else "ids": value}

    batch = as_batch(inputs)
    return batch if isinstance(batch, Split) else Examples(map(example, batch))


def input_column(example: Mapping[str, Any]) -> str:
    """A table may well have columns of text that are called `ids` or `input`; those are not read."""
    held = (key for key in ("ids", "input") if not isinstance(example.get(key), str | None))
    return next(held, "text")


@dataclass(eq=False)
class InputEncoder:
    adapter: Adapter
    tokenizer: Any = None
    bos: bool | None = None
    """True: every prompt starts with one BOS. False: with none. None: as the tokenizer does."""
    chat: bool = False
    system: str | None = None

    @cached_property
    def codec(self) -> Codec:
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer to read text with. Give it `tokenizer`.")
        return Codec.of(self.tokenizer)

    def encode(self, prompts: Sequence[Any]) -> list[list[int]]:
        """The ids that the model is fed for each prompt: a text, a list of messages, or ids."""
        rows: list[list[int]] = [[] for _ in prompts]
        texts: dict[bool, dict[int, str]] = {True: {}, False: {}}
        for index, prompt in enumerate(prompts):
            if not hasattr(prompt, "__len__"):
                raise InputError(f"Input {index} is {prompt!r}, not a text, a chat or token ids.")
            if isinstance(prompt, str) and not self.chat:
                texts[True][index] = prompt
            elif isinstance(prompt, str) or (len(prompt) and isinstance(prompt[0], Mapping)):
                texts[False][index] = self._template(prompt)  # it writes its own special tokens
            else:
                rows[index] = [int(token) for token in prompt]
        for special, group in texts.items():
            encoded = self.codec.encode(list(group.values()), special) if group else []
            for index, ids in zip(group, encoded, strict=True):
                rows[index] = self._with_bos(ids)
        return rows

    def _template(self, prompt: Any) -> str:
        if isinstance(prompt, str):
            system = [{"role": "system", "content": self.system}] if self.system else []
            prompt = [*system, {"role": "user", "content": prompt}]
        return self.codec.chat(prompt)

    def _with_bos(self, ids: list[int]) -> list[int]:
        bos = self.codec.bos
        if self.bos and bos is None:
            raise InputError("`bos` is set, and this tokenizer has no BOS token.")
        ids = ids[1:] if ids[:2] == [bos, bos] else ids
        if self.bos is None or bos is None:
            return ids
        body = ids[1:] if ids[:1] == [bos] else ids
        return [bos, *body] if self.bos else body

    def prompts(self, inputs: Split | Sequence[Any]) -> list[list[int]] | None:
        """Checked ids for each input; None if the inputs are tensors for a model without tokens."""
        if not len(inputs):
            raise InputError("There are no inputs to run.")
        if isinstance(inputs, Split):
            if (column := input_column(inputs[0])) == "input":
                return None
            rows = self.encode(inputs.column(column))
        elif (
            not isinstance(inputs[0], str | list | float | None)
            and torch.as_tensor(inputs[0]).is_floating_point()
        ):
            return None
        else:
            rows = self.encode(inputs)
        limit, size = self.adapter.context_length, self.adapter.vocabulary
        for index, row in enumerate(rows):
            _check_length(len(row), limit, inputs, index)
            if size and max(row) >= size:
                raise InputError(
                    f"{_name(inputs, index)} has the token {max(row)}, and the model knows {size} "
                    "tokens. Is the tokenizer the model's own?"
                )
        return rows

    def feed(
        self, inputs: Any, device: torch.device, target: str | None = None, left: bool = False
    ) -> Feed:
        """`target` names a column whose text follows each prompt, and is all that `labels` score."""
        examples = inputs if isinstance(inputs, Split) else None
        if isinstance(inputs, TokenRows) and not target and self.adapter.decoder_start is None:
            _check_length(inputs.length, self.adapter.context_length, inputs, 0)
            tokens = inputs.tokens().to(device)
            return Feed(unpadded(tokens[:, :-1]), labels=tokens[:, 1:], examples=inputs)
        rows = self.prompts(inputs)
        if rows is None:
            values = inputs if examples is None else examples.column("input")
            stacked = torch.stack([torch.as_tensor(value) for value in values])
            like = next(self.adapter.root.parameters(), torch.empty(0))
            return Feed(values=stacked.to(device, like.dtype), examples=examples)
        fill = self.adapter.pad_token
        if fill is None:
            fill = (self.codec.pad or 0) if self.tokenizer is not None else 0
        start, source = self.adapter.decoder_start, None
        if start is not None:
            source, rows = pad(rows, fill, False, device), [[start]] * len(rows)
        whole = rows
        if target is not None:
            answers = self._answers(inputs.column(target))
            whole = [row + answer for row, answer in zip(rows, answers, strict=True)]
            for index, row in enumerate(whole):
                _check_length(len(row), self.adapter.context_length, inputs, index)
        main = pad(whole, fill, left, device)
        main = replace(main, prompt=torch.tensor([len(row) for row in rows], device=device))
        assert main.ids is not None
        scored = main.select(["generated"]) if target else main.numbers > 0
        labels = F.pad(main.ids.where(scored, IGNORED)[:, 1:], (0, 1), value=IGNORED)
        return Feed(main, source, labels=labels, examples=examples)

    def _answers(self, answers: list[Any]) -> list[list[int]]:
        """A decoder's answer ends as its tokenizer ends a text. A continuation gets nothing added."""
        if not isinstance(answers[0], str):
            return [[int(token) for token in answer] for answer in answers]
        return self.codec.encode(answers, special=self.adapter.decoder_start is not None)


def _name(inputs: Split | Sequence[Any], index: int) -> str:
    return f"Example {inputs[index]['id']}" if isinstance(inputs, Split) else f"Input {index}"


def _check_length(
    length: int, limit: int | None, inputs: Split | Sequence[Any], index: int
) -> None:
    if not length:
        raise InputError(f"{_name(inputs, index)} is empty: it has no tokens.")
    if limit is not None and length > limit:
        raise InputError(
            f"{_name(inputs, index)} has {length} tokens, and the model reads at most {limit}."
        )
