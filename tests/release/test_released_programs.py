"""What the last release documented, run on today's code. `keep_programs.py` makes the folder."""

import runpy
import shutil
import sys
import tomllib
from pathlib import Path

import pytest

import probekit as pk
from places import ROOT
from probekit.components.registry import installed
from release.keep_programs import RELEASED, names_in_use
from release.pages import GUIDES, PAGES, program_of, python_files, whole_recipes

TOO_LARGE_TO_RUN = {"ngram", *(guide.stem for guide in GUIDES)} - {"write-a-plugin"}


def changed_snippets():
    """Those that no page or notebook begins with now. The others are run by the manual's tests."""
    today = [program_of(page) for page in [*PAGES, *(ROOT / "examples").glob("*.ipynb")]]
    for file in sorted(RELEASED.glob("snippets/*.py")):
        if not any(program.startswith(file.read_text()) for program in today):
            yield file


def changed_recipes():
    """Likewise those that no guide has now, with the same Python files beside them."""
    same = set()
    for guide in GUIDES:
        beside = {RELEASED / "recipes" / name: code for name, code in python_files(guide).items()}
        if all(file.exists() and file.read_text() == code for file, code in beside.items()):
            same.update(whole_recipes(guide)[:1])
    return [
        file for file in sorted(RELEASED.glob("recipes/*.yaml")) if file.read_text() not in same
    ]


@pytest.fixture
def reader(probekit, tmp_path, monkeypatch):
    """The command, in a folder with the files that the released manual supposed its reader to have."""
    shutil.copytree(ROOT / "recipes", "recipes")
    shutil.copytree(RELEASED / "recipes", ".", dirs_exist_ok=True)
    sentences = [f"The river froze on day {day} of the winter.\n" for day in range(10)]
    Path("sentences.csv").write_text("sentence\n" + "".join(sentences))
    Path("prompts.csv").write_text("text\nThe river\nBread\n")
    rewrite = '{"prompt": "{} lies in", "subject": "Madrid", "target": "Spain"}'
    Path("facts.json").write_text(f'[{{"relation": "P17", "rewrite": {rewrite}}}]')
    monkeypatch.syspath_prepend(tmp_path)
    return probekit


def test_every_released_plugin_option_key_and_flag_is_still_there():
    today, lost = names_in_use(), []
    for line in (RELEASED / "names.txt").read_text().splitlines():
        if line.startswith("#"):
            continue
        owner, _, names = line.partition(":")
        if owner not in today:
            lost.append(owner)
            continue
        of_its_kind = today[owner.split()[0]] if owner.split()[0] in installed() else set()
        lost += [f"{owner}: {name}" for name in set(names.split()) - today[owner] - of_its_kind]
    assert lost == []


@pytest.mark.slow
@pytest.mark.parametrize("file", list(changed_snippets()), ids=lambda file: file.stem)
def test_a_pages_snippets_run(file, reader):
    exec(compile(file.read_text(), file.name, "exec"), {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.parametrize("file", changed_recipes(), ids=lambda file: file.stem)
def test_a_recipe_runs_or_if_large_is_valid(file, reader):
    if file.stem in TOO_LARGE_TO_RUN:
        ended = reader("check", file.name, "--trust-code")
    else:
        ended = reader("run", file.name, "--trust-code", "--workers", 1)
    assert ended.exit_code == 0, ended.output


@pytest.mark.slow
def test_the_example_script_runs(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["own_tables.py"])
    runpy.run_path(str(RELEASED / "examples" / "own_tables.py"), run_name="__main__")
    assert "mask_high" in capsys.readouterr().out


@pytest.fixture
def example_package(tmp_path, monkeypatch):
    """The example, laid down as pip would."""
    folder = shutil.copytree(RELEASED / "examples" / "topk_plugin", tmp_path / "example")
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    info = folder / "probekit_topk-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(folder)
    installed.cache_clear()
    yield folder
    installed.cache_clear()


@pytest.mark.slow
def test_the_example_package_passes_its_test_and_runs_its_recipe(example_package):
    checks = runpy.run_path(str(example_package / "tests" / "check_top_k.py"))
    checks["test_top_k_passes_the_five_checks"]()
    result = pk.run(example_package / "sparsity.yaml", workers=1)
    shares = result.rows("active_share").groupby("k")["value"].mean()
    assert shares.to_dict() == pytest.approx({k: k / 3072 for k in (12, 48, 192, 768)})
