"""The one rule by which an answer is joined to its prompt."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

from probekit.adapters.adapter import Adapter
from probekit.data.columns import Column, whole_numbers, written_list
from probekit.data.splits import Split, are_outputs, input_column, name_of
from probekit.data.values import Untyped
from probekit.data.written import LEAVE_EMPTY_OUT
from probekit.encoding import targets
from probekit.encoding.prompts import PromptEncoder, trimmed
from probekit.encoding.spacing import Join, fuses, join_of
from probekit.ground.errors import InputError
from probekit.ground.notes import note


@dataclass(frozen=True)
class Answers:
    """A column of answers, and how to read it."""

    column: str
    """Its name, or a dotted path into it."""
    join: Literal["auto", "space", "none"] = "auto"
    """Whether a space goes before an answer that has none. `auto`: where two words would fuse."""
    stored: Literal["ids", "text"] | None = None
    """Needed where the answers are bare numbers, which may be either."""
    eos: bool | None = None
    """Whether each ends with EOS. Default: only in a decoder, as its tokenizer ends a text."""
    sets: bool = False
    """Each value is a list of answers."""
    member: int = 0
    """Which answer of each set is fed. A set that is too small gives its last."""
    first_token: bool = False
    """Each answer is cut to its first token."""


class Joined(NamedTuple):
    answers: list[list[int]]
    """The ids of each answer of one example: one, unless the column holds sets."""
    trimmed: bool
    """Spaces at the end of the prompt have moved to the answer."""


_Decided = dict[str, tuple[str | None, dict[str, Joined]]]
"""For each way of reading a split: what `_decide` said, and the rows that were joined so far."""
_DECIDED: WeakKeyDictionary[PromptEncoder, WeakKeyDictionary[Split, _Decided]] = WeakKeyDictionary()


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
        if are_outputs(examples):
            return self._outputs(examples)
        by_split = _DECIDED.setdefault(self.encoder, WeakKeyDictionary())
        known = by_split.setdefault(examples.whole, {})
        key = replace(self.answers, member=0), getattr(self.encoder.tokenizer, "chat_template", "")
        values = examples.column(self.answers.column)
        if repr(key) not in known:
            known[repr(key)] = self._decide(examples.whole), {}
        spaced, rows = known[repr(key)]
        if spaced:
            note(spaced)
        for index, (example, value) in enumerate(zip(examples, values, strict=True)):
            if example["id"] not in rows:
                try:
                    rows[example["id"]] = self._join(example, value, bool(spaced))
                except InputError as error:
                    where = f'{name_of(examples, index)}, "{self.answers.column}"'
                    raise InputError(f"{where}: {error}") from None
        return [rows[example["id"]] for example in examples]

    def _outputs(self, examples: Split) -> list[Joined]:
        """The only answer that such an example can have is its output, as it was generated."""
        if self.answers.column not in ("output", "output_ids"):
            raise InputError(
                f'It is unclear whether the answer "{self.answers.column}" follows the prompt or its '
                'output. Say what comes before it in the data\'s `text`, such as "{input}{output}".'
            )
        rows = []
        for index, ids in enumerate(examples.generated_ids() or ()):
            if not ids and not self.answers.eos:
                raise InputError(f"{name_of(examples, index)} is empty. {LEAVE_EMPTY_OUT}")
            cut = self._first(ids) if self.answers.first_token and ids else ids
            rows.append(Joined([self._ended(cut)], False))
        return rows

    def _decide(self, whole: Split) -> str | None:
        """A note, if answers lack their space. The column may be refused as a whole. No row changes
        what another one means."""
        column, rows = Column(self.answers.column), list[tuple[int, Any]]()
        for index, example in enumerate(whole):
            with suppress(InputError):  # a faulty row is reported when it is used
                rows += [(index, v) for v in self._listed(column.of(example)) if v is not None]
        if self.encoder.tokenizer is None:
            return None
        if self.answers.stored is None:
            self._require_one_meaning(whole, rows)
        if self.answers.join != "auto" or not self.one_sequence:
            return None
        return self._spacing(whole, rows)

    def _require_one_meaning(self, whole: Split, rows: list[tuple[int, Any]]) -> None:
        """`4` may be the answer to a sum, or the number of a token."""
        texts = any(isinstance(value, str) for _, value in rows)
        for index, value in rows:
            if isinstance(value, str):
                unclear = isinstance(value, Untyped) and whole_numbers(value) is not None
            elif whole_numbers(value) is None:
                unclear = False
            else:
                bare = not isinstance(value, list | tuple)
                unclear = texts or (bare and input_column(whole[index]) != "ids")
            if unclear:
                raise InputError(
                    f'{name_of(whole, index)}, "{self.answers.column}": {value!s:.60} may be token '
                    "numbers or text. Give the probe or objective `answers: ids` or `answers: text`."
                )

    def _spacing(self, whole: Split, rows: list[tuple[int, Any]]) -> str | None:
        first: dict[Join, tuple[int, str]] = {}
        for index, value in rows:
            with suppress(InputError):
                if isinstance(answer := self._stored(value), str):
                    prompt = self._prompt(whole[index])
                    kind = join_of(self.encoder.codec, prompt, answer)
                    first.setdefault(kind, (index, f"{prompt[-20:]}{answer[:20]}"))
        if "needs space" not in first:
            return None
        index, glued = first["needs space"]
        if unlike := first.get("has space") or first.get("closed"):
            raise InputError(
                f'The answers in "{self.answers.column}" do not join their prompts in one way. '
                f'{name_of(whole, index)} reads "{glued}", which seems to lack a space, but '
                f'{name_of(whole, unlike[0])} reads "{unlike[1]}". Give the probe or objective '
                "`join: space` to put one before each answer that has none, or `join: none` to "
                "keep them as they are."
            )
        return (
            f'A space was put before the answers in "{self.answers.column}", which would have been '
            f'joined to the last word, as in "{glued}". `join: none` keeps them as they are.'
        )

    def _listed(self, value: Any) -> Sequence[Any]:
        """Each answer of one value, as it is stored."""
        value = _plain(value)
        if not self.answers.sets:
            return [value]
        if isinstance(value, str) and (members := written_list(value)) is not None:
            value = members
        if not isinstance(value, list | tuple):
            return [value]
        if not value:
            raise InputError("the set has no answers.")
        return [_plain(member) for member in value]

    def _stored(self, value: Any) -> str | list[int]:
        """One answer, as text or as ids."""
        stored = self.answers.stored or ("ids" if self.encoder.tokenizer is None else None)
        cell = isinstance(value, Untyped)  # of a CSV, where a list is a text too
        if stored is None and cell and whole_numbers(value) is None and written_list(value):
            raise InputError(
                f"{value:.60} may be a list or one text. Read a set with the probe `probability`, "
                "or give `answers: text` to score it as it is written."
            )
        if stored != "ids" and isinstance(value, str):
            return value
        if stored != "ids" and isinstance(value, int | float):
            if stored == "text":
                return str(value)
            if whole_numbers(value) is None or value < 0:
                raise InputError(f"{value} is no token number. For a text, give `answers: text`.")
        texts = isinstance(value, list | tuple) and any(isinstance(part, str) for part in value)
        ids = None if stored == "text" or (texts and not stored) else whole_numbers(value)
        if ids is not None and min(ids) >= 0:
            return ids
        if isinstance(value, list | tuple | dict):
            raise InputError(
                f"{value!r:.60} is not one answer. Name a part with a dotted path, such as "
                f'"{self.answers.column}.0", or read a set with the probe `probability`.'
            )
        if stored != "ids":
            raise InputError(f"{value!r:.60} is neither a text nor token numbers.")
        reason = "" if self.answers.stored else " The model has no tokenizer for text."
        raise InputError(f"{value!r:.60} is no token number.{reason}")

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
        members = [self._stored(member) for member in self._listed(value)]
        texts = any(isinstance(member, str) for member in members)
        prompt = self._prompt(example) if texts else ""
        given = example["text"] if texts and input_column(example) == "text" else ()
        movable = isinstance(given, str) or self.encoder.messages(given) is not None
        kept = trimmed(prompt) if movable else prompt
        forced = targets.checked_opening(self.adapter, self.encoder.tokenizer)[1:]
        answers = []
        for member in members:
            if isinstance(member, str):
                gap = self._gap(prompt, prompt[len(kept) :], member, space)
                member = self._encoded(kept, gap + member, member)
            elif member[: len(forced)] == forced:
                member = member[len(forced) :] or member  # they are the decoder's prompt
            answers.append(self._ended(self._first(member) if self.answers.first_token else member))
        return Joined(answers, kept != prompt and self.one_sequence)

    def _first(self, ids: list[int]) -> list[int]:
        if self.encoder.tokenizer is None or len(ids) == 1:
            return ids[:1]
        codec = self.encoder.codec
        if not codec.decode(ids[:1]).strip():
            raise InputError(
                f"the first token of {codec.decode(ids)!r:.60} is only a space, which says nothing "
                "of the answer. Score it whole, without `first_token`."
            )
        return ids[:1]

    def _gap(self, prompt: str, moved: str, answer: str, space: bool) -> str:
        """What goes before the answer. `moved` are the spaces that were taken from the prompt."""
        if answer[:1].isspace():
            return moved if self.adapter.causal else ""  # the mask stands after that space
        wanted = self.answers.join == "space" or (space and fuses(prompt, answer))
        return " " if wanted and not prompt[-1:].isspace() else moved

    def _encoded(self, prompt: str, answer: str, given: str) -> list[int]:
        codec = self.encoder.codec
        if self.adapter.decoder_start is not None:
            ids = self._target(answer)
        else:
            before, whole, ids = codec.encode([prompt, prompt + answer, answer], special=False)
            if whole[: len(before)] == before and whole[len(before) :]:
                ids = whole[len(before) :]  # else a token straddles the join
        if not ids or not given:
            raise InputError(f"{given!r} has no tokens.")
        body = ids[:-1] if ids[-1] == codec.eos else ids
        if codec.unknown in body and codec.decode([codec.unknown or 0]) not in answer:
            raise InputError(
                f'"{given}" is not in the model\'s vocabulary, so it cannot be scored.'
            )
        return ids

    def _target(self, answer: str) -> list[int]:
        tokenizer = self.encoder.tokenizer
        lead, body, tail = targets.target_of(tokenizer, answer)
        opening = targets.opening(self.adapter, tokenizer)
        if opening[1:] or (self.answers.eos is False and lead == opening):
            lead = []
        if lead and self.answers.eos is False and not self.adapter.weightless:
            raise InputError(
                f'the tokenizer puts "{self.encoder.codec.decode(lead)}" before each target, and the '
                "model's generation config does not say whether the decoder writes it. If it does, set "
                f"`forced_bos_token_id` there to {lead[0]}. If not, give the answers as token numbers."
            )
        if not body or self.answers.eos is False:
            return body
        return [*lead, *body] if self.answers.eos else [*lead, *body, *tail]

    def _ended(self, ids: list[int]) -> list[int]:
        if (size := self.adapter.vocabulary) and max(ids, default=0) >= size:
            raise InputError(f"there is no token {max(ids)}: the model knows {size}.")
        if not self.answers.eos:
            return ids
        stops: Sequence[int] = self.adapter.stop_tokens
        eos = None if self.encoder.tokenizer is None else self.encoder.codec.eos
        if stops and eos not in stops:
            eos = stops[0]
        if eos is None:
            raise InputError("`eos` is set, and the model has no EOS token.")
        return ids if ids[-1:] == [eos] else [*ids, eos]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
