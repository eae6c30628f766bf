"""What later releases must keep. A line may be added to `public_api.txt`, and never taken out."""

import inspect
from importlib import import_module
from pathlib import Path

import click
from pydantic import BaseModel
from torch import nn

import probekit as pk
from probekit import cli
from probekit.components.registry import installed, load, package_of
from probekit.recipe.building import STAGES
from probekit.recipe.recipe import KEYS
from probekit.results.claim import Claim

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
    "adapter.classes adapter.site_names reader.chat reader.prompts",
    "feed": "ids mask labels source",
    "site": "name module pattern",
    "result": "run metrics folder",
}
STUDY_MODULES = ["probekit_ngram.fits", "probekit_ngram.optimizer"]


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
    for module in map(import_module, STUDY_MODULES):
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


def test_the_public_api_is_the_pinned_one():
    assert sorted(set(surface())) == PINNED.read_text().splitlines()


def test_the_pinned_attributes_of_instances_exist():
    model = pk.wrap(nn.Sequential(nn.Embedding(4, 4)))
    result = pk.load(Path(__file__).with_name("format_1"))
    owners = {
        "model": model,
        "feed": model.feed([[1, 2]]),
        "site": model.find_sites("0")[0],
        "result": result,
    }
    for owner, paths in REACHED.items():
        for path in paths.split():
            *above, last = path.split(".")
            assert hasattr(getattr(owners[owner], *above) if above else owners[owner], last), path
