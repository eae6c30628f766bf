"""The outputs of cells that were generated together, so that a probe can score them in one batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

Outputs = Sequence[Mapping[str, Any]]
Scorer = Callable[[Outputs], Sequence[Any]]

_MOST_OUTPUTS = 1024  # a cell's result is stored only once its scores are there


class Company:
    def __init__(self, cells: Iterable[Outputs]) -> None:
        """Each cell's outputs, in the order in which the cells will ask for their scores."""
        self._cells = list(cells)
        self._places = {id(outputs): place for place, outputs in enumerate(self._cells)}
        self._scores: dict[tuple[object, int], Sequence[Any]] = {}

    def scores(self, key: object, score: Scorer, outputs: Outputs) -> Sequence[Any]:
        """Those of one cell's outputs. The next cells' are computed with them."""
        if (key, id(outputs)) not in self._scores:
            cells, pooled = list[Outputs](), list[Mapping[str, Any]]()
            for cell in self._cells[self._places[id(outputs)] :]:
                if cells and len(pooled) + len(cell) > _MOST_OUTPUTS:
                    break
                cells.append(cell)
                pooled += cell
            found = iter(score(pooled))
            for cell in cells:
                self._scores[key, id(cell)] = [next(found) for _ in cell]
        return self._scores[key, id(outputs)]
