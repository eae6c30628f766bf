"""What a report reads. `pk.Result` has all of it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import pandas as pd


class Reportable(Protocol):
    run: dict[str, Any]
    metrics: "pd.DataFrame"
    folder: Path | None
    failures: dict[str, tuple[str, str]]

    @property
    def outputs(self) -> "pd.DataFrame": ...

    @property
    def cells(self) -> "pd.DataFrame": ...

    @property
    def axes(self) -> list[str]: ...

    @property
    def findings(self) -> list[dict[str, Any]]: ...
