"""Typed, immutable options: the base of every plugin. A wrong one is an error in plain words."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, TypeVar
from weakref import WeakKeyDictionary

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
    model_validator,
)

from probekit.ground.errors import InputError, suggest

T = TypeVar("T")
_PYDANTIC_WORDS = re.compile("^Value error, |^Input should be |, unable to parse .*")


def as_tuple(value: object) -> Any:
    """Options that take one value or a list hold a tuple."""
    if value is None:
        return None
    if getattr(value, "ndim", None) == 0:  # such as what `argmax` gives
        return (value.item(),)  # type: ignore[attr-defined]
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping | BaseModel):
        return tuple(value)
    return (value,)


def refuse_mask(value: object) -> None:
    """True and False would pass for the places 1 and 0. A mask is not converted, since nothing here
    knows the length of its axis, or where a batch has its padding."""
    if isinstance(value, bool) or str(getattr(value, "dtype", "")).endswith("bool"):
        raise InputError(
            "True and False do not number heads, positions or units. In place of a mask, give the "
            "places that it marks, such as [2, 3]: `torch.as_tensor(mask).nonzero().flatten()`."
        )


def as_places(value: object) -> Any:
    """As `as_tuple`, for indices."""
    places = as_tuple(value)
    for place in places or ():
        refuse_mask(place)
    return places


def _many(value: object, as_declared: ValidatorFunctionWrapHandler) -> Any:
    given = as_tuple(value)
    members = as_declared(given)
    for written, member in zip(given, members, strict=True):
        if type(member) is int:
            refuse_mask(written)
    return members


Many = Annotated[tuple[T, ...], WrapValidator(_many), Field(json_schema_extra={"x-many": True})]
"""An option that takes one value or a list, and holds a tuple: `Many[int]`."""


class Options(BaseModel):
    """Fields are options, and the string under a field documents it. An unknown key is an error.

    A `Path` option must exist. It is found from the recipe's folder, and its contents become part
    of the key of stored work.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        arbitrary_types_allowed=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,
    )

    @field_validator("*")
    @classmethod
    def _find_files(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, tuple | list) and value and isinstance(value[0], Path):
            return type(value)(cls._find_files(path, info) for path in value)
        if not isinstance(value, Path):
            return value
        found = beside_recipe(value, info)
        if not found.exists():
            raise ValueError(f"there is no file or folder {found}")
        return found


def beside_recipe(name: str | Path, info: ValidationInfo) -> Path:
    """In an option's validator, where a path that the recipe gives leads. It need not exist."""
    return (info.context or {}).get("locate", Path.resolve)(Path(name).expanduser())


_DEFINED_AT: WeakKeyDictionary[type, int] = WeakKeyDictionary()
_IMPORTED_AT = time.time_ns()


class Component(Options):
    """A plugin of any kind."""

    runs_code: ClassVar[bool] = False
    """It runs code that the recipe names, so it needs `--trust-code`."""
    shown_options: ClassVar[tuple[str, ...]] = ()
    """Its options of text, or of any type, that a report may show. The others may be credentials."""
    _use: str | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _DEFINED_AT[cls] = time.time_ns()

    @property
    def use(self) -> str:
        """The name that it goes by."""
        return self._use or snake_case(type(self).__name__)

    def fingerprint(self) -> object:
        """Anything JSON-like that decides its results beyond its options, files and source."""
        return None

    def used_libraries(self) -> Iterable[str]:
        """Optional packages, by their names for pip, whose versions decide its results."""
        return ()

    def unused_options(self) -> dict[str, str]:
        """The options that can have no effect, each with the reason. A user who gave one is told."""
        return {}

    @model_validator(mode="after")
    def _take_name(self, info: ValidationInfo) -> Self:
        self._use = self._use or (info.context or {}).get("names", {}).get(type(self))
        return self


C = TypeVar("C", bound=Component)


def describe(component: Component, leaf: Callable[[Any], object] | None = None) -> dict[str, Any]:
    """Its name and options as JSON-like data. `leaf` stands in for paths and live objects."""
    return plain(component, leaf or _identify)


def with_defaults(component: C, supplied: Mapping[str, Any]) -> C:
    """A copy in which `supplied` fills the options that were left unsaid."""
    missing = {k: v for k, v in supplied.items() if k not in component.model_fields_set}
    if not missing:
        return component.model_copy()
    given = {name: getattr(component, name) for name in component.model_fields_set}
    names = {type(component): component.use}
    return component.model_validate(given | missing, context={"names": names})


def defined_at(cls: type) -> int:
    """Source that was edited after this moment, in nanoseconds, is not the code that runs."""
    return _DEFINED_AT.get(cls, _IMPORTED_AT)


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


def plain(value: Any, leaf: Callable[[Any], object]) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BaseModel):
        name = {"use": value.use} if isinstance(value, Component) else {}
        return name | {key: plain(option, leaf) for key, option in value}
    if isinstance(value, Mapping):
        return {str(key): plain(part, leaf) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part, leaf) for part in value]
    return leaf(value)


def components_in(value: Any) -> Iterator[Component]:
    """`value` if it is a plugin, and every plugin among its options."""
    if isinstance(value, Component):
        yield value
    if isinstance(value, BaseModel):
        value = [option for _, option in value]
    if isinstance(value, list | tuple):
        for part in value:
            if isinstance(part, BaseModel | list | tuple):
                yield from components_in(part)


def is_importable(cls: type) -> bool:
    """False for a class from a notebook, a script or a function, whose source cannot be keyed."""
    module = sys.modules.get(cls.__module__)
    found = getattr(module, cls.__qualname__, None) is cls
    return found and cls.__module__ != "__main__" and bool(getattr(module, "__file__", None))


def _identify(value: Any) -> object:
    return str(value) if isinstance(value, Path) else f"<{type(value).__name__} at {id(value):x}>"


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
