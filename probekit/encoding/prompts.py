"""From a text, a chat or token ids to the ids that the model is fed, and back to their characters."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from probekit.data.codec import Codec
from probekit.data.columns import whole_numbers
from probekit.encoding.turns import Message, require_printed
from probekit.ground.errors import InputError


class Rendered(NamedTuple):
    text: str
    special: bool
    """Whether the tokenizer adds its special tokens. A chat template writes its own."""


@dataclass(eq=False)
class PromptEncoder:
    tokenizer: Any = None
    bos: bool | None = None
    """True: every prompt starts with one BOS. False: with none. None: as the tokenizer does."""
    chat: bool = False
    system: str | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    trims: bool = False
    """Whether a text loses the spaces at its end, because the answer that follows it gets them."""

    def trimming(self) -> Self:
        """A copy that `trims`."""
        other = copy.copy(self)
        other.trims = True
        return other

    @cached_property
    def codec(self) -> Codec:
        if self.tokenizer is None:
            raise InputError("This model has no tokenizer to read text with. Give it `tokenizer`.")
        return Codec.of(self.tokenizer)

    def messages(self, prompt: Any) -> Sequence[Message] | None:
        """None unless the prompt goes through the chat template."""
        if isinstance(prompt, str) and self.chat:
            prompt = [{"role": "user", "content": prompt}]
        if not len(prompt) or not isinstance(prompt[0], Mapping):
            return None
        messages = list(prompt)
        if not self.system:
            return messages
        if messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": self.system}, *messages]
        if messages[0]["content"] != self.system:
            raise InputError(
                "The model has a `system` prompt, and a chat starts with another: "
                f"{messages[0]['content']!r:.60}. Remove one of them."
            )
        return messages

    def chat_text(self, messages: Sequence[Message]) -> str:
        return self.codec.chat(messages, self.template_options)

    def render(self, prompt: Any) -> Rendered | None:
        """None for token ids."""
        if (messages := self.messages(prompt)) is None and not isinstance(prompt, str):
            return None
        text = prompt
        if messages is not None:
            text = self.chat_text(messages)
            require_printed(self.chat_text, messages)
        return Rendered(trimmed(text) if self.trims else text, messages is None)

    def encode(self, prompts: Sequence[Any]) -> list[list[int]]:
        """The ids that the model is fed for each prompt: a text, a list of messages, or ids."""
        rows: list[list[int]] = [[] for _ in prompts]
        texts: dict[bool, dict[int, str]] = {True: {}, False: {}}
        for index, prompt in enumerate(prompts):
            if problem := fault_of(prompt):
                raise InputError(f"Input {index} {problem}")
            if rendered := self.render(prompt):
                texts[rendered.special][index] = rendered.text
            else:
                rows[index] = [int(token) for token in prompt]
        for special, group in texts.items():
            if group:
                encoded, bos = self.codec.encode(list(group.values()), special), self.codec.bos
                for index, ids in zip(group, encoded, strict=True):
                    rows[index] = self._with_bos(ids, bos)
        return rows

    def offsets(self, prompt: Any, ids: list[int]) -> tuple[str, list[tuple[int, int]]]:
        """The text behind a prompt's `ids`, and the characters of each token in it."""
        rendered = self.render(prompt) or Rendered(self.codec.decode(ids), False)
        encoded, ranges = self.codec.ranges(rendered.text, rendered.special)
        if ranges and ids in (encoded, encoded[1:], [self.codec.bos, *encoded]):
            return rendered.text, [(0, 0), *ranges][-len(ids) :]
        text = self.codec.decode(ids)  # a slow tokenizer, or ids that it would not have chosen
        heads = [self.codec.decode(ids[:count]) for count in range(len(ids) + 1)]
        starts = [len(head if text.startswith(head) else head.rstrip("\ufffd")) for head in heads]
        return text, [(start, len(head)) for start, head in zip(starts, heads[1:], strict=False)]

    def _with_bos(self, ids: list[int], bos: int | None) -> list[int]:
        if self.bos and bos is None:
            raise InputError("`bos` is set, and this tokenizer has no BOS token.")
        ids = ids[1:] if ids[:2] == [bos, bos] else ids
        if self.bos is None or bos is None:
            return ids
        body = ids[1:] if ids[:1] == [bos] else ids
        return [bos, *body] if self.bos else body


def trimmed(text: str) -> str:
    """Without the spaces at its end, unless that is all of it."""
    return text.rstrip(" ") or text


def fault_of(prompt: Any) -> str | None:
    """The end of a sentence that says why this is no prompt."""
    if isinstance(prompt, Mapping):
        return f"is an object with the keys {', '.join(map(str, prompt))}. Name one, with a dotted path."
    if not hasattr(prompt, "__len__"):
        return f"is {prompt!r}, not a text, a chat or token ids."
    if getattr(prompt, "ndim", 1) != 1:
        return f"has the shape {list(prompt.shape)}, and one input's token ids have one axis."
    if not isinstance(prompt, list | tuple) or not prompt or type(prompt[0]) is int:
        return None
    if isinstance(prompt[0], Mapping):
        return next(filter(None, map(_fault_of_message, prompt)), None)
    if isinstance(prompt[0], list):
        return "is a list of lists, and one input's token ids are a flat list."
    if whole_numbers(prompt) is None and any(isinstance(part, str | None) for part in prompt):
        return "is a list of texts. Name one by its number, with a dotted path."
    return None


def _fault_of_message(message: Any) -> str | None:
    if not isinstance(message, Mapping) or "role" not in message:
        return "is a list of objects, and a chat's each have `role` and `content`."
    if message.get("content") is None and not message.get("tool_calls"):
        return f"is a chat in which a turn of the {message['role']} has no `content`."
    content = message.get("content")
    if message["role"] == "tool" or not isinstance(content, list):
        return None
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            return f"is a chat with the part {part!r:.60}, and only a part's `text` can be fed."
    return None
