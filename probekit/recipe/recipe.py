"""A whole recipe: read, changed by `set`, and expanded into cells. No weights are loaded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveInt, StrictInt

from probekit.claims.checks import check_claim, check_recovered
from probekit.claims.claim import Claim
from probekit.claims.design import Design, stages_of
from probekit.claims.recovered import Recovered
from probekit.components.analyses import DEFAULT_ANALYSIS, Analysis
from probekit.ground.errors import InputError, suggest
from probekit.ground.notes import collected
from probekit.ground.options import Many, Options, validate
from probekit.recipe import parsing
from probekit.recipe.axes import MAX_CELLS, TOO_MANY, Grid
from probekit.recipe.cell_plugins import Builder, untrusted
from probekit.recipe.cell_spec import CellSpec
from probekit.recipe.disclosure import Disclosure
from probekit.recipe.overrides import replaced
from probekit.recipe.plugin_files import PluginFile
from probekit.recipe.tree import Items, Map, Node, RecipeError, from_python, located, to_python
from probekit.report.style import Styles
from probekit.results.reserved import METRIC_COLUMNS
from probekit.usercode.snapshot import Snapshot, current

_OF_A_CELL = ("model", "data", "stages", "interventions", "added")


def _grouped(value: Any) -> Any:
    return [value] if isinstance(value, list) and value and isinstance(value[0], str) else value


class Header(Options):
    """The keys of a recipe that are the same for all its cells."""

    version: Literal[1] = 1
    """The version of the recipe's format."""
    question: str = ""
    """The title of the report."""
    seeds: Annotated[list[StrictInt], Field(min_length=1)] = [0]
    """Every setting runs once with each of these."""
    threads: PositiveInt | None = None
    """CPU threads for each cell. Default: 1 if anything trains, else a share of the machine."""
    plugins: Many[str] = ()
    """Python files whose plugin classes are known by their names in snake case. Needs --trust-code."""
    zip: Annotated[
        tuple[Annotated[tuple[str, ...], Field(min_length=2)], ...], BeforeValidator(_grouped)
    ] = ()
    """Lists of axes that move together, in place of crossing."""
    correction: Literal["none", "holm"] = "none"
    """`holm` keeps the chance of any wrong verdict, among all the claims, under 5%."""
    figures: Styles = Styles()
    """The labels, sizes and file formats of the charts."""


KEYS = (*Header.model_fields, *_OF_A_CELL, "axes", "arms", "recovered", "analyses", "claims")


@dataclass(frozen=True)
class Recipe:
    path: Path | None
    header: Header
    tree: Map
    """As written, after `set`."""
    cells: Sequence[CellSpec]
    analyses: Sequence[Analysis]
    design: Design
    """Its claims, with what they know of the cells."""
    files: Sequence[PluginFile]
    places: Mapping[int, str]
    """Where each plugin, stage and claim was written, by its identity."""
    disclosure: Disclosure
    code: Snapshot = field(default_factory=current)
    """The local code, as it was when the recipe was read. Activate it to run any."""
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.path.stem if self.path else "recipe"

    @property
    def axes(self) -> list[str]:
        return self.design.axes

    @property
    def threads(self) -> int | None:
        return self.header.threads or (1 if any(cell.trains for cell in self.cells) else None)


def load_recipe(
    given: str | PathLike[str] | Mapping[str, Any],
    changes: Sequence[tuple[str, Any]] = (),
    device: str | None = None,
    trust_code: bool = False,
) -> Recipe:
    if isinstance(given, Mapping):
        path, tree = None, from_python(dict(given))
    else:
        path = parsing.find(Path(given))
        tree = parsing.read(path)
    if not isinstance(tree, Map):
        raise RecipeError(str(path), "This is not a recipe, which is a YAML mapping with `stages`.")
    typed: set[Path] = set()
    for key, value in changes:
        value = from_python(value, f"set {key}")
        tree = replaced(tree, key, value, f"set {key}")
        typed |= {Path(text) for text in _texts(value)}
    locate = partial(_locate, path.parent if path else Path(), typed)
    with collected([]) as notes, Snapshot().active():
        builder = Builder(locate, trust_code, device)
        return replace(_expanded(tree, path.resolve() if path else None, builder), notes=notes)


def _expanded(tree: Map, path: Path | None, builder: Builder) -> Recipe:
    tree.require_keys(KEYS, "A recipe")
    with located(tree.place, tree):
        written = {key: to_python(tree[key]) for key in Header.model_fields if key in tree}
        header: Header = validate(Header, "recipe", written)
    if len(set(header.seeds)) < len(header.seeds):
        raise RecipeError(tree.place_of("seeds"), "A seed is given twice.")
    with located(tree.place_of("plugins")):
        if header.plugins and not builder.trusted:
            raise untrusted("`plugins`")
        files = [PluginFile(builder.locate(Path(file).expanduser())) for file in header.plugins]
        builder.registry.local = [cls for file in files for cls in file.load()]
    cells = _cells(tree, header, builder)
    asked = tree.listed("analyses") if "analyses" in tree else Items([DEFAULT_ANALYSIS])
    analyses = [builder.plugin("analyses", asked, index) for index in range(len(asked))]
    recovered = _statements(tree.listed("recovered"), Recovered, builder)
    claims = _statements(tree.listed("claims"), Claim, builder)
    design = Design(cells, claims, recovered, header.correction, builder.places, METRIC_COLUMNS)
    for fraction in recovered:
        with located(builder.places[id(fraction)]):
            check_recovered(fraction, design)
    for claim in claims:
        with located(builder.places[id(claim)]):
            check_claim(claim, design)
    labels = {label for cell in cells for label in cell.axes.values()}
    disclosure = Disclosure(builder.built, labels, path.parent if path else None)
    return Recipe(path, header, tree, cells, analyses, design, files, builder.places, disclosure)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Node):
        yield from (text for _, child in value.items() for text in _texts(child))
    elif isinstance(value, str | PathLike):
        yield str(value)


def _locate(folder: Path, typed: set[Path], path: Path) -> Path:
    """A path is relative to the recipe. One typed in `set` may be relative to where it was typed."""
    beside, here = (folder / path).resolve(), path.resolve()
    if path not in typed or beside == here:
        return beside
    if beside.exists() and here.exists():
        raise InputError(f'"{path}" could mean {beside} or {here}. Give the whole path')
    return beside if beside.exists() else here


def _cells(tree: Map, header: Header, builder: Builder) -> list[CellSpec]:
    arms = tree.mapping("arms") or Map({"main": None})
    grids, seeds, count = dict[str, Grid](), header.seeds, 0
    for name in arms:
        grids[name] = _grid(tree, arms.mapping(name), name, header.zip, builder)
        count += len(grids[name]) * len(seeds)
        if count > MAX_CELLS:
            raise RecipeError(tree.place, TOO_MANY)
    declared = tree.mapping("axes")
    for name in declared:
        if not any(name in grid.axes for grid in grids.values()):
            raise RecipeError(
                declared.place_of(name), f"Nothing uses this axis. Write ${name} for it."
            )
    axes = {name: axis for grid in grids.values() for name, axis in grid.axes.items()}
    zipped = [name for group in header.zip for name in group]
    for name in zipped:
        if name not in axes or zipped.count(name) > 1:
            problem = "is named twice." if name in axes else f"is no axis. {suggest(name, axes)}"
            raise RecipeError(tree.place_of("zip"), f'zip: "{name}" {problem}')
    points = [(arm, *point) for arm, grid in grids.items() for point in grid]
    specs = [builder.spec(*point) for point in points]
    _require_loaded([written for _, _, written in points], specs)
    for _, stage in stages_of(specs):
        for probe in stage.probes:
            for name in axes.keys() & probe.columns:
                message = f'"{name}" is a column of {probe.use}. Give this axis another name.'
                raise RecipeError(axes[name].place, message)
    cells = [replace(spec, seed=seed) for spec in specs for seed in seeds]
    if len({cell.id for cell in cells}) < len(cells):
        raise RecipeError(arms.place, "Two cells would have the same id. Rename an arm or a label.")
    return cells


def _require_loaded(trees: Sequence[Map], specs: Sequence[CellSpec]) -> None:
    """With a misspelt id, another module would be measured in place of the one that is meant."""
    loaded = {name for spec in specs for name in spec.saved}
    known = {name for spec in specs for name in spec.interventions}
    for tree in trees:
        written = tree.mapping("added")
        for name, value in written.items():
            if name not in (known if value is None else loaded):
                hint = suggest(name, known)
                message = f'added: no cell runs an intervention with the id "{name}". {hint}'
                raise RecipeError(written.place_of(name), message)


def _grid(
    recipe: Map, arm: Map, name: str, zipped: Sequence[Sequence[str]], builder: Builder
) -> Grid:
    arm.require_keys(("set", "interventions"), f'The arm "{name}"')
    keys = (*_OF_A_CELL, "axes")
    tree = Map({key: recipe[key] for key in keys if key in recipe}, recipe.place, recipe.places)
    joined = Items(place=arm.place_of("interventions") or recipe.place_of("interventions"))
    for part in (recipe.listed("interventions"), arm.listed("interventions")):
        for index, item in enumerate(part):
            joined.places[len(joined)] = part.place_of(index)
            joined.append(item)
    tree["interventions"] = joined
    changes = arm.mapping("set")
    for key, value in changes.items():
        if key.partition(".")[0] not in keys:
            raise RecipeError(changes.place_of(key), f"An arm can set only {', '.join(keys)}.")
        tree = replaced(tree, key, value, changes.place_of(key))
    declared = tree.mapping("axes")
    tree.pop("axes", None)
    return Grid(tree, declared, partial(_count, tree, declared, builder), zipped)


def _count(arm: Map, declared: Map, builder: Builder, word: str) -> int:
    """How many `blocks` or `heads` the arm's model has."""

    def circular(word: str) -> int:
        raise InputError(
            f"An axis of the model itself cannot count its `{word}`. Write the number."
        )

    written = Map({"model": arm.get("model")}, arm.place, arm.places)
    models = [builder.model(point) for _, point in Grid(written, declared, circular)]
    counts = {model.part_counts().get(word) if model else None for model in models}
    if len(counts) > 1:
        raise InputError(
            f"The models of this arm differ in their number of `{word}`. Give each an arm of its "
            "own, or write the number."
        )
    if (count := counts.pop()) is None:
        raise InputError(
            f"`{word}` needs a model whose configuration states one number of {word}. Write the "
            "number here."
        )
    return count


def _statements(written: Items, cls: type[Options], builder: Builder) -> list[Any]:
    """Claims, or fractions recovered."""
    statements, kind = [], cls.__name__.lower()
    keys = [info.alias or name for name, info in cls.model_fields.items()]
    for index in range(len(written)):
        node = written.mapping(index)
        node.require_keys(keys, "A claim" if cls is Claim else f"`{kind}`")
        with located(written.place_of(index), node):
            statements.append(validate(cls, kind, to_python(node)))
        builder.places[id(statements[-1])] = written.place_of(index)
    return statements
