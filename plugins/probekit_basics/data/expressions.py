"""Python expressions over a row's columns, which simpleeval evaluates.

An expression is first rewritten: what is not listed here is refused, every method, subscript and
format goes through `operations`, and every value that it reads or makes is paid for in steps.
"""

import ast
import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import simpleeval

import probekit as pk
from probekit import kit
from probekit_basics.data import operations
from probekit_basics.data.cells import Record
from probekit_basics.data.operations import MOST_STEPS, size, too_large
from probekit_basics.data.sheet import Sheet

_LONGEST = 20_000  # characters
_MOST_STEPS_IN_ALL, _MOST_KEPT_IN_ALL = 1_000_000_000, 100_000_000  # for all the rows of a table
_FUNCTIONS = (*operations.FUNCTIONS, "n_tokens")
_KEYS = ("abs", "float", "int", "len", "str")
_AS_THEY_ARE = (
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.List, ast.Tuple, ast.Slice, ast.JoinedStr),
    *(ast.Load, ast.Store, ast.boolop, *operations.operators(False)),
)
_AXIS = re.compile(r"__axis(\d+)__")


def source_of(written: Any) -> str:
    """The checked text of an expression. What an axis has put into it becomes a literal."""
    if isinstance(written, kit.Filled):
        written = _with_literals(written)
    elif not isinstance(written, str):
        written = repr(written)
    Expression(written)
    return str(written)


def _parsed(source: str) -> ast.expr:
    if len(source) > _LONGEST:
        raise pk.InputError(f"an expression may have at most {_LONGEST:,} characters.")
    try:
        return ast.parse(f"(\n{source}\n)" if "\n" in source else source.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", "it is nested too deeply")
        raise pk.InputError(f"{source!r:.80} is not a Python expression: {cause}.") from None


def _with_literals(text: kit.Filled) -> str:
    values = text.parts[1::2]
    marked = "".join(f"__axis{n // 2}__" if n % 2 else part for n, part in enumerate(text.parts))
    placed = []

    def value_at(axis: re.Match[str]) -> Any:
        placed.append(axis[0])
        return values[int(axis[1])]

    class Literals(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            axis = _AXIS.fullmatch(node.id)
            return _parsed(repr(value_at(axis))) if axis else node

        def visit_Constant(self, node: ast.Constant) -> ast.AST:
            if not isinstance(node.value, str):
                return node
            return ast.Constant(_AXIS.sub(lambda axis: str(value_at(axis)), node.value))

    tree = Literals().visit(_parsed(marked))
    source = ast.unparse(tree)
    if len(placed) != len(values) or ast.dump(_parsed(source)) != ast.dump(tree):
        raise pk.InputError(
            "an axis is a value in an expression, and cannot be part of its code. To choose a "
            "column by one, write row[$name]."
        )
    return source


def conditions(source: str) -> list[str]:
    """The parts that `and` joins."""
    tree = _parsed(source)
    if isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And):
        return [ast.unparse(part) for part in tree.values]
    return [source]


def _call(name: str, *arguments: Any, keywords: Sequence[ast.keyword] = ()) -> ast.Call:
    nodes = [part if isinstance(part, ast.expr) else ast.Constant(part) for part in arguments]
    return ast.Call(ast.Name(name), nodes, list(keywords))


class _Rewriter(ast.NodeTransformer):
    """The functions that it adds have names in angle brackets, which no expression can write."""

    def __init__(self) -> None:
        self.columns: dict[str, None] = {}
        self.reads_any = False
        self._bound: list[str] = []

    def visit(self, node: ast.AST) -> Any:
        made = super().visit(node)
        pays = isinstance(node, ast.expr) and not isinstance(node, ast.Slice)
        return _call("<pay>", made) if pays else made

    def generic_visit(self, node: ast.AST) -> Any:
        if not isinstance(node, _AS_THEY_ARE):
            what = ast.unparse(node) if isinstance(node, ast.expr) else type(node).__name__
            raise pk.InputError(f"an expression cannot use `{what:.60}`.")
        return super().generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> Any:
        plain = isinstance(node.value, str | int | float | None)
        return node if plain else self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        return node if node.id in self._bound else self._column(ast.Constant(node.id))

    def _column(self, name: ast.expr) -> ast.expr:
        if isinstance(name, ast.Constant) and isinstance(name.value, str):
            self.columns[name.value] = None
            return _call("<column>", name)
        self.reads_any = True
        return _call("<column>", self.visit(name))

    def _is_row(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id == "row" and "row" not in self._bound

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if self._is_row(node.value):
            return self._column(node.slice)
        return _call("<member>", self.visit(node.value), self.visit(node.slice))

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if node.attr.startswith("_"):
            raise pk.InputError(f"an expression cannot use `.{node.attr}`.")
        return self.visit_Subscript(ast.Subscript(node.value, ast.Constant(node.attr)))

    def visit_Call(self, node: ast.Call) -> Any:
        called = node.func
        if not isinstance(called, ast.Name | ast.Attribute):
            return self.generic_visit(node)
        arguments = [self.visit(argument) for argument in node.args]
        keywords = [self._keyword(keyword) for keyword in node.keywords]
        if isinstance(called, ast.Name):
            _require_listed(called.id, _FUNCTIONS, "function")
            return _call(called.id, *arguments, keywords=keywords)
        _require_listed(called.attr, operations.METHODS, "method")
        if self._is_row(called.value):
            self.reads_any = True
            owner = _call("<pay>", _call("<row>"))
        else:
            owner = self.visit(called.value)
        return _call("<method>", owner, called.attr, *arguments, keywords=keywords)

    def _keyword(self, keyword: ast.keyword) -> ast.keyword:
        if keyword.arg is None:
            raise pk.InputError("an expression cannot use `**` in a call.")
        if keyword.arg == "key":
            _require_listed(ast.unparse(keyword.value), _KEYS, "`key`")
            return keyword
        return ast.keyword(keyword.arg, self.visit(keyword.value))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        sides = (node.left, node.right)
        literal = any(isinstance(s, ast.Constant) and isinstance(s.value, str) for s in sides)
        if literal and isinstance(node.op, ast.Mult):
            return _call("<repeat>", *map(self.visit, sides))
        if isinstance(node.op, ast.Mod) and literal:
            raise pk.InputError("an expression cannot format with `%`. Write an f-string.")
        return self.generic_visit(node)

    def _tested(self, node: ast.expr) -> ast.expr:
        return _call("<tested>", self.visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return ast.BoolOp(
            node.op, [*map(self._tested, node.values[:-1]), self.visit(node.values[-1])]
        )

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return ast.IfExp(self._tested(node.test), self.visit(node.body), self.visit(node.orelse))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return _call("<format>", self.visit(node.value), node.conversion, spec)

    def visit_Dict(self, node: ast.Dict) -> Any:
        keys = [key and self.visit(key) for key in node.keys]
        return ast.Dict(keys, [self.visit(value) for value in node.values])

    def visit_Set(self, node: ast.Set) -> Any:
        return _call("<set>", self.visit(ast.List(node.elts, ast.Load())))

    def visit_ListComp(self, node: Any) -> Any:
        outside, loops = len(self._bound), []
        for loop in node.generators:
            among = self.visit(loop.iter)
            names = loop.target.elts if isinstance(loop.target, ast.Tuple) else [loop.target]
            if loop.is_async or not all(isinstance(name, ast.Name) for name in names):
                raise pk.InputError("`for` takes a name, or names with commas between them.")
            if isinstance(loop.target, ast.Tuple):
                among = _call("<unpacked>", among, len(names))
            self._bound += [ast.unparse(name) for name in names]
            loops.append(ast.comprehension(loop.target, among, [*map(self._tested, loop.ifs)], 0))
        made: ast.expr
        if isinstance(node, ast.DictComp):
            made = ast.DictComp(self.visit(node.key), self.visit(node.value), loops)
        else:
            made = ast.ListComp(self.visit(node.elt), loops)
        del self._bound[outside:]
        return _call("<set>", made) if isinstance(node, ast.SetComp) else made

    visit_GeneratorExp = visit_SetComp = visit_DictComp = visit_ListComp


def _require_listed(name: str, known: Sequence[str], kind: str) -> None:
    if name not in known:
        raise pk.InputError(f'an expression has no {kind} "{name:.60}". {kit.suggest(name, known)}')


class Expression:
    def __init__(self, source: str) -> None:
        rewriter = _Rewriter()
        try:
            self._tree = rewriter.visit(_parsed(source))
        except RecursionError:
            raise pk.InputError("the expression is nested too deeply.") from None
        self.columns = list(rewriter.columns)
        """Those that it names."""
        self.reads_any = rewriter.reads_any
        """Whether it also reads columns whose names it computes."""

    def values(
        self, sheet: Sheet, what: str, tokenizer: Any, finish: Callable[[Any], Any] | None = None
    ) -> list[Any]:
        """Its value in every row, after `finish`. An error calls it `what`."""
        for name in self.columns:
            if name not in sheet.columns:
                hint = kit.suggest(name, sheet.columns)
                raise pk.InputError(
                    f'{sheet.places[0]}: {what} reads "{name}", and there is no such column. {hint}'
                )
        rows = sheet.records if self.reads_any else sheet.reading(self.columns)
        evaluator = _Evaluator(sheet.is_csv, tokenizer)
        values, steps, kept = [], 0, 0
        for index, row in enumerate(rows):
            try:
                value = (finish or _as_data)(evaluator.evaluate(self._tree, row))
                steps, kept = steps + evaluator.steps, kept + size(value)
                times = len(rows) / (index + 1)  # if the other rows are like these
                if steps > 2 * MOST_STEPS and (
                    steps * times > _MOST_STEPS_IN_ALL or kept * times > _MOST_KEPT_IN_ALL
                ):
                    raise too_large()
            except _FAILURES as error:
                raise pk.InputError(
                    f"{sheet.places[index]}: {what} fails: {_cause(error)}{self._given(row)}"
                ) from None
            values.append(value)
        return values

    def _given(self, row: Record) -> str:
        """What the row holds in the columns that are read, as the end of an error."""
        shown = [
            f'"{name}" has no value' if row[name] is None else f'"{name}" is {row[name]!r:.40}'
            for name in self.columns[:4]
        ]
        return f" There, {', '.join(shown)}." if shown else ""


_FAILURES = (
    *(ValueError, TypeError, LookupError, ArithmeticError, RuntimeError, MemoryError),
    simpleeval.InvalidExpression,
)


def _cause(error: Exception) -> str:
    if isinstance(error, simpleeval.IterableTooLong | MemoryError | OverflowError):
        error = too_large()
    return f"{error!s:.300}".rstrip(".") + ("" if str(error).endswith("?") else ".")


def _as_data(value: Any) -> Any:
    """As a JSON file would give it."""
    if isinstance(value, list | tuple | frozenset):
        return [_as_data(member) for member in value]
    if isinstance(value, dict):
        return {key: _as_data(member) for key, member in value.items()}
    return value


def _as_python(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and math.isnan(value) else value


class _Evaluator:
    def __init__(self, from_csv: bool, tokenizer: Any) -> None:
        self.steps = 0
        self._row: Record = {}
        self._codec = cache(lambda: _codec_of(tokenizer))
        self._engine = simpleeval.EvalWithCompoundTypes(operations.operators(from_csv), {}, {})
        self._engine.functions = operations.FUNCTIONS | {
            "n_tokens": self._n_tokens,
            "<pay>": self._pay,
            "<row>": lambda: {name: _as_python(value) for name, value in self._row.items()},
            "<column>": lambda name: _as_python(operations.member(self._row, name)),
            "<tested>": _tested,
            "<member>": operations.member,
            "<method>": operations.call_method,
            "<repeat>": operations.repeat,
            "<format>": operations.formatted,
            "<unpacked>": operations.unpacked,
            "<set>": operations.Set,
        }

    def evaluate(self, tree: ast.expr, row: Record) -> Any:
        self._row, self.steps = row, 0
        return self._engine.eval("", tree)

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            raise too_large()

    def _pay(self, value: Any) -> Any:
        self._spend(size(value))
        return value

    def _n_tokens(self, text: Any) -> int:
        if isinstance(text, list) and text and all(isinstance(turn, dict) for turn in text):
            self._spend(1000)
            text = self._codec().chat(text)
        if not isinstance(text, str):
            raise pk.InputError(f"n_tokens takes a text or a chat, not {text!r:.40}.")
        self._spend(50 + len(text) // 2)
        return len(self._codec().encode([text], special=False)[0])


def _tested(value: Any) -> Any:
    operations.truth(value)
    return value


def _codec_of(tokenizer: Any) -> kit.Codec:
    if tokenizer is None:
        raise pk.InputError("n_tokens needs a model with a tokenizer.")
    return kit.Codec.of(tokenizer)
