"""All that an expression can do to values: its operators, functions and methods.

Each does what Python's does, or refuses: what would be very large, and what treats the text of a
number as if it were the number.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import probekit as pk
from probekit import kit

MOST_STEPS = 500_000
"""For one row. A step is one value that is read or made, or 16 characters of a text."""
_LETTERS_A_STEP = 16
_MOST_BITS = 4096
_NUMBER = re.compile(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*")
_TEXT_METHODS = (
    "capitalize casefold count endswith find index isalnum isalpha isdigit islower isspace istitle "
    "isupper join lower lstrip partition removeprefix removesuffix replace rfind rpartition rsplit "
    "rstrip split splitlines startswith strip title upper zfill"
)
_METHODS: dict[Any, list[str]] = {
    str: _TEXT_METHODS.split(),
    list | tuple: ["count", "index"],
    dict: ["get", "items", "keys", "values"],
}
METHODS = sorted({name for names in _METHODS.values() for name in names})


class Set(frozenset[Any]):
    """It lists its members in one order in every process, which Python's does not."""

    def __iter__(self) -> Iterator[Any]:
        members = list(super().__iter__())
        return iter(sorted(members, key=None if all(map(_is_number, members)) else repr))


def size(value: Any) -> int:
    """In steps. A member counts each time that it is held, and counting stops above the limit."""
    if isinstance(value, str):
        return 1 + len(value) // _LETTERS_A_STEP
    if isinstance(value, int) and value.bit_length() > _MOST_BITS:
        raise too_large()
    if not isinstance(value, list | tuple | dict | frozenset):
        return 1
    total = 1
    for member in value.items() if isinstance(value, dict) else value:
        total += size(member)
        if total > MOST_STEPS:
            break
    return total


def too_large() -> pk.InputError:
    return pk.InputError("it would take too much time or memory.")


def _require_room(steps: float) -> None:
    if steps > MOST_STEPS:
        raise too_large()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _spells_number(value: Any) -> bool:
    return isinstance(value, str) and len(value) < 100 and bool(_NUMBER.fullmatch(value))


def _is_text(text: str, number: Any = None) -> pk.InputError:
    if isinstance(number, bool):
        return pk.InputError(f"{text!r:.40} is a text, not {number}. Compare it with a text.")
    return pk.InputError(
        f"{text!r:.40} is a text, as every cell of a CSV is. For its number, write int(...) or "
        "float(...)."
    )


def _require_alike(a: Any, b: Any) -> None:
    if isinstance(a, str) and _is_number(b):
        raise _is_text(a, b)
    if isinstance(b, str) and _is_number(a):
        raise _is_text(b, a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        for pair in zip(a, b, strict=False):
            _require_alike(*pair)


def _require_findable(member: Any, among: Any) -> None:
    """A text is never found among numbers, nor a number among texts."""
    if isinstance(among, str):
        _require_alike(member, among)
    elif among and len({isinstance(other, str) for other in among}) == 1:
        _require_alike(member, next(iter(among)))


def _equal(a: Any, b: Any) -> bool:
    _require_alike(a, b)
    return bool(a == b)


def _compare(order: Callable[[Any, Any], bool], a: Any, b: Any) -> bool:
    _require_alike(a, b)
    if _spells_number(a) and _spells_number(b) and order(a, b) != order(float(a), float(b)):
        raise _is_text(a)  # "9" comes after "10"
    return order(a, b)


def _contains(member: Any, among: Any) -> bool:
    _require_findable(member, among)
    return member in among


def _arithmetic(apply: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    for value in (a, b):
        if isinstance(value, str):
            raise _is_text(value)
    result = apply(a, b)
    if isinstance(result, complex):
        raise pk.InputError("its value is no real number.")
    return Set(result) if isinstance(result, frozenset) else result


def _add(a: Any, b: Any) -> Any:
    if not isinstance(a, list | tuple):
        _require_alike(a, b)
    if _spells_number(a) and _spells_number(b) and kit.Untyped in (type(a), type(b)):
        raise pk.InputError(
            f"{a!r} + {b!r} would join two texts. To add their numbers, write int(...) or "
            "float(...). To join them, write str(...)."
        )
    return a + b


def repeat(a: Any, b: Any) -> Any:
    """`a * b`, where a text is known to be meant as one."""
    for many, times in ((a, b), (b, a)):
        if isinstance(many, str) and isinstance(times, int):
            _require_room(len(many) * times // _LETTERS_A_STEP)
        elif isinstance(many, list | tuple) and isinstance(times, int):
            _require_room((size(many) - 1) * times)
        elif isinstance(many, str) and isinstance(times, str | float):
            raise _is_text(times if _spells_number(times) else many)  # type: ignore[arg-type]
    return a * b


def _multiply(from_csv: bool, a: Any, b: Any) -> Any:
    for value in (a, b):
        if _spells_number(value) or (from_csv and isinstance(value, str)):
            raise _is_text(value)
    return repeat(a, b)


def _power(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int) and (abs(a).bit_length() - 1) * b > _MOST_BITS:
        raise too_large()
    return a**b


def truth(value: Any) -> bool:
    """A CSV's `0` and `false` are texts, and Python takes every text but the empty one for true."""
    if _spells_number(value) and float(value) == 0:
        raise _is_text(value)
    if isinstance(value, str) and value.strip().lower() == "false":
        raise _is_text(value, False)
    return bool(value)


def operators(from_csv: bool) -> dict[type, Callable[..., Any]]:
    orders = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
    sums = {
        ast.Sub: operator.sub,
        ast.Div: operator.truediv,
        ast.FloorDiv: operator.floordiv,
        ast.Mod: operator.mod,
        ast.Pow: _power,
        ast.BitAnd: operator.and_,
        ast.BitOr: operator.or_,
    }
    return {
        **{kind: partial(_compare, order) for kind, order in orders.items()},
        **{kind: partial(_arithmetic, apply) for kind, apply in sums.items()},
        ast.Add: _add,
        ast.Mult: partial(_multiply, from_csv),
        ast.USub: partial(_arithmetic, operator.mul, -1),
        ast.UAdd: partial(_arithmetic, operator.mul, 1),
        ast.Eq: _equal,
        ast.NotEq: lambda a, b: not _equal(a, b),
        ast.In: _contains,
        ast.NotIn: lambda a, b: not _contains(a, b),
        ast.Is: operator.is_,
        ast.IsNot: operator.is_not,
        ast.Not: lambda value: not truth(value),
    }


def _range(*ends: Any) -> list[int]:
    for end in ends:
        if isinstance(end, str):
            raise _is_text(end)
        if isinstance(end, int) and end.bit_length() > 53:
            raise too_large()
    _require_room(len(range(*ends)))
    return list(range(*ends))


def _int(value: Any) -> int:
    """pandas saves the whole numbers of a column with gaps as `3.0`."""
    return int(value.strip().removesuffix(".0") if isinstance(value, str) else value)


def _round(number: Any, digits: int | None = None) -> Any:
    if digits is not None and abs(digits) > 400:
        raise too_large()
    return _arithmetic(round, number, digits)


def _sum(numbers: Iterable[Any]) -> Any:
    total = 0
    for number in numbers:
        total = _arithmetic(operator.add, total, number)
    return total


def _ordering(choose: Callable[..., Any], *values: Any, **options: Any) -> Any:
    """`min`, `max` or `sorted`."""
    members = list(values[0]) if len(values) == 1 else list(values)
    _require_room(len(members))
    chosen = choose(members, **options)
    as_texts = members and "key" not in options and all(map(_spells_number, members))
    if as_texts and chosen != choose(members, key=float, **options):
        raise _is_text(members[0])
    return chosen


def _listed(make: Callable[..., Iterable[Any]], *values: Any, **options: Any) -> list[Any]:
    _require_room(sum(len(value) for value in values if isinstance(value, str)))
    return list(make(*values, **options))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": lambda number: _arithmetic(lambda a, _: abs(a), number, None),
    "all": lambda values: all(map(truth, values)),
    "any": lambda values: any(map(truth, values)),
    "bool": truth,
    "dict": dict,
    "enumerate": partial(_listed, enumerate),
    "float": float,
    "int": _int,
    "len": len,
    "list": partial(_listed, list),
    "max": partial(_ordering, max),
    "min": partial(_ordering, min),
    "range": _range,
    "reversed": partial(_listed, reversed),
    "round": _round,
    "set": Set,
    "sorted": partial(_ordering, sorted),
    "str": str,
    "sum": _sum,
    "zip": partial(_listed, zip),
}


def call_method(owner: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    if not any(isinstance(owner, kind) and name in names for kind, names in _METHODS.items()):
        raise pk.InputError(f"{owner!r:.40} has no method `{name}`.")
    if isinstance(owner, str):
        _require_text_fits(owner, name, (*arguments, *options.values()))
    elif arguments:
        _require_findable(arguments[0], owner)
    result = getattr(owner, name)(*arguments, **options)
    return list(result) if name in ("items", "keys", "values") else result


def _require_text_fits(text: str, method: str, arguments: tuple[Any, ...]) -> None:
    first = arguments[0] if arguments else ""
    if method == "join":
        _require_room(len(first) * (1 + len(text) // _LETTERS_A_STEP))
    elif method == "zfill" and isinstance(first, int):
        _require_room(first // _LETTERS_A_STEP)
    for sought in arguments[: 1 if method == "replace" else 2]:
        if isinstance(sought, str):  # some searches try each letter of one on each of the other
            _require_room(len(text) * len(sought) // 1000)
    if method == "replace" and len(arguments) > 1:
        _require_room(text.count(first) * len(arguments[1]) // _LETTERS_A_STEP)


def member(owner: Any, key: Any) -> Any:
    """`owner[key]`, and also `owner.key` of a mapping."""
    if isinstance(owner, Mapping):
        _require_findable(key, owner)
        if key not in owner:
            raise pk.InputError(f"there is no key {key!r:.40}. {kit.suggest(str(key)[:40], owner)}")
    elif _spells_number(key):
        raise _is_text(key)
    elif isinstance(key, str) or not isinstance(owner, str | list | tuple):
        raise pk.InputError(f"{owner!r:.40} has no part {key!r:.40}.")
    return owner[key]


def formatted(value: Any, conversion: int, spec: str) -> str:
    """One pair of braces in an f-string."""
    if value is None:
        raise pk.InputError("it would write a missing value as None.")
    for width in re.findall(r"\d+", spec):
        _require_room(float(width) / _LETTERS_A_STEP)
    if conversion >= 0:
        value = {"r": repr, "s": str, "a": ascii}[chr(conversion)](value)
    if _spells_number(value) and re.search(r"^0\d|[.dfeg%]", spec):
        raise _is_text(value)
    return format(value, spec)


def unpacked(rows: Iterable[Any], width: int) -> Any:
    """What `for a, b in rows` goes through. simpleeval does not count the members of each."""
    for row in rows:
        if len(row) != width:
            raise pk.InputError(f"{row!r:.40} does not have {width} members.")
    return rows
