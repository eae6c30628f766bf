"""What later releases must keep. `public_api.txt` may gain a line, an option or a keyword.

To pin what has been added: python tests/release/test_public_api.py >> tests/release/public_api.txt
"""

import ast
import inspect
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

import click
import pytest
from pydantic import BaseModel
from torch import nn

import probekit as pk
from probekit import cli
from probekit.claims.claim import Claim
from probekit.components.registry import installed, load, package_of
from probekit.recipe.cell_plugins import STAGES
from probekit.recipe.recipe import KEYS

PINNED = Path(__file__).with_name("public_api.txt")
MADE_BY_PROBEKIT = {
    "Activations",
    "Cache",
    "Cell",
    "Codec",
    "Context",
    "Hooks",
    "Model",
    "Reading",
    "Result",
}
# Attributes of instances, and the parts of private classes that plugins and users are handed.
REACHED = {
    "model": "module added adapter.root adapter.causal adapter.decoder_start adapter.head "
    "adapter.classes adapter.site_names reader.chat reader.prompts "
    "to cpu cuda float double half bfloat16 zero_grad requires_grad_",
    "capture": "positions heads pool grad keys values items get",
    "fork": "restore",
    "feed": "ids mask labels source",
    "site": "name module pattern",
    "result": "run metrics folder",
    "figure": "spec svg png pdf csv styled save",
    "comparison": "tables figures save",
}
PLUGIN_MODULES = [
    "probekit_circuits",
    "probekit_features",
    "probekit_ngram.fits",
    "probekit_ngram.optimizer",
]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def described(name, thing):
    if inspect.isfunction(thing):
        yield name + signature(thing)
        return
    made = inspect.isclass(thing) and not issubclass(thing, BaseModel | Exception)
    built = made and thing.__name__ not in MADE_BY_PROBEKIT and "__init__" in vars(thing)
    yield name + (signature(thing.__init__) if built else "")
    for cls in thing.__mro__ if inspect.isclass(thing) else ():
        inherited = cls is not thing and cls.__name__ in pk.__all__
        if inherited or not cls.__module__.startswith("probekit"):
            break
        for member in {*vars(cls), *vars(cls).get("__annotations__", ())}:
            if not member.startswith(("_", "model_")):
                found = inspect.getattr_static(cls, member, None)
                found = getattr(found, "__func__", found)
                yield f"{name}.{member}" + (signature(found) if inspect.isfunction(found) else "")


def commands(group, words):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{words} {name}")
        yield from (f"{words} {name} {option}" for each in command.params for option in each.opts)


def surface():
    for name in pk.__all__:
        yield from described(f"pk.{name}", getattr(pk, name))
    for name in pk.testing.__all__:
        yield from described(f"pk.testing.{name}", getattr(pk.testing, name))
    for module in map(import_module, PLUGIN_MODULES):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))
    yield from (f"{owner}.{path}" for owner, paths in REACHED.items() for path in paths.split())
    yield from commands(cli.main, "probekit")
    yield from (f"recipe {key}" for key in KEYS)
    plugins = {"claim": Claim} | {f"stage {name}": cls for name, cls in STAGES.items()}
    for kind, names in installed().items():
        ours = (p for points in names.values() for p in points if package_of(p) == "probekit-lab")
        plugins |= {f"{kind} {point.name}": load(kind, point) for point in ours}
    common = {*pk.Intervention.model_fields}
    for name, cls in plugins.items():
        options = (field.alias or key for key, field in cls.model_fields.items())
        own = (o for o in options if not (issubclass(cls, pk.Intervention) and o in common))
        yield f"{name}: {' '.join(sorted(own))}".rstrip()


def parameters_of(text):
    """Name to (how it may be passed, its default), from a signature as `surface` writes it."""
    found = ast.parse(f"def f({text.replace('<factory>', '...')}: pass").body[0].args
    ordered = [*found.posonlyargs, *found.args]
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults
    table = {}
    for index, (each, default) in enumerate(zip(ordered, defaults, strict=True)):
        table[each.arg] = (index, each in found.args), default and ast.unparse(default)
    for each, default in zip(found.kwonlyargs, found.kw_defaults, strict=True):
        table[each.arg] = "keyword", default and ast.unparse(default)
    stars = {"*": found.vararg, "**": found.kwarg}
    return table | {star: (star, "any") for star, each in stars.items() if each}


def keeps(now, pinned):
    """Whether all that could be written against the line `pinned` works with the line `now`."""
    mark = "(" if "(" in pinned else ":"
    (name, _, old), (own, _, new) = pinned.partition(mark), now.partition(mark)
    if name != own or mark == ":" or not new:
        return name == own and mark == ":" and set(old.split()) <= set(new.split())
    old, new = parameters_of(old), parameters_of(new)
    kept = all(new.get(key) == value for key, value in old.items())
    return kept and all(default for key, (_, default) in new.items() if key not in old)


def test_nothing_of_the_pinned_api_is_lost():
    lines = set(surface())
    pinned = set(PINNED.read_text().splitlines()) - lines
    assert [old for old in sorted(pinned) if not any(keeps(now, old) for now in lines)] == []


@pytest.mark.parametrize(
    ("now", "kept"),
    [
        ("f(a, b=1, c=2, *, d=0)", True),
        ("f(a, b=1, *, d=0, e=None)", True),
        ("f(a, b=1, *, d=0, e)", False),
        ("f(a, c=2, b=1, *, d=0)", False),
        ("f(a, b=2, *, d=0)", False),
        ("f(a, /, b=1, *, d=0)", False),
        ("f(a, b=1)", False),
        ("f", False),
        ("g(a, b=1, *, d=0)", False),
    ],
)
def test_a_keyword_may_be_added_and_nothing_else_changed(now, kept):
    assert keeps(now, "f(a, b=1, *, d=0)") == kept


def test_an_option_may_be_added_and_none_lost():
    assert keeps("probes p: a b c", "probes p: a c") and not keeps("probes p: a b", "probes p: a c")


def test_a_capture_is_a_mapping_from_names_to_tensors_or_lists_of_them():
    twice = nn.Identity()
    model = pk.wrap(nn.Sequential(nn.Embedding(4, 3), twice, twice))
    with model.capture("0", "1", positions=-1) as captured:
        model([[1, 2]])
    assert isinstance(captured, Mapping) and list(captured) == ["0", "1"] and len(captured) == 2
    assert captured["0"].shape == (1, 1, 3) and [x.shape for x in captured["1"]] == [(1, 1, 3)] * 2
    assert captured.positions == (-1,) and "2" not in captured


def test_the_pinned_attributes_of_instances_exist():
    model = pk.wrap(nn.Sequential(nn.Embedding(4, 4)))
    result = pk.load(Path(__file__).with_name("format_1"))
    with model.capture("0") as captured:
        model([[1, 2]])
    owners = {
        "capture": captured,
        "fork": model.fork(),
        "model": model,
        "feed": model.feed([[1, 2]]),
        "site": model.find_sites("0")[0],
        "result": result,
        "figure": next(iter(result.figures.values())),
        "comparison": pk.compare(result, result),
    }
    for owner, paths in REACHED.items():
        for path in paths.split():
            *above, last = path.split(".")
            assert hasattr(getattr(owners[owner], *above) if above else owners[owner], last), path


if __name__ == "__main__":
    for line in sorted(set(surface()) - set(PINNED.read_text().splitlines())):
        print(line)
