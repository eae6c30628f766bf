"""The manual's snippets and commands, run as they are written."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from places import ROOT
from probekit.cli import run

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "guides"]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def whole_recipes(page):
    return [block for block in blocks(page, "yaml") if block.startswith("version")]


def python_files(page):
    """The snippets whose first line names a file, as `# net.py` does."""
    named = (re.match(r"# (\w+\.py)\n", snippet) for snippet in blocks(page, "python"))
    return {match[1]: match.string for match in named if match}


def shipped_recipe(page):
    said = re.search(r"the\s+shipped\s+recipe\s+`(\w+)`", page.read_text())
    return said and ROOT / "recipes" / f"{said[1]}.yaml"


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [p for p in PAGES if blocks(p, language)], ids=lambda p: p.stem
    )


@pytest.fixture
def reader(page, probekit, tmp_path, monkeypatch):
    """The command, in a folder with the files that the manual supposes its reader to have."""
    shutil.copytree(ROOT / "recipes", tmp_path / "recipes")
    Path("sentences.csv").write_text("sentence\nIt froze.\nBread rises.\nWe left.\nRain fell.\n")
    Path("facts.json").write_text(f"[{blocks(ROOT / 'docs/data.md', 'json')[0]}]")
    Path("corpus.txt").write_text("".join(page.read_text() for page in PAGES) * 8)
    Path("prompts.csv").write_text("text\nThe river\nBread\n")
    for name, code in python_files(page).items():
        Path(name).write_text(code)
        monkeypatch.syspath_prepend(tmp_path)
    if page in GUIDES:
        Path(f"{page.stem}.yaml").write_text(whole_recipes(page)[0])
    return probekit


@pages_with("python")
def test_python_snippets_run_in_order(page, reader):
    names = {"__name__": "__main__"}
    for snippet in blocks(page, "python"):
        exec(compile(snippet, page.name, "exec"), names)


@pages_with("bash")
def test_commands_work(page, reader):
    """A run is only checked: each recipe has a test that runs it at a small size."""
    for line in "\n".join(blocks(page, "bash")).replace("\\\n", " ").splitlines():
        words = shlex.split(line.partition(" > ")[0], comments=True)
        if words[:1] == ["make"]:
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        elif words[:1] == ["python"]:
            assert (ROOT / words[1]).is_file()
        elif words[:1] == ["probekit"]:
            if words[1] == "run":
                given = run.make_context("run", words[2:]).params
                words = [
                    "",
                    "check",
                    given["recipe"],
                    *(f"--set={each}" for each in given["changes"]),
                    *(word for word in words if word == "--trust-code"),
                ]
            ended = reader(*words[1:])
            assert ended.exit_code == 0, f"{line}\n{ended.output}"


@pytest.mark.parametrize(
    ("page", "recipe"),
    [(page, recipe) for page in PAGES for recipe in whole_recipes(page)],
    ids=lambda each: each.stem if isinstance(each, Path) else each.splitlines()[1][:40],
)
def test_whole_recipes_are_valid(page, recipe, reader):
    Path("recipe.yaml").write_text(recipe)
    ended = reader("check", "recipe.yaml", *(["--trust-code"] if python_files(page) else []))
    assert ended.exit_code == 0, ended.output


@pytest.mark.parametrize("page", [p for p in GUIDES if shipped_recipe(p)], ids=lambda p: p.stem)
def test_a_guide_shows_the_shipped_recipe_that_it_names(page):
    """Its picture is from that recipe, so it may leave out only claims, charts and the data's note."""
    shown = YAML(typ="safe").load(whole_recipes(page)[0])
    shipped = YAML(typ="safe").load(shipped_recipe(page))
    shipped["data"]["path"] = f"recipes/{shipped['data']['path']}"
    for recipe in (shown, shipped):
        recipe["data"].pop("note", None)
    for key in ("claims", "analyses"):
        offered = shipped.pop(key)
        assert [each for each in shown.pop(key) if each not in offered] == []
    assert shown == shipped


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
