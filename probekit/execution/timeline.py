"""One cell's model on its way through the stages. Afterwards the model is as it was made."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from probekit.components.probes import Cell
from probekit.execution.bench import Bench
from probekit.hooks.changes import assign
from probekit.models.binding import Bound, bind
from probekit.recipe.setup import Setup
from probekit.stages.checkpoint import Checkpoint
from probekit.stages.weights import Weights


class Timeline:
    def __init__(self, bench: Bench, setup: Setup) -> None:
        self._bench, self.setup = bench, setup
        self._model = bench.model(setup)
        self._bound: dict[str, Bound] = {}
        self._late: dict[object, Bound] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        if self._model is not None:
            self.weights = Weights(self._model)
            self._stack.enter_context(self._removing_added())
            self._stack.callback(self.weights.restore)
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def cell(self, stage: str) -> Cell:
        return self._bench.cell(self.setup, stage, self._model)

    def catch_up(self, stage: str, checkpoints: Mapping[str, Path]) -> None:
        """Reach the end of the last `train` stage before `stage`, with what was built until then."""
        trained = self.setup.trained_before(stage)
        needed = {name for each in (*trained, stage) for name in self.setup.acting(each)}
        for each in self.setup.before(trained[-1]) + trained[-1:] if trained else ():
            self.build(each, needed)
            if each in checkpoints:
                self.weights.load(Checkpoint.load(checkpoints[each]).weights)

    def build(self, stage: str, names: Collection[str]) -> None:
        """Build those of `names` that first act in `stage`."""
        for name in self.setup.interventions:
            if name in names and self.setup.first_stage(name) == stage:
                self._bound[name] = self._bind(self.setup, name, self._bound)

    def bound(self, names: Collection[str]) -> list[Bound]:
        """These interventions in the order written, built now if they were not before."""
        for name in self.setup.interventions:
            if name in names and name not in self._bound:
                self._bound[name] = self._bind(self.setup, name, self._bound)
        return [self._bound[name] for name in self.setup.interventions if name in names]

    def share_weights(self) -> None:
        """From here on the weights stay as they are, so `model.remember` may keep its answers."""
        if self._model is not None:
            self._stack.callback(assign(self._model, "_remembered", {}))

    @contextmanager
    def borrowed(self, setup: Setup, stage: str) -> Iterator[list[Bound]]:
        """The interventions of any cell that has come the same way as this one."""
        acting, bound = setup.acting(stage), dict(self._bound)
        with ExitStack() as stack:
            own = False  # the cell has a module that no other has
            for name in (name for name in acting if name not in bound):
                item, first = acting[name], setup.first_stage(name)
                key = (
                    id(item),
                    name,
                    id(setup.stages[first]),
                    id(setup.data),
                    *setup.foundation(name),
                )
                if not own and key in self._late:
                    bound[name] = self._late[key]
                    continue
                if item._builds:
                    stack.enter_context(self._removing_added())
                bound[name] = self._bind(setup, name, bound)
                if bound[name].adds_module:
                    own = True
                    stack.callback(assign(self._model, "_remembered", None))
                if not own:
                    self._late[key] = bound[name]
            yield [bound[name] for name in acting]

    def _bind(self, setup: Setup, name: str, built: Mapping[str, Bound]) -> Bound:
        model, item, stage = self._model, setup.interventions[name], setup.first_stage(name)
        assert model is not None
        with ExitStack() as stack:
            for other in (built[each] for each in setup.foundation(name)):
                if other.adds_module:
                    other.attach(model, stack, stage=stage)
                    stack.callback(assign(model, "_remembered", None))
            return bind(model, item, name, self._bench.cell(setup, stage, model).data, setup.seed)

    @contextmanager
    def _removing_added(self) -> Iterator[None]:
        assert self._model is not None
        added = self._model.added
        before = dict(added.items())
        try:
            yield
        finally:
            added.clear()
            added.update(before)
