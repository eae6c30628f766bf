"""The templates of pages. They escape whatever they are given."""

from jinja2 import Environment, PackageLoader, StrictUndefined

TEMPLATES = Environment(
    loader=PackageLoader("probekit.report", ""), autoescape=True, undefined=StrictUndefined
)
