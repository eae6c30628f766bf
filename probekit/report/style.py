"""How charts look: the recipe's `figures`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from probekit.ground.options import Many, Options

FORMATS = "svg", "png", "pdf", "csv"
HUES = (
    *("#2563b0", "#d9631e", "#23865f", "#7d5bb5", "#b8324a", "#8c6239"),
    *("#c2559b", "#1f98ad", "#8f8a12", "#5b6675", "#16356b", "#e0a526"),
)
"""The colours that tell a chart's series apart, in the order in which they are given out."""
_POINTS = {"pt": 1, "in": 72, "cm": 72 / 2.54, "mm": 72 / 25.4}


def _in_points(length: Any) -> Any:
    if isinstance(length, str) and (unit := _POINTS.get(length.strip()[-2:])):
        return unit * float(length.strip()[:-2])
    return length


Length = Annotated[
    float, Field(ge=20, le=4000), BeforeValidator(_in_points, json_schema_input_type=float | str)
]


class Style(Options):
    labels: dict[str, str] = {}
    """Words to show in place of the names of metrics, axes, arms and values."""
    width: Length | None = None
    """In points, or with a unit: `3.25in`, `8cm`, `80mm`. Of the whole figure, or of each panel."""
    height: Length | None = None
    """Given as `width` is."""
    font_size: Annotated[float, Field(ge=4, le=48)] | None = None
    """The size of labels and titles, in points."""
    legend: Literal["right", "top", "bottom", "none"] | None = None
    """Where the legend stands."""

    def under(self, other: "Style") -> "Style":
        """With what `other` states in its place."""
        options = {name: getattr(other, name) or getattr(self, name) for name in Style.model_fields}
        return Style.model_validate(options | {"labels": self.labels | other.labels})


class Styles(Style):
    formats: Many[Literal["svg", "png", "pdf", "csv"]] = ()
    """Further kinds of file for the folder `figures`, which always has SVG and PNG."""
    charts: dict[str, Style] = {}
    """What holds for one chart only, by its title."""

    @classmethod
    def of(cls, run: Mapping[str, Any]) -> "Styles":
        return cls.model_validate(run["recipe"].get("figures") or {})

    def for_chart(self, title: str) -> Style:
        return self.under(self.charts.get(title, Style()))
