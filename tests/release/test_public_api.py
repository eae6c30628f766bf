"""The public API is what the manual shows, and the shipped plugins use nothing else.

The manual shows a member in one of three ways: as `handle.member`, in the first column of a table
whose header is `handle.`, or anywhere in a table's row that starts with its class.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from importlib import import_module

import pytest
from torch import nn

import probekit as pk
from places import ROOT
from probekit import kit
from release.pages import PAGES

MANUAL = "\n".join(page.read_text() for page in PAGES if page.stem != "architecture")
HANDLES = ["Model", "Traits", "Hooks", "Context", "Cell", "Request", "Reading", "Result"]
"""The classes whose instances the manual calls by their name in lower case."""
PLUGIN_FILES = sorted((ROOT / "plugins").rglob("*.py"))


def words_in_code(text):
    return {word for code in re.findall("`([^`]+)`", text) for word in re.findall(r"\w+", code)}


@cache
def shown():
    """The members that the manual shows, by their class's name."""
    members = defaultdict(set)
    for name in HANDLES:
        handle = name.lower()
        members[name] |= set(re.findall(rf"\b{handle}\.(\w+)", MANUAL))
        for table in re.findall(rf"(?m)^\| `{handle}\.` \|.*\n((?:\|.*\n)+)", MANUAL):
            for first in re.findall(r"(?m)^\|([^|]*)", table):
                members[name] |= set(re.findall(r"`(\w+)", first))
    for row in re.findall(r"(?m)^\|.*", MANUAL):
        if "`probekit." in row:  # the table of kinds has the class in its second column
            row = "|" + row.split("|", 2)[2]
        for name in re.findall(r"`(?:pk\.|kit\.)?([A-Z]\w+)", row.split("|")[1]):
            members[name] |= words_in_code(row)
    return members


def is_shown(member, classes):
    """`classes` are the names of a class and its bases. Options stand in the reference."""
    return any(member in shown()[name] for name in classes)


def options_of(cls):
    return getattr(cls, "model_fields", {})


def exported():
    for prefix, module in (("pk", pk), ("kit", kit)):
        for name in module.__all__:
            if not inspect.ismodule(thing := getattr(module, name)):
                yield f"{prefix}.{name}", thing


def test_the_manual_shows_every_public_name():
    names = [name for name, _ in exported() if name != "pk.__version__"]
    assert [name for name in names if not re.search(rf"\b{name}\b", MANUAL)] == []


def test_every_name_in_the_manual_exists():
    written = set(re.findall(r"\b(?:pk|kit)\.[A-Za-z]\w+", MANUAL))
    assert written - {name for name, _ in exported()} <= {"pk.testing"}


def test_the_manual_shows_every_member_of_a_public_class():
    missing = []
    for name, cls in exported():
        ours = [c for c in getattr(cls, "__mro__", ()) if c.__module__.startswith("probekit")]
        members = {m for c in ours for m in (*vars(c), *inspect.get_annotations(c))}
        for member in sorted(members - set(options_of(cls))):
            if member.startswith(("_", "model_")):
                continue
            if not is_shown(member, [c.__name__ for c in ours]):
                missing.append(f"{name}.{member}")
    assert missing == []


def test_a_plugin_imports_from_probekit_basics_only_what_it_offers():
    withheld = []
    for file in PLUGIN_FILES:
        if "probekit_basics" in file.parts:
            continue
        imports = r"(?m)^from (probekit_basics\S*) import (\([^)]*\)|.*)"
        for module, names in re.findall(imports, file.read_text()):
            offered = getattr(import_module(module), "__all__", ())
            withheld += [f"{module}.{n}" for n in re.findall(r"\w+", names) if n not in offered]
    assert withheld == []


def members_used(texts):
    """(module, member, its owner's classes) for each use of a probekit object, by mypy's types."""
    from mypy import build, main, nodes, types
    from mypy.server.subexpr import get_subexpressions

    def classes_of(kind):
        kind = types.get_proper_type(kind)
        if isinstance(kind, types.UnionType):
            return [cls for item in kind.items for cls in classes_of(item)]
        if isinstance(kind, types.FunctionLike) and kind.is_type_obj():
            return [kind.type_object()]
        kind = getattr(kind, "partial_fallback", kind)
        return [kind.type] if isinstance(kind, types.Instance) else []

    _, options = main.process_options([], require_targets=False)
    options.export_types = options.preserve_asts = True
    # A source that is given as text is checked again, though mypy's cache has it.
    sources = [build.BuildSource(path, name, text) for name, (path, text) in texts.items()]
    checked = build.build(sources, options)
    for module in texts:
        for node in get_subexpressions(checked.graph[module].tree):
            if not isinstance(node, nodes.MemberExpr) or node.expr not in checked.types:
                continue
            for cls in classes_of(checked.types[node.expr]):
                owner = cls.get_containing_type_info(node.name)
                if not owner or not owner.fullname.startswith("probekit."):
                    continue
                if node.name not in options_of(imported(owner.fullname)):
                    yield module, node.name, [base.name for base in cls.mro]


def imported(name):
    module, _, cls = name.rpartition(".")
    return getattr(import_module(module), cls)


@pytest.mark.slow
def test_the_shipped_plugins_use_only_members_that_the_manual_shows(monkeypatch):
    monkeypatch.chdir(ROOT)
    stranger = "import probekit as pk\ndef f(m: pk.Model) -> None:\n    m.find_sites('a')[0].tap"
    texts = {"stranger": (None, stranger)}
    for file in PLUGIN_FILES:
        if file.stem != "__init__":
            name = ".".join(file.relative_to(ROOT / "plugins").with_suffix("").parts)
            texts[name] = str(file), file.read_text()
    uses = list(members_used(texts))
    assert len({module for module, _, _ in uses}) > len(texts) / 2
    hidden = {f"{module}: {cls[0]}.{m}" for module, m, cls in uses if not is_shown(m, cls)}
    assert hidden == {"stranger: Site.tap"}


@pytest.mark.parametrize("name", ["adapter", "reader", "runner"])
def test_the_wrapper_does_not_hand_out_its_parts(name):
    assert not hasattr(pk.wrap(nn.Embedding(4, 4)), name)


def test_a_capture_is_a_mapping_from_names_to_tensors_or_lists_of_them():
    twice = nn.Identity()
    model = pk.wrap(nn.Sequential(nn.Embedding(4, 3), twice, twice))
    with model.capture("0", "1", positions=-1) as captured:
        model([[1, 2]])
    assert isinstance(captured, Mapping) and list(captured) == ["0", "1"] and len(captured) == 2
    assert captured["0"].shape == (1, 1, 3) and [x.shape for x in captured["1"]] == [(1, 1, 3)] * 2
    assert captured.positions == (-1,) and "2" not in captured
