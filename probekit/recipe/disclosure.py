"""What a result may say of its recipe. Results get sent on, so this is a list of what may be shown.

An option is shown if it is a number, a switch, a choice among fixed words, a path, or a text that
one of probekit's own plugins reads. Anything else may be data or a credential.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel

from probekit.components.analyses import Analysis
from probekit.components.datasets import Dataset
from probekit.components.registry import is_shipped
from probekit.ground.options import Component
from probekit.ground.paths import Paths, is_absolute
from probekit.report.withholding import OF_PLUGINS, holds_plugins, withheld

_SHORTEST_SECRET, _LONGEST_WORD = 6, 12
_WORD = re.compile(rf"[A-Za-z0-9]{{{_SHORTEST_SECRET},}}")
_ROLES = ("id", "text", "ids", "input", "label", "answer", "distractor", "reference")
_CODE_LINES = re.compile(r'^( *(?:\| )?  )(File ".*\n)(?:\1  .*\n)*', re.MULTILINE)


class Disclosure:
    def __init__(
        self, built: Iterable[tuple[Any, BaseModel]], labels: Iterable[Any], folder: Path | None
    ) -> None:
        """`built` pairs each plugin with what was written for it. `labels` are the axes' values."""
        self._shown, private, folders = set(labels), set(), set()
        passed_on: set[str] = set()
        for written, plugin in built:
            hidden = {leaf for value in _private_values(plugin) for leaf in _leaves(value)}
            self._shown |= set(_leaves(written)) - hidden
            private |= hidden
            if not isinstance(plugin, Dataset):
                passed_on |= {str(leaf) for leaf in hidden if not isinstance(leaf, float)}
            folders |= {Path(leaf).parent for leaf in _leaves(plugin) if is_absolute(leaf)}
        texts = (leaf for leaf in private - self._shown if isinstance(leaf, str))
        self._secrets = sorted((t for t in texts if len(t) >= _SHORTEST_SECRET), key=len)
        # A credential may be quoted in part, escaped or cut short, so each of its words counts.
        words = {word[:_LONGEST_WORD] for text in passed_on for word in _WORD.findall(text)}
        self._words = {word for word in words if word not in self._shown}
        self.paths = Paths([folder] if folder else [], folders)

    def settings(self, value: Any) -> Any:
        """Validated options as JSON-like data, defaults included."""
        if isinstance(value, BaseModel):
            options = {"use": value.use} if isinstance(value, Component) else {}
            for name, option in value:
                shown = _is_shown(type(value), name, isinstance(option, str))
                options[name] = self.settings(option) if shown else withheld(option, self.settings)
            return options
        if isinstance(value, Mapping):
            return {str(key): self.settings(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.settings(inner) for inner in value]
        if isinstance(value, str | PathLike):
            return self.paths.in_option(str(value))
        if value is None or isinstance(value, int | float):
            return value
        return f"<{getattr(value, '__name__', type(value).__name__)}>"

    def recipe(self, tree: Mapping[str, Any], axes: Sequence[str]) -> dict[str, Any]:
        """As written. A value may get to its plugin by way of `set` or an axis, so it is shown if
        some plugin has it as an option that may be."""
        names = "|".join(map(re.escape, axes)) or "(?!)"
        reference = re.compile(rf"\$(?:{names})\b|\$\{{(?:{names}|[-+\d\s])+\}}")
        return {
            key: self._written(value, reference) if key in OF_PLUGINS else self.settings(value)
            for key, value in tree.items()
        }

    def message(self, text: str) -> str:
        """An error or a note, which may quote what it was given."""
        for secret in reversed(self._secrets):
            text = text.replace(secret, "<private>")
        return self.paths.in_text(text)

    def unnamed(self, examples: Iterable[Mapping[str, Any]]) -> list[str]:
        """The values in the columns that the recipe does not name, the longest first."""
        named = {*self._shown, *_ROLES}
        cells = [value for row in examples for column, value in row.items() if column not in named]
        texts = {str(leaf) for leaf in _leaves(cells)} - named
        return sorted((t for t in texts if len(t) >= _SHORTEST_SECRET), key=len, reverse=True)

    def failure(self, text: str, unnamed: Iterable[str] = ()) -> str:
        """An error or a traceback from anyone's code, without the lines of that code."""
        text = _CODE_LINES.sub(r"\1\2", text)
        for value in unnamed:
            text = text.replace(value, "<private>")
        return _WORD.sub(self._word, self.message(text))

    def _word(self, match: re.Match[str]) -> str:
        return "<private>" if match[0][:_LONGEST_WORD] in self._words else match[0]

    def _written(self, value: Any, reference: re.Pattern[str]) -> Any:
        if isinstance(value, BaseModel):
            return f"<{type(value).__name__}>"
        if isinstance(value, Mapping) and list(value) == ["range"]:
            return self.settings(value)
        if isinstance(value, Mapping):
            shown = {key: self._written(inner, reference) for key, inner in value.items()}
            return shown | {"as": value["as"]} if value.keys() == {"sweep", "as"} else shown
        if isinstance(value, list) and holds_plugins(value):
            return [self._written(inner, reference) for inner in value]
        if all(self._may_show(leaf, reference) for leaf in _leaves(value)):
            return self.settings(value)
        return withheld(value, self.settings)

    def _may_show(self, leaf: Any, reference: re.Pattern[str]) -> bool:
        if isinstance(leaf, bool) or leaf in self._shown:
            return True
        if not isinstance(leaf, str) or not reference.search(leaf):
            return False
        filled = re.compile(".*".join(map(re.escape, reference.split(leaf))), re.DOTALL)
        return any(isinstance(shown, str) and filled.fullmatch(shown) for shown in self._shown)


@cache
def _is_shown(owner: type[BaseModel], name: str, one_text: bool) -> bool:
    if name in getattr(owner, "shown_options", ()):
        return True
    declaring = (cls for cls in owner.__mro__ if name in vars(cls).get("__annotations__", ()))
    shipped = any(map(is_shipped, declaring))
    if shipped and (one_text or issubclass(owner, Analysis)):  # a report draws an analysis whole
        return True
    kinds = set(_kinds(owner.model_fields[name].annotation))
    return not kinds & {Any, object, dict, list, tuple} and (shipped or str not in kinds)


def _kinds(annotation: Any) -> Iterator[Any]:
    """The types of the single values that an annotation allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return
    for argument in arguments[:1] if origin is Annotated else arguments:
        if not isinstance(argument, list):  # the parameters of a function
            yield from _kinds(argument)
    if not arguments:
        yield origin or annotation


def _private_values(value: Any, shown: bool = True) -> Iterator[Any]:
    if isinstance(value, BaseModel):
        for name, option in value:
            yield from _private_values(
                option, _is_shown(type(value), name, isinstance(option, str))
            )
    elif not shown:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _private_values(inner)


def _leaves(value: Any) -> Iterator[Any]:
    """The texts, numbers and paths in it."""
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(inner)
    elif isinstance(value, str | int | float | PathLike):
        yield value
