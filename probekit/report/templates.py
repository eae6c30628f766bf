"""The templates of pages. They escape whatever they are given."""

from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

TEMPLATES = Environment(
    loader=PackageLoader("probekit.report", ""), autoescape=True, undefined=StrictUndefined
)


def source(name: str) -> str:
    return files("probekit.report").joinpath(name).read_text(encoding="utf-8")


def script(*names: str) -> Markup:
    """The files as one script, whose names stay out of the page's."""
    return Markup('(() => {\n"use strict";\n' + "".join(map(source, names)) + "})();")
