"""YAML 1.2 text to a tree. Only plain values are made, and limits hold before any is expanded."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import Any

import yaml
from ruamel.yaml import YAML, nodes
from ruamel.yaml.error import YAMLError

from probekit.ground.errors import InputError, suggest
from probekit.recipe.tree import MAX_DEPTH, TOO_DEEP, Items, Map, RecipeError

MAX_BYTES = 1 << 20
MAX_VALUES, MAX_CHARACTERS = 200_000, 10_000_000
_QUICKLY_PARSED = 10_000  # bytes
_TAG = "tag:yaml.org,2002:"
_PACKAGE = Path(__file__).parents[1]
_UNQUOTED = re.compile(r"[\w.$][\[{]|[\]}][\w.]|\d:\s*($|[,\]}])|\} \w|\w \{\w", re.MULTILINE)
_LEADING_ZERO = re.compile(r"[-+]?0\d+")


def shipped() -> dict[str, Path]:
    """Recipes lie inside an installed package, and beside it in a checkout."""
    inside = _PACKAGE / "recipes"
    folder = inside if inside.is_dir() else _PACKAGE.parent / "recipes"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def find(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if str(name) in shipped():
        return shipped()[str(name)]
    raise InputError(
        f'"{name}" is neither a file nor a shipped recipe. {suggest(path.stem, shipped())}'
    )


def read(path: Path) -> Any:
    try:
        with path.open("rb") as stream:
            text = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from error
    return parse(text, str(path), lines=True)


def parse(text: str | bytes, name: str, lines: bool = False) -> Any:
    if len(text) > MAX_BYTES:
        raise RecipeError(name, "A recipe may have at most 1 MB. Keep data in a file of its own.")
    if len(text) > _QUICKLY_PARSED:
        _count_values(text, name)
    return _Parser(name, lines).parse(text)


def _count_values(text: str | bytes, name: str) -> None:
    """Refuse too many before they are parsed. libyaml reads no YAML 1.2, but is far faster."""
    values, sizes = 0, dict[str, int]()
    opened: list[tuple[Any, int, Iterator[int]]] = []  # its event, values so far, members' weights
    with suppress(yaml.YAMLError):  # the parser proper says what is wrong
        for event in yaml.parse(text, yaml.CBaseLoader):
            if isinstance(event, yaml.CollectionEndEvent):
                start, before, _ = opened.pop()
                sizes[start.anchor] = values - before + 1
            elif isinstance(event, yaml.NodeEvent):
                size = sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
                values += size * next(opened[-1][2]) if opened else size
                if values > MAX_VALUES:
                    raise _too_many(name, aliases=size > 1)
            if isinstance(event, yaml.CollectionStartEvent):
                keyed = isinstance(event, yaml.MappingStartEvent)
                opened.append((event, values, cycle([0, 1] if keyed else [1])))
            if len(opened) > MAX_DEPTH:
                return


def _too_many(place: str, aliases: bool) -> RecipeError:
    if aliases:
        return RecipeError(place, f"Aliases expand the recipe to over {MAX_VALUES:,} values.")
    return RecipeError(
        place, f"A recipe may have at most {MAX_VALUES:,} values. Keep data in a file of its own."
    )


class _Parser:
    def __init__(self, name: str, lines: bool) -> None:
        self.name, self.lines, self.values, self.characters = name, lines, 0, 0
        self.nodes: set[int] = set()
        self.yaml = YAML(typ="safe", pure=True)
        self.yaml.max_depth = MAX_DEPTH + 1

    def parse(self, text: str | bytes) -> Any:
        try:
            root = self.yaml.compose(text)
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            if "depth" in type(error).__name__.lower():
                raise RecipeError(self.place(mark), TOO_DEEP) from error
            if mark is None:
                message = f"This is not UTF-8 text ({str(error).splitlines()[0]})."
                raise RecipeError(self.name, f"{message} Save it as UTF-8.") from error
            said = ", ".join(filter(None, (getattr(error, k) for k in ("context", "problem"))))
            raise RecipeError(
                self.place(mark), f"This is not valid YAML: {said}.{self._quotes(text, mark)}"
            ) from error
        return None if root is None else self.make(root, 0)

    def _quotes(self, text: str | bytes, mark: Any) -> str:
        lines = (text if isinstance(text, str) else text.decode(errors="replace")).splitlines()
        near = "\n".join(lines[max(mark.line - 1, 0) : mark.line + 1])
        if not _UNQUOTED.search(near):
            return ""
        return (
            " A text with brackets, braces or a colon at its end needs quotes: "
            'site: "blocks.[2:5].hook_mlp_out", text: "Q: {question}", positions: "1:".'
        )

    def place(self, mark: Any) -> str:
        return f"{self.name}:{mark.line + 1}" if self.lines and mark else self.name

    def make(self, node: Any, depth: int) -> Any:
        place, kind = self.place(node.start_mark), str(node.tag).removeprefix(_TAG)
        self.values += 1
        self.nodes.add(id(node))
        self.characters += len(node.value) if isinstance(node, nodes.ScalarNode) else 0
        if self.characters > MAX_CHARACTERS:
            raise RecipeError(
                place, f"Aliases expand the recipe to over {MAX_CHARACTERS:,} characters."
            )
        if self.values > MAX_VALUES:
            raise _too_many(place, aliases=len(self.nodes) < self.values)
        if depth > MAX_DEPTH:
            raise RecipeError(place, TOO_DEEP)
        if kind == "map" and isinstance(node, nodes.MappingNode):
            return self._mapping(node, depth)
        if kind == "seq" and isinstance(node, nodes.SequenceNode):
            places = {i: self.place(child.start_mark) for i, child in enumerate(node.value)}
            return Items([self.make(child, depth + 1) for child in node.value], place, places)
        if isinstance(node, nodes.ScalarNode):
            # A label such as 007 and a revision such as 2024-05-01 are text.
            if kind in ("str", "timestamp", "value") or _LEADING_ZERO.fullmatch(node.value):
                return str(node.value)
            if kind in ("int", "float", "bool", "null"):
                try:
                    return self.yaml.constructor.construct_object(node)
                except (ValueError, KeyError) as error:
                    raise RecipeError(
                        place, f'"{node.value:.40}" is not a valid {kind}.'
                    ) from error
        raise RecipeError(place, f'A recipe is plain data, and cannot use the tag "{kind}".')

    def _mapping(self, node: Any, depth: int) -> Map:
        mapping, merged = Map(place=self.place(node.start_mark)), []
        for key, value in node.value:
            place = self.place(key.start_mark)
            if not isinstance(key, nodes.ScalarNode):
                raise RecipeError(place, "A key must be a plain word or number.")
            if key.value in mapping:
                raise RecipeError(
                    place, f'"{key.value}" is given twice, first at {mapping.places[key.value]}.'
                )
            self.characters += len(key.value)
            child = self.make(value, depth + 1)
            if str(key.tag) != f"{_TAG}merge":
                mapping[key.value], mapping.places[key.value] = child, place
                continue
            merged += child if isinstance(child, Items) else [child]
            if not all(isinstance(child, Map) for child in merged):
                raise RecipeError(place, "`<<` merges mappings only.")
        for other in merged:
            for name in (name for name in other if name not in mapping):
                mapping[name], mapping.places[name] = other[name], other.places[name]
        return mapping
