"""Replace the folder `released` by what the manual shows now. Run it at each release:

    cd tests && python -m release.keep_programs

Between releases, change that folder only by an upgrade step of CHANGELOG.md, and mark the place
with a comment that starts with "Upgrade:".
"""

import shutil
from pathlib import Path

import click

from places import ROOT
from probekit import cli
from probekit.authoring.option_list import groups_in, options_of
from probekit.claims.claim import Claim
from probekit.claims.recovered import Recovered
from probekit.components.registry import KINDS, installed, is_shipped, load
from probekit.recipe.cell_plugins import STAGES
from probekit.recipe.recipe import KEYS, Header
from release.pages import pages_of, program_of, python_files, whole_recipes

RELEASED = Path(__file__).with_name("released")


def dotted_options(cls):
    for option in options_of(cls):
        yield option.name
        for group in groups_in(option.hint):
            yield from (f"{option.name}.{name}" for name in dotted_options(group))


def flags(command, words):
    yield words, {flag for option in command.params for flag in option.opts if flag[0] == "-"}
    if isinstance(command, click.Group):
        for name, subcommand in command.commands.items():
            yield from flags(subcommand, f"{words} {name}")


def names_in_use():
    """Each command with its flags, each part of a recipe with its keys, and each plugin with the
    options that it adds to those of its kind."""
    names = dict(flags(cli.main, "probekit"))
    classes = {"recipe": Header, "claims": Claim, "recovered": Recovered, **KINDS}
    classes |= {f"stages {name}": cls for name, cls in STAGES.items()}
    names |= {owner: set(dotted_options(cls)) for owner, cls in classes.items()}
    names["recipe"] |= set(KEYS)
    for kind, points_by_name in installed().items():
        for name, points in points_by_name.items():
            for cls in filter(is_shipped, (load(kind, point) for point in points)):
                names[f"{kind} {name}"] = set(dotted_options(cls)) - names[kind]
    return names


def keep_names(names):
    lines = (" ".join([f"{owner}:", *sorted(names[owner])]) + "\n" for owner in sorted(names))
    (RELEASED / "names.txt").write_text("".join(lines))


def keep_programs(root):
    shutil.rmtree(RELEASED, ignore_errors=True)
    for folder in ("snippets", "recipes"):
        (RELEASED / folder).mkdir(parents=True)
    (RELEASED / "ruff.toml").write_text('exclude = ["*"]  # they stay as they were released\n')
    for page in [*pages_of(root), *(root / "examples").glob("*.ipynb")]:
        if program_of(page):
            (RELEASED / "snippets" / f"{page.stem}.py").write_text(program_of(page))
    for page in pages_of(root):
        for number, recipe in enumerate(whole_recipes(page)):
            name = f"{page.stem}-{number}" if number else page.stem
            (RELEASED / "recipes" / f"{name}.yaml").write_text(recipe)
        for name, code in python_files(page).items():
            (RELEASED / "recipes" / name).write_text(code)
    not_kept = shutil.ignore_patterns("*.ipynb", "__pycache__", ".*")
    shutil.copytree(root / "examples", RELEASED / "examples", ignore=not_kept)
    # pytest would collect the example's test under its own name, without the plugin installed.
    for test in RELEASED.rglob("test_*.py"):
        test.rename(test.with_name(test.name.replace("test_", "check_")))


if __name__ == "__main__":
    keep_programs(ROOT)
    keep_names(names_in_use())
