"""What `probekit new` writes. It never writes over a file."""

import json
import keyword
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from string import Template

from probekit.authoring.schema import recipe_schema
from probekit.components.registry import installed
from probekit.ground.errors import InputError
from probekit.ground.storage import write_text

_TEMPLATES = Path(__file__).with_name("templates")
_SCHEMA = "probekit.schema.json"


def _filled(template: str, **words: str) -> str:
    return Template((_TEMPLATES / f"{template}.txt").read_text("utf-8")).substitute(words)


def _require_free(path: Path) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} is there already. Choose another name.")


def recipe(name: str) -> Iterator[str]:
    path = Path(name if name.endswith((".yaml", ".yml")) else f"{name}.yaml")
    _require_free(path)
    write_text(path, _filled("recipe.yaml", schema=_SCHEMA))
    if not os.path.lexists(path.with_name(_SCHEMA)):
        write_text(path.with_name(_SCHEMA), json.dumps(recipe_schema(), indent=1))
    yield f"Wrote {path}. Beside it, {_SCHEMA} gives editors completion. Next:"
    yield f"  probekit check {path}\n  probekit run {path}"


def plugin(name: str) -> Iterator[str]:
    folder = Path(name)
    use = folder.name.replace("-", "_")
    cls, package = use.title().replace("_", ""), f"probekit_{use}"
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", use) or keyword.iskeyword(cls):
        raise InputError(
            f'A plugin is named in lower-case words, such as soft_clamp, not "{folder.name}".'
        )
    hides_a_package = use == "lab" or find_spec(package)  # probekit-lab is probekit
    if hides_a_package or use in installed()["interventions"]:
        raise InputError(f'The name "{use}" is taken. Choose another.')
    _require_free(folder)
    words = {"use": use, "cls": cls, "package": package, "project": package.replace("_", "-")}
    code = folder / package / "__init__.py"
    write_text(folder / "pyproject.toml", _filled("pyproject.toml", **words))
    write_text(code, _filled("plugin.py", **words))
    write_text(folder / "tests" / f"test_{use}.py", _filled("test_plugin.py", **words))
    yield f"Wrote {folder}: edit {code}. Next:"
    yield f'  pip install -e "{folder.resolve()}[test]"\n  pytest {folder}\n  probekit plugins {use}'
