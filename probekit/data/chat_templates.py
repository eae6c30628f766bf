"""A tokenizer's chat template: what it reads, and rendering it alike on every day."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import meta, nodes

from probekit.ground.errors import InputError, suggest

_TODAY = datetime(2025, 1, 1)
# transformers gives a template plain data only, so a macro stands in for its clock.
_CLOCK = (
    "{% macro strftime_now(format) %}{{ fixed_dates[format] if format in fixed_dates else "
    "raise_exception('it prints the date in a format that it does not spell out') }}"
    "{% endmacro %}\n"
)
_SUPPLIED = {"messages", "add_generation_prompt", "strftime_now", "raise_exception"}
_ROLES = "system", "user", "assistant", "tool"
_SWITCHES = "true", "false", "yes", "no", "on", "off"
_END = "EndOfTheOpenTurn"
MARKUP = re.compile(r"(\s*(?:<[^<>\s]+>|\[/?[A-Z_]+\]|(?<!\S)/\w+)\s*)")
"""What templates look for inside a turn: `<think>`, `<|channel|>`, `[THINK]`, `/no_think`."""


@dataclass(frozen=True)
class ChatTemplate:
    code: str
    variables: frozenset[str]
    """The names that it reads from outside."""
    texts: frozenset[str]
    """The quoted texts in its expressions, such as the roles that it asks for."""

    @staticmethod
    def of(tokenizer: Any, options: Mapping[str, Any]) -> "ChatTemplate":
        """The tokenizer's template, if it can take these options."""
        if not getattr(tokenizer, "chat_template", None):
            raise InputError("This tokenizer has no chat template. Give plain texts.")
        try:
            template = _parsed(tokenizer.get_chat_template(tools=options.get("tools")))
        except (jinja2.TemplateError, ValueError) as error:
            raise InputError(f"The tokenizer's chat template cannot be read: {error}") from error
        for name, value in options.items():
            template.check_option(name, value)
        return template

    def check_option(self, name: str, value: Any) -> None:
        if name in _SUPPLIED:
            raise InputError(f'`chat` cannot set "{name}", which probekit gives to the template.')
        if name not in self.variables:
            hint = suggest(name, sorted(self.variables - _SUPPLIED))
            raise InputError(f'`chat` sets "{name}", which the chat template never reads. {hint}')
        if isinstance(value, str) and value.lower() in _SWITCHES and value not in self.texts:
            raise InputError(
                f'`chat` sets "{name}" to the text "{value}", which the template does not take '
                "for a switch. Write true or false, without quotes."
            )

    def _check_role(self, role: Any) -> None:
        misspelt = str(role).strip().lower() in _ROLES
        if role not in _ROLES and (misspelt or str(role) not in self.texts):
            raise InputError(
                f'A chat has the role "{role}", which its template does not know. '
                f"{suggest(role, _ROLES)}"
            )

    def render(
        self, tokenizer: Any, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
    ) -> str:
        for message in messages:
            self._check_role(message["role"])
        code, clock = self.code, {}
        if "strftime_now" in self.variables:
            code = _CLOCK + code
            clock["fixed_dates"] = {
                text: _TODAY.strftime(text) for text in self.texts if re.search("%-?[A-Za-z]", text)
            }
        # A table gives each message the keys of all the others, as None.
        given = [{k: v for k, v in message.items() if v is not None} for message in messages]
        answered = given[-1]["role"] == "assistant"
        # Continuing a turn cuts off all that follows its content, so a tool call ends it.
        continues = answered and not given[-1].get("tool_calls")
        content = given[-1].get("content")
        # transformers continues only a text that the template prints just as it was written.
        by_hand = continues and isinstance(content, str)
        if by_hand:
            given[-1]["content"] = f"{content}{_END} "
        try:
            text = tokenizer.apply_chat_template(
                given,
                chat_template=code,
                tokenize=False,
                add_generation_prompt=not answered,
                continue_final_message=continues and not by_hand,
                **clock,
                **options,
            )
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            roles = ", ".join(str(message["role"]) for message in messages[:8])
            raise InputError(
                f"The chat template refuses the turns {roles}: {error!s:.400}"
            ) from error
        return _left_open(text, str(content)) if by_hand else str(text)


def _left_open(text: str, content: str) -> str:
    """Up to the end of the last turn's content, whose reasoning may have been laid out anew."""
    head, end, tail = text.rpartition(_END)
    if not end or any(prose not in head for prose in MARKUP.split(content.strip())[::2]):
        raise InputError(
            f"The chat template leaves out some of the assistant's last turn, {content!r:.60}, so "
            "that turn cannot be continued. Give the whole prompt as a plain text."
        )
    return head if tail.startswith(" ") else head.rstrip()  # the template trims its turns


@lru_cache(maxsize=32)
def _parsed(code: str) -> ChatTemplate:
    plain = re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", code)  # transformers' own tag
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    texts = (node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str))
    return ChatTemplate(code, frozenset(meta.find_undeclared_variables(tree)), frozenset(texts))
