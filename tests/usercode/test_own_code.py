"""A result comes from the code that its keys name, however that code is imported or edited."""

import sys

import pytest

import probekit as pk

NET = """
import importlib, sys
from torch import nn
{top}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        {build}
        self.table = nn.Embedding(8, 8)

    def forward(self, ids):
        {call}
        return self.table(ids) * 0 + {value}
"""
PROBES = """
import probekit as pk

class Output(pk.Probe):
    def measure(self, cell):
        yield {"metric": "m", "value": cell.model(cell.examples).mean()}
"""
RECIPE = """
plugins: [probes.py]
model: {use: python, factory: "net.py:Net"}
data: [[1, 2, 3]]
stages: {read: {probes: [output]}}
analyses: []
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Files by their paths under a folder, in which `library` is on Python's path."""
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "library")])

    def files(texts):
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    files({"study/recipe.yaml": RECIPE, "study/probes.py": PROBES})
    return files


def net(top="", build="", call="", value="K"):
    return NET.format(top=top, build=build, call=call, value=value)


def run(tmp_path, **options):
    result = pk.run(tmp_path / "study/recipe.yaml", tmp_path / "out", trust_code=True, **options)
    return set(result.rows("m")["value"]), all(cell["reused"] for cell in result.run["cells"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


ROUTES = {
    "a deep folder": ("study/a/b/c/knob.py", net("from a.b.c.knob import K")),
    "Python's path": ("library/knob.py", net("from middle import K")),
    "an added path": (
        "elsewhere/knob.py",
        net("sys.path.append(__file__.replace('study/net.py', 'elsewhere'))\nfrom knob import K"),
    ),
    "inside forward": ("library/knob.py", net(call="from knob import K")),
    "inside forward, beside": ("study/knob.py", net(call="from knob import K")),
    "a computed name": (
        "library/knob.py",
        net(build="self.k = importlib.import_module('kn' + 'ob').K", value="self.k"),
    ),
}


@pytest.mark.parametrize(
    "route", [r if r in ("Python's path", "a computed name") else slow(r) for r in ROUTES]
)
def test_an_edit_of_any_module_that_the_model_imports_is_noticed(tmp_path, write, route):
    knob, source = ROUTES[route]
    write({"study/net.py": source, "library/middle.py": "from knob import K", knob: "K = 1"})
    assert run(tmp_path) == ({1}, False) and run(tmp_path) == ({1}, True)
    write({knob: "K = 2"})
    assert run(tmp_path) == ({2}, False) and run(tmp_path) == ({2}, True)


@pytest.mark.parametrize("knob", [slow("study/knob.py"), "library/knob.py"])
def test_so_is_one_of_a_module_that_a_plugin_file_imports(tmp_path, write, knob):
    probes = "from knob import K\n" + PROBES.replace("cell.model(cell.examples).mean()", "K")
    recipe = RECIPE.replace('model: {use: python, factory: "net.py:Net"}', "")
    write({"study/probes.py": probes, "study/recipe.yaml": recipe, knob: "K = 1"})
    assert run(tmp_path) == ({1}, False) and run(tmp_path) == ({1}, True)
    write({knob: "K = 2"})
    assert run(tmp_path) == ({2}, False)


def test_a_module_that_the_notebook_imported_before_its_edit_is_read_anew(tmp_path, write):
    write({"study/net.py": net("from knob import K"), "library/knob.py": "K = 1"})
    assert __import__("knob").K == 1
    write({"library/knob.py": "K = 2"})
    assert run(tmp_path) == ({2}, False)


def test_a_plugin_class_that_holds_an_older_helper_stores_nothing(tmp_path, write):
    probes = "from knob import K\n" + PROBES.replace("cell.model(cell.examples).mean()", "K")
    write({"library/own_probes.py": probes, "library/knob.py": "K = 1"})
    recipe = {"stages": {"read": {"probes": [__import__("own_probes").Output]}}, "analyses": []}
    write({"library/knob.py": "K = 2"})
    with pytest.warns(UserWarning, match='older version of "knob"'):
        pk.run(recipe, tmp_path / "out")
    assert not list((tmp_path / "out").glob("work/records/*"))


@pytest.mark.parametrize("workers", [1, slow(2)])
def test_a_file_saved_in_mid_run_changes_no_cell(tmp_path, write, workers):
    """The model itself saves it, before any process has imported it."""
    saves = f"open({str(tmp_path / 'library/knob.py')!r}, 'w').write('K = 9')"
    source = net(call=f"{saves}; from knob import K")
    write({"study/net.py": source, "library/knob.py": "K = 1"})
    assert run(tmp_path, set={"seeds": [0, 1, 2]}, workers=workers) == ({1}, False)
    assert run(tmp_path, set={"seeds": [0, 1, 2]}) == ({9}, False)


def test_two_arms_may_have_files_of_one_name(tmp_path, write):
    for version in (1, 2):
        folder = f"study/v{version}"
        write(
            {f"{folder}/net.py": net("from knob import K"), f"{folder}/knob.py": f"K = {version}"}
        )
    sweep = {"sweep": ["v1/net.py:Net", "v2/net.py:Net"]}
    assert run(tmp_path, set={"model.factory": sweep, "seeds": [0, 1]})[0] == {1, 2}


def test_an_import_that_no_key_can_cover_is_refused(tmp_path, write):
    source = net(value="importlib.import_module('kn' + 'ob').K")
    write({"study/net.py": source, "library/knob.py": "K = 1"})
    with pytest.warns(UserWarning, match="cells failed.*knob.py was imported in mid-run"):
        pk.run(tmp_path / "study/recipe.yaml", trust_code=True)


def test_a_script_that_nothing_imports_discards_no_work(tmp_path, write):
    write({"study/net.py": net("from parts.outer import K"), "study/parts/__init__.py": ""})
    write({"study/parts/outer.py": "from .knob import K", "study/parts/knob.py": "K = 1"})
    assert run(tmp_path) == ({1}, False)
    write({"study/plot.py": "", "study/parts/plot.py": "import runpy", "study/tools/plot.py": ""})
    assert run(tmp_path) == ({1}, True)
    write({"study/parts/knob.py": "K = 2"})
    assert run(tmp_path) == ({2}, False)


@pytest.mark.parametrize(
    ("given", "file"),
    [
        ("w", "w/deep/k.txt"),
        slow("w/k.txt", "w/k.txt"),
        slow("w/*.txt", "w/k.txt"),
        slow("k", "study/k"),
    ],
)
def test_a_file_named_at_any_depth_of_the_arguments_is_in_the_key(
    tmp_path, write, monkeypatch, given, file
):
    monkeypatch.chdir(tmp_path)
    source = net(build=f"self.k = int(open({file!r}).read())", value="self.k")
    write({"study/net.py": source.replace("__init__(self)", "__init__(self, a)"), file: "1"})
    changes = {"model.arguments": {"a": {"b": [given, "/", "a text " * 99]}}}
    assert run(tmp_path, set=changes) == ({1}, False) and run(tmp_path, set=changes) == ({1}, True)
    write({file: "2"})
    assert run(tmp_path, set=changes) == ({2}, False)


def test_a_file_of_the_arguments_that_changes_in_mid_run_is_refused(tmp_path, write):
    saves = "open(self.file, 'w').write('9')"
    source = net(build="self.file, self.k = a, int(open(a).read())", call=saves, value="self.k")
    write({"study/net.py": source.replace("__init__(self)", "__init__(self, a)"), "k.txt": "1"})
    changes = {"model.arguments": {"a": str(tmp_path / "k.txt")}, "seeds": [0, 1]}
    with pytest.warns(UserWarning, match="1 of 2 cells failed.* changed during the run"):
        assert run(tmp_path, set=changes) == ({1}, False)


@pytest.mark.parametrize(("top", "reused"), [("def later():\n    import peft", False), ("", True)])
def test_a_librarys_version_is_in_the_key_only_where_it_is_used(tmp_path, write, top, reused):
    sys.path.insert(0, str(tmp_path / "installed"))
    about = "installed/peft-1.dist-info/METADATA"
    write({"study/net.py": net(top, value="1"), about: "Name: peft\nVersion: 1\n"})
    assert run(tmp_path) == ({1}, False) and run(tmp_path) == ({1}, True)
    write({about: "Name: peft\nVersion: 2\n"})
    assert run(tmp_path) == ({1}, reused)
    assert pk.load(tmp_path / "out").run["versions"].get("peft") == (None if reused else "2")


def test_a_file_that_a_plugin_loads_by_its_path_is_noticed(tmp_path, write):
    loads = "import runpy\nK = runpy.run_path(__file__.replace('probes.py', 'knob.py'))['K']\n"
    probes = loads + PROBES.replace("cell.model(cell.examples).mean()", "K")
    recipe = RECIPE.replace('model: {use: python, factory: "net.py:Net"}', "")
    write({"study/probes.py": probes, "study/recipe.yaml": recipe, "study/knob.py": "K = 1"})
    assert run(tmp_path) == ({1}, False)
    write({"study/knob.py": "K = 2"})
    assert run(tmp_path) == ({2}, False)
