"""The templates of pages. They escape whatever they are given."""

from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

TEMPLATES = Environment(
    loader=PackageLoader("probekit.report", ""), autoescape=True, undefined=StrictUndefined
)


def script(*names: str) -> Markup:
    """The files as one script, whose names stay out of the page's."""
    folder = files("probekit.report")
    code = "".join(folder.joinpath(name).read_text(encoding="utf-8") for name in names)
    return Markup('(() => {\n"use strict";\n' + code + "})();")
