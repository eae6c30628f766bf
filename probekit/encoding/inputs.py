"""From texts, chats, token ids, pictures, sound or tensors to a `Feed`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import TensorDataset

from probekit.adapters.adapter import Adapter
from probekit.data.chat_templates import ChatTemplate
from probekit.data.frames import as_rows
from probekit.data.media import Media
from probekit.data.splits import Examples, Split, TokenRows, are_outputs, input_column, name_of
from probekit.data.written import WRITTEN
from probekit.encoding import targets
from probekit.encoding.answers import Answers, Joined, Joiner
from probekit.encoding.locating import Locator
from probekit.encoding.prompts import PromptEncoder, fault_of
from probekit.ground.errors import InputError
from probekit.tokens.feed import IGNORED, Feed, pad, unpadded
from probekit.tokens.positions import Position

_MEDIA_INPUTS = "pixel_values", "input_features", "input_values"


def as_batch(inputs: Any) -> Any:
    """One text or one chat is a batch of one, and mappings are examples."""
    inputs = as_rows(inputs)
    if isinstance(inputs, list | tuple) and inputs and isinstance(inputs[0], Mapping):
        return [inputs] if "role" in inputs[0] else Examples(inputs)
    return [inputs] if isinstance(inputs, str) else inputs


def as_inputs(inputs: Any) -> Any:
    """As `as_batch`, where no tensor goes straight to a module: one id, or one row of ids, is a
    batch of one too."""
    batch = as_batch(inputs)
    if _is_id(batch):
        return [[int(batch)]]
    if isinstance(batch, Split):
        return batch
    if isinstance(batch, TensorDataset):
        if len(batch.tensors) != 1:
            raise InputError(
                f"This TensorDataset has {len(batch.tensors)} tensors. Give the one that the model "
                "reads, or a mapping for each example, with `ids` or `input` and its other columns."
            )
        batch = batch.tensors[0]
    if isinstance(batch, list | tuple):
        batch = [value[0] if _is_batch_of_one(value) else value for value in batch]
    if (
        not hasattr(batch, "__len__")
        or isinstance(batch, Mapping | bytes | set)
        or getattr(batch, "ndim", 1) == 0
    ):
        raise InputError(
            f"Give a text, token ids, or a list of them or of rows, not {batch!r:.60}."
        )
    return [[int(token) for token in batch]] if len(batch) and all(map(_is_id, batch)) else batch


def _is_batch_of_one(value: Any) -> bool:
    """Whether it is `[1, n]` ids, as a tokenizer returns for one text."""
    has_one_row = getattr(value, "ndim", None) == 2 and len(value) == 1
    return has_one_row and not torch.as_tensor(value).is_floating_point()


def _is_id(value: Any) -> bool:
    return type(value.item() if getattr(value, "ndim", None) == 0 else value) is int


def as_examples(inputs: Any) -> Split:
    """Whatever a model can be called on, as a split."""

    def example(value: Any) -> Any:
        if is_media(value):
            return {"input": value}
        if not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
            raise InputError(f"An input is {value!r:.60}, not a text, a chat or token ids.")
        if isinstance(value, str) or not len(value) or isinstance(value[0], Mapping):
            return {"text": value}
        if isinstance(value[0], str):
            raise InputError(f"An input is a list of texts, {value!r:.60}. Give one flat list.")
        if isinstance(value, tuple) and getattr(value[0], "ndim", 0) > 0:
            raise InputError(
                "An input is a tuple of tensors. Give only the one that the model reads."
            )
        return {"input" if torch.as_tensor(value).is_floating_point() else "ids": value}

    batch = as_inputs(list(inputs) if isinstance(inputs, Iterator) else inputs)
    return batch if isinstance(batch, Split) else Examples(map(example, batch))


@dataclass(eq=False, kw_only=True)
class InputEncoder(PromptEncoder):
    adapter: Adapter
    processor: Any = None
    """Turns pictures or sound into the model's input."""

    def openings(self, inputs: Split | Sequence[Any]) -> list[list[int]] | None:
        """As `prompts`, but a decoder that follows a picture or a sound has its first tokens."""
        if (rows := self.prompts(inputs)) is not None or self.adapter.decoder_start is None:
            return rows
        first = getattr(self.tokenizer, "prefix_tokens", None) or [self.adapter.decoder_start]
        return [first] * len(inputs)

    def _values(self, inputs: Any, device: torch.device) -> Tensor:
        if self.chat or self.bos:
            raise InputError(
                "`chat`, `system` and `bos` change how a text is read, and these inputs are "
                "pictures, sound or tensors. Remove the option."
            )
        values = inputs.column("input") if isinstance(inputs, Split) else inputs
        if is_media(values[0]):
            stacked = _processed(self.processor, values, inputs)
        else:
            stacked = torch.stack([torch.as_tensor(value) for value in values])
        floats = (p.dtype for p in self.adapter.root.parameters() if p.is_floating_point())
        return stacked.to(next(floats, torch.float32)).to(device)

    def prompts(self, inputs: Split | Sequence[Any]) -> list[list[int]] | None:
        """Checked ids for each input; None if the inputs are tensors for a model without tokens.
        An example's output is among them, unless it goes to a decoder."""
        rows = self.bare_prompts(inputs)
        if rows is None or not are_outputs(inputs) or self.adapter.decoder_start is not None:
            return rows
        rows = [row + example[WRITTEN][1] for row, example in zip(rows, inputs, strict=True)]
        for index, row in enumerate(rows):
            _check_length(len(row), self.adapter.context_length, inputs, index)
        return rows

    def bare_prompts(self, inputs: Split | Sequence[Any]) -> list[list[int]] | None:
        """As `prompts`, without any output."""
        if (given := _given(inputs)) is None:
            return None
        if are_outputs(inputs):
            return [list(example[WRITTEN][0]) for example in inputs]
        if isinstance(inputs, Split) and self.messages(given[0]) is not None:
            self._refuse_row_settings(inputs)
        rows = self.encode(given)
        limit, size = self.adapter.context_length, self.adapter.vocabulary
        for index, row in enumerate(rows):
            _check_length(len(row), limit, inputs, index)
            if min(row) < 0:
                raise InputError(
                    f"{name_of(inputs, index)} has the token {min(row)}, and ids count from 0. "
                    "Are these labels, in which -100 marks what is not scored?"
                )
            if size and max(row) >= size:
                raise InputError(
                    f"{name_of(inputs, index)} has the token {max(row)}, and the model knows {size} "
                    "tokens. Is the tokenizer the model's own?"
                )
        return rows

    def _refuse_row_settings(self, examples: Split) -> None:
        """Data sets of chats keep what else the template needs in columns beside the messages."""
        template = ChatTemplate.of(self.tokenizer, self.template_options)
        unset = template.variables.difference(self.template_options)
        for index, example in enumerate(examples):
            stated = {name: example.get(name) for name in ("tools", "documents")}
            if isinstance(more := example.get("chat_template_kwargs"), Mapping):
                stated |= more
            for name, value in stated.items():
                if name in unset and value not in (None, "", []):
                    raise InputError(
                        f'{name_of(examples, index)} has its own "{name}" for the chat template, '
                        "which takes options only from the model. Set it there for all rows, as "
                        f"`chat: {{{name}: ...}}`."
                    )

    def joined(self, examples: Split, answers: str | Answers) -> list[Joined]:
        answers = Answers(answers) if isinstance(answers, str) else answers
        return Joiner(self, self.adapter, answers).join(examples)

    def find_positions(self, inputs: Any, positions: Sequence[Position]) -> list[list[int]]:
        """See `Model.find_positions`."""
        feed = self.feed(inputs, torch.device("cpu"))
        if feed.main is None:
            raise InputError("This model reads no tokens, so it has no positions.")
        numbers, real = feed.text.gather(positions)
        return [row[held].tolist() for row, held in zip(numbers, real, strict=True)]

    def feed(
        self,
        inputs: Any,
        device: torch.device,
        target: str | Answers | None = None,
        left: bool = False,
        examples: Split | None = None,
    ) -> Feed:
        """`target` is a column whose text follows each prompt, and is all that `labels` score.

        An example's output takes that place. `examples` stand behind inputs that are no split themselves.
        """
        inputs, encoder, answers = as_batch(inputs), self, None
        examples = inputs if isinstance(inputs, Split) else examples
        opening = targets.opening(self.adapter, self.tokenizer)
        if target:
            joined = self.joined(as_examples(inputs), target)
            member = 0 if isinstance(target, str) else target.member
            answers = [row.answers[: member + 1][-1] for row in joined]
            if any(row.trimmed for row in joined):
                encoder = self.trimming()
        elif isinstance(inputs, TokenRows) and not opening:
            return self._rows_feed(inputs, device)
        elif isinstance(inputs, Split):
            answers = inputs.generated_ids()
        rows, values, source = encoder.bare_prompts(inputs), None, None
        if rows is None:
            values = self._values(inputs, device)
            if not opening:
                return Feed(values=values, examples=examples)
            rows = [opening] * len(inputs)
        spans = Locator(encoder, rows.copy, _given(inputs), examples)
        fill = self.adapter.pad_token
        if fill is None:
            fill = (self.codec.pad or 0) if self.tokenizer is not None else 0
        if opening and values is None:
            source = replace(pad(rows, fill, False, device), spans=spans)
            rows = [opening] * len(rows)
        if len(opening) > 1 or values is not None:
            fill, left = opening[0], False
        lengths = [len(row) for row in rows]
        if answers is not None:
            rows = [row + answer for row, answer in zip(rows, answers, strict=True)]
            for index, row in enumerate(rows):
                _check_length(len(row), self.adapter.context_length, inputs, index)
        main = replace(pad(rows, fill, left, device, lengths), spans=None if opening else spans)
        scored = main.select(["generated"]) if answers or opening else main.numbers > 0
        assert main.ids is not None
        labels = F.pad(main.ids.where(scored, IGNORED)[:, 1:], (0, 1), value=IGNORED)
        return Feed(main, source, values, labels, examples, trimmed=encoder.trims)

    def _rows_feed(self, rows: TokenRows, device: torch.device) -> Feed:
        _check_length(rows.length, self.adapter.context_length, rows, 0)
        tokens = rows.tokens().to(device)
        text = unpadded(tokens[:, :-1])
        text = replace(text, spans=Locator.of(self, text, rows))
        return Feed(text, labels=tokens[:, 1:], examples=rows)


def _given(inputs: Split | Sequence[Any]) -> Sequence[Any] | None:
    """Each input's prompt; None for tensors."""
    if not len(inputs):
        raise InputError("There are no inputs to run.")
    if not isinstance(inputs, Split):
        if is_media(inputs[0]):
            return None
        plain = isinstance(inputs[0], str | list | float | None)
        return inputs if plain or not torch.as_tensor(inputs[0]).is_floating_point() else None
    if (column := input_column(inputs[0])) == "input":
        return None
    prompts = inputs.column(column)
    for index, prompt in enumerate(prompts):
        if problem := fault_of(prompt):
            raise InputError(f'{name_of(inputs, index)}: "{column}" {problem}')
    return prompts


def _check_length(length: int, limit: int | None, inputs: object, index: int) -> None:
    if not length:
        raise InputError(f"{name_of(inputs, index)} is empty: it has no tokens.")
    if limit is not None and length > limit:
        raise InputError(
            f"{name_of(inputs, index)} has {length} tokens, and the model reads at most {limit}."
        )


def _processed(processor: Any, values: Sequence[Any], inputs: object) -> Tensor:
    """A batch, through the model's own processor. `inputs` name the values in an error."""
    if processor is None:
        raise InputError(
            "This model has no processor to read pictures or sound. Give it `processor`."
        )
    sound = getattr(processor, "feature_extractor", processor)
    hears, parts = hasattr(sound, "sampling_rate"), []
    for index, value in enumerate(values):
        media = Media.of("audio" if hears else "image", value)
        if (media.kind == "audio") != hears:
            raise InputError(
                f"{name_of(inputs, index)} is an {media.kind} file, which this model cannot read."
            )
        if hears:
            samples, rate = media.samples(sound.sampling_rate), sound.sampling_rate
            if len(samples) > (most := getattr(sound, "n_samples", len(samples))):
                raise InputError(
                    f"{name_of(inputs, index)} lasts {len(samples) / rate:.1f} s, and the model hears "
                    f"{most / rate:g} s. Cut it into shorter clips."
                )
            read = sound(samples, sampling_rate=rate, return_tensors="pt")
        else:
            sight = getattr(processor, "image_processor", processor)
            read = sight(media.picture(), return_tensors="pt")
        parts.append(next(read[key] for key in _MEDIA_INPUTS if key in read))
    if len({part.shape for part in parts}) > 1:
        raise InputError(
            "The model's processor gives these inputs different sizes. Make them equal."
        )
    return torch.cat(parts)


def is_media(value: Any) -> bool:
    return isinstance(value, Media) or hasattr(value, "getbands")
