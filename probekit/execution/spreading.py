"""Dividing a measuring stage among workers: by cells where they are many, and else by batches."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress

from probekit.execution.plan import Plan
from probekit.execution.preflight import Preflight
from probekit.ground.errors import InputError
from probekit.recipe.cell_spec import CellSpec

_CELLS_A_JOB = 512
_CELLS_THAT_EVEN_OUT = 4
_PASSES_WORTH_A_WORKER = 4
_SAMPLE, _USUAL_TOKENS = 32, 64


class Spreading:
    def __init__(
        self, plan: Plan, preflight: Preflight, done: Container[str], workers: int, eager: bool
    ) -> None:
        """With `eager`, the workers are there anyway, so even slight cells are shared out."""
        self._plan, self._preflight, self._done, self._eager = plan, preflight, done, eager
        groups: Counter[str] = Counter()
        for group in plan.groups.values():
            groups.update({stage for key, (_, stage) in group.items() if key not in done})
        self._workers = {stage: -(-workers // count) for stage, count in groups.items()}
        """By stage, for each of its groups. Stages count apart, since one may wait for another."""

    def divide(self, group: Mapping[str, tuple[CellSpec, str]]) -> Iterator[tuple[list[str], int]]:
        """The keys of each job's cells, and into how many parts its batches are divided."""
        keys = [key for key in group if key not in self._done]
        if not keys:
            return
        cells, stage = [group[key][0] for key in keys], group[keys[0]][1]
        workers = self._workers[stage]
        if workers > 1:
            useful = min(workers, int(self._passes(cells, stage) / _PASSES_WORTH_A_WORKER))
            if useful > 1 and self._goes_by_batches(cells, stage, useful):
                yield keys, useful
                return
            if not self._eager:
                workers = max(useful, 1)
        for start in range(0, len(keys), _CELLS_A_JOB * workers):
            block = keys[start : start + _CELLS_A_JOB * workers]
            # In turns, because a cell's cost rises or falls along a sweep, as it does with the layer.
            yield from ((block[turn::workers], 1) for turn in range(min(workers, len(block))))

    def _goes_by_batches(self, cells: Sequence[CellSpec], name: str, workers: int) -> bool:
        """Only if the cells do not come out even, for each part builds all their interventions."""
        uneven = len(cells) % workers > 0 and len(cells) < _CELLS_THAT_EVEN_OUT * workers
        return uneven and cells[0].stages[name].shares_work

    def _passes(self, cells: Sequence[CellSpec], name: str) -> float:
        """About how many full batches the stage passes through the model."""
        spec, stage = cells[0], cells[0].stages[name]
        with suppress(InputError):  # its cells will fail, and say why
            examples = self._plan.resources.cell(spec, name, None).examples
            sample = examples.take(range(0, len(examples), -(-len(examples) // _SAMPLE)))
            model = self._preflight.outline(spec)
            rows = None if model is None or stage.source else model.prompt_ids(sample)
            tokens = sum(map(len, rows)) / len(rows) if rows else _USUAL_TOKENS
            if stage.generates:  # each new token takes a pass
                tokens += _USUAL_TOKENS * _PASSES_WORTH_A_WORKER
            return len(cells) * len(examples) * tokens / stage.batch_tokens
        return 0
