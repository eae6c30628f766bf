"""Checking options, with one error in plain words."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from probekit.ground.errors import InputError, suggest

_PYDANTIC_WORDS = re.compile("^Value error, |^Input should be |, unable to parse .*")


class OptionError(InputError):
    """`at` is the path to the offending key, for the recipe to turn into a line."""

    def __init__(self, message: str, at: tuple[Any, ...] = ()) -> None:
        super().__init__(message)
        self.at = at


def validate(
    cls: type[BaseModel], name: str, options: Mapping[str, Any], context: Any = None
) -> Any:
    """Options as an instance, or one error in plain words."""
    try:
        return cls.model_validate(dict(options), context=context)
    except ValidationError as failure:
        errors = failure.errors()
    # A misspelt option is also a missing one, and the misspelling is the cause.
    if unknown := [error["loc"] for error in errors if error["type"] == "extra_forbidden"]:
        raise OptionError(_unknown(cls, name, unknown[0]), unknown[0])
    at = errors[0]["loc"]
    if errors[0]["type"] == "missing":
        raise OptionError(f'{name} needs the option "{".".join(map(str, at))}".', at)
    where = f"{name}: {at[0]}" if at else name
    raise OptionError(f"{where}: {_problem(errors)}", at)


def _unknown(cls: type[BaseModel], name: str, at: tuple[Any, ...]) -> str:
    if len(at) > 1:
        return f'{name}\'s {at[0]} has no option "{at[-1]}".'
    hint = suggest(str(at[0]).replace("epochs", "passes"), cls.model_fields)
    return f'{name} has no option "{at[0]}". {hint}'


def _problem(errors: Sequence[Mapping[str, Any]]) -> str:
    """The first error as a sentence. An option of several types has an error for each of them."""
    option, given = errors[0]["loc"][:1], errors[0]["input"]
    messages = [e["msg"] for e in errors if e["loc"][:1] == option and e["input"] is given]
    problem = " or ".join(dict.fromkeys(_PYDANTIC_WORDS.sub("", text) for text in messages))
    if messages[0].startswith("Input should be"):
        problem = f"should be {problem}, not {given!r:.80}"
        if isinstance(given, dict) and given and all(value is None for value in given.values()):
            problem += ". In YAML, a text with braces needs quotes"
    return problem if problem.endswith((".", "?")) else f"{problem}."
