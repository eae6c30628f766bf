"""What gets sent to others holds no unnamed column, no inline data, no credential and no home path."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import probekit as pk
import tiny

SECRET, USER = "sk-live-4f9a1c77", "Ann Private"
NET = """
from torch import nn

def net(token, width=8):
    if width == 0:
        raise ValueError(f"{token} was refused for {__file__}") or "hard-coded-key"
    return nn.Sequential(nn.Embedding(8, width), nn.Linear(width, 8))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "home" / USER / "project").mkdir(parents=True)
    monkeypatch.chdir(folder)
    return folder


def sent(folder):
    """All that the folder holds, with the texts that JSON escapes spelt out."""
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    return b"".join(file.read_bytes() for file in files).decode(errors="ignore")


@pytest.mark.filterwarnings("ignore")
def test_free_form_values_paths_and_code_stay_out_of_the_whole_folder(project):
    (project / "net.py").write_text(NET)
    model = {"use": "python", "factory": f"{project}/net.py:net", "arguments": {"token": "$key"}}
    recipe = {"model": model, "data": [{"ids": [1, 2, 3], "email": "ann@example.org"}]}
    recipe["axes"] = {"key": {"first": SECRET}}
    recipe["arms"] = {"a": {}, "b": {"set": {"model.arguments.width": 0}}}
    recipe["stages"] = {"read": {"use": "forward", "probes": ["loss"]}}
    other = {"arms.a.set": {"model.arguments.token": "other-secret"}}
    result = pk.run(recipe, "out", set=other, trust_code=True)
    for private in (SECRET, "other-secret", USER, "ann@example.org", "hard-coded-key"):
        assert private not in sent("out")
    failed = result.run["cells"][1]
    assert failed["error"] == "ValueError: <private> was refused for net.py"
    assert 'File "net.py", line 6, in net' in failed["traceback"]
    assert result.recipe["model"]["factory"] == "net.py:net"
    assert result.recipe["arms"]["b"] == {"set": {"model.arguments.width": 0}}


class Remote(pk.Probe):
    shown_options = ("column",)
    api_key: str
    column: str = ""
    tries: int = 1

    def measure(self, cell):
        yield {"metric": "m", "value": 1}


def test_a_strangers_texts_are_shown_only_if_it_says_so(project):
    probe = {"use": Remote, "api_key": SECRET, "column": "visible", "tries": 3}
    result = pk.run({"data": ["a"], "stages": {"s": {"probes": [probe]}}}, "out")
    assert SECRET not in sent("out")
    for [shown] in (
        part["stages"]["s"]["probes"] for part in (result.recipe, result.run["settings"]["main"])
    ):
        assert (shown["column"], shown["tries"]) == ("visible", 3)


def test_models_in_folders_elsewhere_go_by_their_last_names(project):
    folders = [str(project.parent / "models" / name) for name in ("small", "large")]
    for folder in folders:
        tiny.module().save_pretrained(folder)
    rows = [{"ids": [5, 6, n], "label": n % 2} for n in range(5, 11)]
    find = {"use": "direction", "site": "hook_embed", "toward": {"label": 0}, "away": {"label": 1}}
    recipe = {"model": {"use": "hf", "name": {"sweep": folders}}, "data": rows}
    recipe["stages"] = {"read": {"probes": ["loss", find]}}
    recipe["claims"] = [
        {"says": "x", "metric": "loss", "left": {"name": folders[0]}, "is": "above", "right": 0}
    ]
    result = pk.run(recipe, "out")
    assert USER not in sent("out")
    assert result.artifact("direction", name=folders[1]).about["model"] == "large"
    ids = torch.tensor([row["ids"] for row in rows])
    expected = tiny.module()(ids, labels=ids).loss.item()
    assert result.claims["estimate"][0] == pytest.approx(expected, rel=1e-4)


def test_the_viewer_shows_the_columns_that_the_recipe_names(project):
    row = {
        "text": "the cat",
        "reference": "wanted",
        "topic": "kept-topic",
        "email": "ann@example.org",
    }
    stages = {"write": {"use": "generate", "max_new_tokens": 2, "keep": "topic"}}
    result = pk.run({"model": tiny.model(), "data": [row], "stages": stages}, "out")
    page = Path("out/report.html").read_text()
    assert "kept-topic" in page and "wanted" in page
    assert "ann@example.org" not in page + Path("out/run.json").read_text()
    assert result.outputs["email"][0] == "ann@example.org"


def test_what_may_be_shown_of_a_shipped_recipe_is_all_of_it():
    from probekit.recipe.parsing import shipped
    from probekit.recipe.recipe import load_recipe
    from probekit.recipe.tree import to_python

    names = "steering language_direction causal_tracing cache_swap mask_low fold_microscope"
    for name in names.split():
        recipe = load_recipe(shipped()[name])
        written = to_python(recipe.tree)
        assert recipe.disclosure.recipe(written, recipe.axes) == written


def test_a_page_rebuilt_from_an_older_folder_withholds_too_and_dates_its_verdicts(
    project, probekit
):
    shutil.copytree(Path(__file__).parents[1] / "release/format_1", folder := project / "old")
    run = json.loads((folder / "run.json").read_text())
    run["recipe"]["model"] = {"use": "python", "factory": f"{Path.home()}/a/net.py:net"}
    run["recipe"]["model"]["arguments"] = {"token": SECRET}
    run["recipe"]["data"] = [{"text": "inline row"}]
    (folder / "run.json").write_text(json.dumps(run))
    said = probekit("report", folder).output
    pk.compare(folder, Path(__file__).parents[1] / "release/format_1").save(project / "both.html")
    page = (folder / "report.html").read_text()
    assert "older method" in page and "older method" in said
    for private in (SECRET, "inline row", f"{Path.home()}/a"):
        assert private not in page + (project / "both.html").read_text()
    assert pk.load(folder).recipe == run["recipe"]


class Leaky(pk.Probe):
    login: dict[str, object]

    def measure(self, cell):
        if cell.seed:
            url, pin, long = self.login.values()
            raise ValueError(f"{url.split('/')[2]} {pin} {long[:20]} {cell.examples[0]}")
        yield {"metric": "m", "value": 1}


class LeakyAnalysis(pk.Analysis):
    key: str

    def analyse(self, result):
        raise ValueError(f"bad key {self.key}")


def test_errors_that_quote_a_part_of_a_secret_or_a_row_show_it_only_in_the_terminal(project):
    login = {"url": "db://bob:swordfish@host/x", "pin": 987654321, "long": "x1" * 150}
    Path("rows.csv").write_text("text,ssn\nhello there,123-45-6789\n")
    recipe = {"data": {"use": "table", "path": "rows.csv"}, "seeds": [0, 1]}
    recipe["stages"] = {"s": {"probes": [{"use": Leaky, "login": login}]}}
    with pytest.warns(UserWarning) as said:
        pk.run(recipe | {"analyses": [{"use": LeakyAnalysis, "key": SECRET}]}, "out")
    for private in ("swordfish", "987654321", "x1x1x1x1", "123-45-6789"):
        assert private not in sent("out") and private in str(said[0].message)
    assert SECRET not in sent("out") and "bad key" in sent("out")
