"""Checking options, with one error in plain words."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from probekit.ground.errors import InputError, suggest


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
    error = next((each for each in errors if each["type"] == "extra_forbidden"), errors[0])
    at = error["loc"]
    if error["type"] == "extra_forbidden":
        hint = (
            suggest(str(at[-1]).replace("epochs", "passes"), cls.model_fields)
            if len(at) == 1
            else ""
        )
        where = name if len(at) == 1 else f"{name}'s {at[0]}"
        raise OptionError(f'{where} has no option "{at[-1]}". {hint}'.strip(), at)
    if error["type"] == "missing":
        raise OptionError(f'{name} needs the option "{".".join(map(str, at))}".', at)
    alike = [
        each for each in errors if each["loc"][:1] == at[:1] and each["input"] is error["input"]
    ]
    wanted = dict.fromkeys(
        re.sub("^Value error, |^Input should be |, unable to parse .*", "", each["msg"])
        for each in alike
    )
    problem = " or ".join(wanted)
    if error["msg"].startswith("Input should be"):
        problem = f"should be {problem}, not {error['input']!r:.80}"
        if isinstance(error["input"], dict) and {*map(type, error["input"].values())} == {
            type(None)
        }:
            problem += ". In YAML, a text with braces needs quotes"
    end = "." * (problem[-1:] not in ".?")
    raise OptionError(f"{name}: {at[0]}: {problem}{end}" if at else f"{name}: {problem}{end}", at)
