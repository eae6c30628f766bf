"""The templates of pages. They escape whatever they are given, and spell out its marks of direction."""

from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from probekit.ground.words import undirected


def _as_text(value: object) -> object:
    """`Markup` is left as it is, so data that a script reads back can pass through `|e` unchanged."""
    return value if hasattr(value, "__html__") else undirected(str(value))


TEMPLATES = Environment(
    loader=PackageLoader("probekit.report", ""),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_as_text,
)


def script(*names: str) -> Markup:
    """The files as one script, whose names stay out of the page's."""
    folder = files("probekit.report")
    code = "".join(folder.joinpath(name).read_text(encoding="utf-8") for name in names)
    return Markup('(() => {\n"use strict";\n' + code + "})();")
