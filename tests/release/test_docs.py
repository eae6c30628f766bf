"""The manual's snippets and commands, run as they are written."""

import re
import shlex
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from places import ROOT
from probekit.cli import run
from release.pages import GUIDES, PAGES, blocks, lay_out, python_files, whole_recipes


def shipped_recipe(page):
    said = re.search(r"the\s+shipped\s+recipe\s+`(\w+)`", page.read_text())
    return said and ROOT / "recipes" / f"{said[1]}.yaml"


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.stem
    )


@pytest.fixture
def reader(page, probekit, tmp_path, monkeypatch):
    """The command, in a folder that holds only what is shipped and what the page says to save."""
    lay_out(page)
    monkeypatch.syspath_prepend(tmp_path)
    return probekit


def commands(page):
    for line in "\n".join(blocks(page, "bash")).replace("\\\n", " ").splitlines():
        words = shlex.split(line.partition(" > ")[0], comments=True)
        if words:
            yield words


def anchors(page):
    """As GitHub makes them. A heading that comes again gets a number."""
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ (.+)", prose):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


@pytest.mark.slow
@pages_with("python")
def test_python_snippets_run_in_order(page, reader):
    names = {"__name__": "__main__"}
    for snippet in blocks(page, "python"):
        exec(compile(snippet, page.name, "exec"), names)


@pytest.mark.slow
@pages_with("bash")
def test_commands_work(page, reader):
    """A run is only checked here. Each recipe has a test that runs it."""
    for program, *words in commands(page):
        if program != "probekit":
            continue
        if words[0] == "run":
            given = run.make_context("run", words[1:]).params
            words = ["check", given["recipe"], *(f"--set={change}" for change in given["changes"])]
            if given["trust_code"]:
                words.append("--trust-code")
        ended = reader(*words)
        assert ended.exit_code == 0, f"{words}\n{ended.output}"


@pages_with("bash")
def test_the_scripts_and_targets_that_commands_name_exist(page):
    for program, *words in commands(page):
        if program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program == "python":
            assert (ROOT / words[0]).is_file()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "recipe"),
    [
        pytest.param(page, recipe, id=page.stem)
        for page in PAGES
        if page not in GUIDES  # theirs are run, in test_guides.py
        for recipe in whole_recipes(page)
    ],
)
def test_whole_recipes_are_valid(page, recipe, reader):
    Path("recipe.yaml").write_text(recipe)
    ended = reader("check", "recipe.yaml", *(["--trust-code"] if python_files(page) else []))
    assert ended.exit_code == 0, ended.output


@pytest.mark.parametrize("page", [p for p in GUIDES if shipped_recipe(p)], ids=lambda p: p.stem)
def test_a_guide_shows_the_shipped_recipe_that_it_names(page):
    """Its picture is from that recipe, so it may leave out only claims, charts and the data's note."""
    shown = YAML(typ="safe").load(whole_recipes(page)[0])
    text = shipped_recipe(page).read_text().replace("path: data/", "path: recipes/data/")
    shipped = YAML(typ="safe").load(text)
    for recipe in (shown, shipped):
        recipe["data"].pop("note", None)
    for key in ("claims", "analyses"):
        offered = shipped.pop(key)
        assert [entry for entry in shown.pop(key) if entry not in offered] == []
    assert shown == shipped


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    broken = []
    for link in set(re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_reference_is_what_the_options_say(probekit):
    assert probekit("plugins", "--markdown").output == (ROOT / "docs" / "reference.md").read_text()


def test_the_reference_has_every_plugin():
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    headings = re.findall(
        r"^### `(\w+)`", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE
    )
    assert sorted(headings) == sorted(
        ["train", "forward", "generate", *(n for g in groups.values() for n in g)]
    )


def test_the_floors_that_are_tested_are_those_that_an_install_allows():
    allowed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = dict(re.findall(r"([\w.-]+)>=([\d.]+)", " ".join(allowed)))
    for name, version in re.findall(r"(?m)^([\w.-]+)==(.+)", (ROOT / "floors.txt").read_text()):
        assert re.fullmatch(rf"{floors[name]}(\.0)*", version), name


def test_the_files_that_the_architecture_page_names_exist_and_it_names_every_layer():
    text = (ROOT / "docs/architecture.md").read_text()
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", text))
    paths = [
        f"{path.as_posix()}/" if path.is_dir() else path.as_posix()
        for folder in ("probekit", "plugins", "tests", "benchmarks")
        for path in (ROOT / folder, *(ROOT / folder).rglob("*"))
    ]
    assert [name for name in named if not any(path.endswith(f"/{name}") for path in paths)] == []
    layers = [path for path in (ROOT / "probekit").iterdir() if not path.name.startswith("_")]
    missing = {path.name for path in layers} - {name.rstrip("/") for name in named}
    assert missing == {"py.typed"}
