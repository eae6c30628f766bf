"""Where the turns of a chat stand in what its template renders.

A template may trim a turn, move it, lay out its reasoning anew, or leave it out. So marks are put
into the turn's content, and the chat is rendered again to see where they come out.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from probekit.data.chat_templates import MARKUP
from probekit.ground.errors import InputError

Message = Mapping[str, Any]
Render = Callable[[Sequence[Message]], str]

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # Unicode keeps these for a program's own use
_MARKED = re.compile(f"{_OPEN}[^{_OPEN}{_CLOSE}]*{_CLOSE}")


def require_printed(render: Render, messages: Sequence[Message]) -> None:
    """Refuse a chat of which the template would leave out a turn."""
    tags = [f"Turn{index}Printed" for index in range(len(messages))]
    tagged = [_changed(m, f"{{}}{tag}".format) for m, tag in zip(messages, tags, strict=True)]
    text = render(tagged)
    for index, (message, tag) in enumerate(zip(tagged, tags, strict=True)):
        turn = f"turn {index} of a chat, which is the {message['role']}'s"
        content, calls = message.get("content"), message.get("tool_calls") or ()
        if any(str(_tool_of(call)) not in text for call in calls):
            raise InputError(f"The chat template leaves out a tool call in {turn}.")
        if calls or not _texts(message):  # beside a call, content may count as past reasoning
            continue
        if isinstance(content, list) and (tag not in text or str(content) in text):
            raise InputError(
                f"The chat template does not print a list of parts, as in {turn}. "
                "Give its `content` as one text."
            )
        if tag not in text:
            raise InputError(
                f"The chat template leaves out {turn}, so the model would never read it. "
                "Remove it, or move its text into a user's turn."
            )


def find_turn(
    render: Render, messages: Sequence[Message], index: int, within: str
) -> tuple[int, int] | None:
    """From the first to the last character of that turn's content that the template prints, in the
    chat's text `within`. None if it prints none of it, or if that cannot be told."""
    text, message = render(messages), messages[index]
    for mark in (_around_all, _around_prose):
        changed = _changed(message, mark)
        with suppress(InputError):  # the marks may be more than the template can take
            marked = render([*messages[:index], changed, *messages[index + 1 :]])
            if ends := _between_marks(marked, text, "".join(_texts(changed)).count(_OPEN)):
                break
    else:
        return None
    (start, end), content = ends, "".join(_texts(message)).strip()
    at = text.find(content, max(0, end - len(content)), start + len(content))
    if at >= 0:  # it is printed just as it was written, so the markup at its ends belongs to it
        start, end = at, at + len(content)
    # A text that was decoded from ids may start with a BOS, or be spelt in another way.
    shift = within.find(text[:end].rstrip(" "))
    return None if shift < 0 else (start + shift, end + shift)


def _between_marks(marked: str, text: str, pairs: int) -> tuple[int, int] | None:
    """Marks count only if they come out in pairs, at most once, and change nothing else."""
    if marked.replace(_OPEN, "").replace(_CLOSE, "") != text:
        return None
    printed = len(_MARKED.findall(marked))
    if not 0 < printed <= pairs or len(marked) - len(text) != 2 * printed:
        return None
    return marked.index(_OPEN), marked.rindex(_CLOSE) + 1 - 2 * printed


def _around_all(text: str) -> str:
    return f"{_OPEN}{text}{_CLOSE}"


def _around_prose(text: str) -> str:
    """Around each stretch between markup, and inside the spaces at the ends."""
    body = text.strip()
    parts = MARKUP.split(body)
    parts[::2] = [_around_all(part) if part else "" for part in parts[::2]]
    return text.replace(body, "".join(parts), 1)


def _texts(message: Message) -> list[str]:
    """Its content is one text, or a list of parts. A tool's result may be other data."""
    content = message.get("content")
    parts: list[Any] = content if isinstance(content, list) else [{"text": content}]
    return [part["text"] for part in parts if _has_text(part)]


def _changed(message: Message, change: Callable[[str], str]) -> Message:
    content = message.get("content")
    if isinstance(content, list):
        parts = [{**p, "text": change(p["text"])} if _has_text(p) else p for p in content]
        return {**message, "content": parts}
    return {**message, "content": change(message["content"])} if _texts(message) else message


def _has_text(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str) and part["text"] != ""


def _tool_of(call: Any) -> Any:
    return (call.get("function") or call).get("name", "") if isinstance(call, Mapping) else ""
