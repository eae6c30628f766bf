"""The one rule by which an answer is joined to its prompt."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from probekit.adapters.adapter import Adapter
from probekit.adapters.prompts import PromptEncoder
from probekit.adapters.spacing import fuses, glued, needs_space
from probekit.data.columns import Column, whole_numbers
from probekit.data.splits import Split, input_column, name_of
from probekit.errors import InputError
from probekit.notes import note


@dataclass(frozen=True)
class Answers:
    """A column of answers, and how to read it."""

    column: str
    join: Literal["auto", "space", "none"] = "auto"
    stored: Literal["ids", "text"] | None = None
    """Default: integers are token numbers, and strings are text."""
    eos: bool | None = None
    """Whether each ends with EOS. Default: only in a decoder, as its tokenizer ends a text."""
    sets: bool = False
    """Each value is a list of answers."""
    member: int = 0
    """Which answer of each set is fed. A set that is too small gives its last."""


class Joined(NamedTuple):
    answers: list[list[int]]
    """The ids of each answer of one example: one, unless the column holds sets."""
    trimmed: bool
    """Spaces at the end of the prompt have moved to the answer."""


@dataclass
class _Decided:
    space: bool = False
    notes: list[str] = field(default_factory=list)
    rows: dict[str, Joined] = field(default_factory=dict)


_DECIDED: WeakKeyDictionary[PromptEncoder, WeakKeyDictionary[Split, dict[object, _Decided]]] = (
    WeakKeyDictionary()
)


@dataclass(frozen=True)
class Joiner:
    encoder: PromptEncoder
    adapter: Adapter
    answers: Answers

    @property
    def one_sequence(self) -> bool:
        return self.adapter.causal and self.adapter.decoder_start is None

    def join(self, examples: Split) -> list[Joined]:
        """A batch follows what was decided for the whole split that it came from."""
        known = _DECIDED.setdefault(self.encoder, WeakKeyDictionary()).setdefault(
            examples.whole, {}
        )
        key = replace(self.answers, member=0), getattr(self.encoder.tokenizer, "chat_template", "")
        values = examples.column(self.answers.column)
        if (decided := known.get(repr(key))) is None:
            decided = known[repr(key)] = self._decide(examples.whole)
        for message in decided.notes:
            note(message)
        for index, (example, value) in enumerate(zip(examples, values, strict=True)):
            if example["id"] not in decided.rows:
                try:
                    decided.rows[example["id"]] = self._join(example, value, decided.space)
                except InputError as error:
                    where = f'{name_of(examples, index)}, "{self.answers.column}"'
                    raise InputError(f"{where}: {error}") from None
        return [decided.rows[example["id"]] for example in examples]

    def _decide(self, whole: Split) -> _Decided:
        if self.answers.join != "auto" or not self.one_sequence or self.encoder.tokenizer is None:
            return _Decided(self.answers.join == "space")
        column, pairs = Column(self.answers.column), list[tuple[str, str]]()
        for example in whole:
            with suppress(InputError):  # a faulty row is reported when it is used
                texts = [m for m in self._members(column.of(example)) if isinstance(m, str)]
                pairs += [(self._prompt(example), text) for text in texts]
        about = f'the answers in "{column.name}"'
        if needs_space(self.encoder.codec, pairs):
            prompt, answer = next(pair for pair in pairs if fuses(*pair))
            return _Decided(
                True,
                [
                    f"A space was put before {about}, which would have been joined to the last word, "
                    f'as in "{prompt[-20:]}{answer[:20]}". `join: none` keeps them as they are.'
                ],
            )
        fused = glued(self.encoder.codec, pairs)
        if fused and (2 * len(fused) <= len(pairs) or any(a[:1].isspace() for _, a in pairs)):
            prompt, answer = fused[0]
            said = (
                f"Of {about}, {len(fused)} start with no space and are joined to the last word, "
                f'as in "{prompt[-20:]}{answer[:20]}". `join: space` gives those one.'
            )
            return _Decided(notes=[said])
        return _Decided()

    def _members(self, value: Any) -> list[str | list[int]]:
        """Each answer of one value, as text or as ids."""
        value = value.tolist() if hasattr(value, "tolist") else value
        if not self.answers.sets:
            return [self._stored(value)]
        if isinstance(value, str) and value.lstrip().startswith("["):  # as a CSV holds a list
            with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
                value = ast.literal_eval(value.strip())
        if not (members := value if isinstance(value, list | tuple) else [value]):
            raise InputError("the set has no answers.")
        return [self._stored(each) for each in members]

    def _stored(self, value: Any) -> str | list[int]:
        stored = self.answers.stored or ("ids" if self.encoder.tokenizer is None else None)
        if stored != "ids" and isinstance(value, str):
            return value
        if stored == "text" and isinstance(value, int | float):
            return str(value)
        texts = isinstance(value, list | tuple) and any(isinstance(each, str) for each in value)
        ids = None if stored == "text" or (texts and not stored) else whole_numbers(value)
        if ids is None or min(ids) < 0:
            if isinstance(value, str):
                reason = "" if self.answers.stored else " The model has no tokenizer for text."
                raise InputError(f"{value!r:.60} is no token number.{reason}")
            raise InputError(
                f"{value!r:.60} is neither one text nor token numbers. Name a part with a dotted "
                "path, read a set with the probe `probability`, or give `answers: text`."
            )
        return ids

    def _prompt(self, example: Any) -> str:
        """The text that an answer continues: in a masked language model, that before the mask."""
        prompt = example.get(input_column(example))
        if prompt is None or self.adapter.decoder_start is not None:
            return ""
        rendered, codec = self.encoder.render(prompt), self.encoder.codec
        text = rendered.text if rendered else codec.decode([int(token) for token in prompt])
        masked = not self.adapter.causal and codec.mask is not None
        return text.partition(codec.decode([codec.mask or 0]))[0] if masked else text

    def _join(self, example: Any, value: Any, space: bool) -> Joined:
        members = self._members(value)
        texts = any(isinstance(member, str) for member in members)
        prompt = self._prompt(example) if texts else ""
        movable = texts and input_column(example) == "text" and self._is_text(example["text"])
        kept = (movable and prompt.rstrip(" ")) or prompt
        found = []
        for member in members:
            if isinstance(member, str):
                gap = prompt[len(kept) :]
                if member[:1].isspace():
                    gap = gap if self.adapter.causal else ""  # the mask stands after that space
                elif space and not prompt[-1:].isspace():
                    gap = " "
                member = self._encoded(kept, gap + member, member)
            found.append(self._ended(member))
        return Joined(found, kept != prompt and self.one_sequence)

    def _is_text(self, prompt: Any) -> bool:
        return isinstance(prompt, str) or self.encoder.messages(prompt) is not None

    def _encoded(self, prompt: str, answer: str, given: str) -> list[int]:
        codec = self.encoder.codec
        if self.adapter.decoder_start is not None:
            ids = codec.encode([answer], special=self.answers.eos is None)[0]
            opening = getattr(self.encoder.tokenizer, "prefix_tokens", None) or []
            ids = ids[len(opening) :] if ids[: len(opening)] == opening else ids  # it is the prompt
        else:
            before, whole, ids = codec.encode([prompt, prompt + answer, answer], special=False)
            if whole[: len(before)] == before and whole[len(before) :]:
                ids = whole[len(before) :]  # else a token straddles the join
        if not ids or not given:
            raise InputError(f"{given!r} has no tokens.")
        if (
            codec.unknown in ids[: -1 if ids[-1] == codec.eos else None]
            and codec.decode([codec.unknown or 0]) not in answer
        ):
            raise InputError(
                f'"{given}" is not in the model\'s vocabulary, so it cannot be scored.'
            )
        return ids

    def _ended(self, ids: list[int]) -> list[int]:
        if (size := self.adapter.vocabulary) and max(ids) >= size:
            raise InputError(f"there is no token {max(ids)}: the model knows {size}.")
        if not self.answers.eos:
            return ids
        stops: Sequence[int] = self.adapter.stop_tokens
        own = None if self.encoder.tokenizer is None else self.encoder.codec.eos
        eos = own if own in stops or not stops else stops[0]
        if eos is None:
            raise InputError("`eos` is set, and the model has no EOS token.")
        return ids if ids[-1] == eos else [*ids, eos]
