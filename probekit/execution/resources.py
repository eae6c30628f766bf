"""What one process has loaded: every data set that it was asked for, and the latest model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from probekit.components.architectures import Live
from probekit.components.cell import Cell
from probekit.components.datasets import Dataset, FromOutputs
from probekit.data.data import Data
from probekit.execution.feeding import foreseen_data, written_data
from probekit.ground.digests import digest
from probekit.ground.errors import ProbekitError
from probekit.ground.options import Component, components_in, describe, is_importable
from probekit.ground.randomness import seeded
from probekit.ground.storage import Cache
from probekit.model import Model
from probekit.recipe.cell_spec import CellSpec
from probekit.stages.record import Failure, Outcome

MadeBy = Callable[[CellSpec, str], Outcome]
"""Gives what an earlier stage of a cell has made."""


class Resources:
    def __init__(self, cache: Cache, expected: Mapping[str, str] | None = None) -> None:
        self.cache = cache
        self.expected = expected or {}
        """In a worker, the digest that each data set had when the run was planned."""
        self.loaded: dict[str, Data] = {}
        self._tokenizers: dict[str, Any] = {}
        self._names: dict[int, tuple[str, Component | None]] = {}
        self._model: tuple[object, Model] | None = None
        self._by_identity: dict[object, tuple[Data, CellSpec]] = {}
        self._made_by: MadeBy | None = None
        self._written: dict[object, tuple[Data, Outcome]] = {}

    @contextmanager
    def with_outputs(self, made_by: MadeBy) -> Iterator[None]:
        """Outside this block, data that is made of outputs is only foreseen."""
        self._made_by = made_by
        try:
            yield
        finally:
            self._made_by, self._written = None, {}

    def name(self, component: Component | None) -> str:
        """The same for equal options, also in another process."""
        if id(component) not in self._names:
            described = None
            if component is not None:
                described = [*map(_class_name, components_in(component)), describe(component)]
            self._names[id(component)] = digest(described), component
        return self._names[id(component)][0]

    def tokenizer(self, spec: CellSpec) -> Any:
        """The model's own."""
        name = self.name(spec.model)
        if name not in self._tokenizers:
            self._tokenizers[name] = spec.model.load_tokenizer() if spec.model else None
        return self._tokenizers[name]

    def dataset(self, spec: CellSpec, stage: str | None = None) -> Dataset | None:
        """A stage's data set; without a stage, the one that the model is made for."""
        if stage is None:
            choices = [spec.data, *(options.data for options in spec.stages.values())]
            choices = [dataset for dataset in choices if not isinstance(dataset, FromOutputs)]
        else:
            choices = [spec.stages[stage].data, spec.data]
        return next((dataset for dataset in choices if dataset is not None), None)

    def data(self, spec: CellSpec, stage: str | None = None) -> Data:
        parts: Any = id(spec.model), id(spec.data), id(spec.stages), stage  # most cells share them
        if stage and isinstance(dataset := spec.stages[stage].data, FromOutputs):
            if self._made_by:
                return self._outputs(spec, dataset, self._made_by(spec, dataset.stage))
            acting = (item for name in spec.before(stage) for item in spec.acting(name).values())
            parts += tuple(metric for item in acting for metric in item.state_metrics)
        if parts not in self._by_identity:
            self._by_identity[parts] = self._load(spec, stage), spec  # which keeps those identities
        return self._by_identity[parts][0]

    def _outputs(self, spec: CellSpec, dataset: FromOutputs, record: Outcome) -> Data:
        if isinstance(record, Failure):
            raise ProbekitError(record.message)
        if (key := (id(record), self.name(dataset))) not in self._written:
            writing, probes = (
                self.cell(spec, dataset.stage, None),
                spec.stages[dataset.stage].probes,
            )
            tokenizer = self.tokenizer(spec) or writing.data.tokenizer
            with seeded("data"):
                data = written_data(dataset, writing, probes, record, tokenizer)
            self._written[key] = data, record
        return self._written[key][0]

    def _load(self, spec: CellSpec, stage: str | None) -> Data:
        dataset, main = self.dataset(spec, stage), self.dataset(spec)
        if isinstance(dataset, FromOutputs):
            writing = self.cell(spec, dataset.stage, None)
            return foreseen_data(
                dataset, writing, spec, self.tokenizer(spec) or writing.data.tokenizer
            )
        tokenizer, owner = self.tokenizer(spec), self.name(spec.model)
        if tokenizer is None and dataset is not main:
            tokenizer, owner = self.data(spec).tokenizer, self.name(main)
        key = self.name(dataset) + ("" if tokenizer is None else owner)
        if key not in self.loaded:
            with seeded("data"):
                data = Data({}) if dataset is None else dataset.load(tokenizer, self.cache)
            lacks = data.tokenizer is None and tokenizer is not None
            if lacks and not isinstance(spec.model, Live):
                data = Data(data.splits, tokenizer, data.vocab_size, data.note)
            if key in self.expected and self.expected[key] != data.digest:
                raise ProbekitError("The data changed during the run. Run the command again.")
            self.loaded[key] = data
        return self.loaded[key]

    def model(self, spec: CellSpec) -> Model | None:
        """As its architecture makes it. Whoever changes it must put it back."""
        if spec.model is None:
            return None
        data = self.data(spec)
        key = self.name(spec.model), id(data), spec.seed
        if self._model is None or self._model[0] != key:
            self._model = None  # let go of the old one first
            if spec.model.device.startswith("cuda") and torch.cuda.is_available():
                torch.cuda.init()  # until then it has no generators
            with seeded(spec.seed, "model"):
                self._model = key, spec.model.place(data)
        return self._model[1]

    def release_model(self) -> None:
        self._model = None

    def cell(self, spec: CellSpec, name: str, model: Model | None) -> Cell:
        data, objective = self.data(spec, name), spec.objective(name)
        cell = Cell(model, data, seed=spec.seed, stage=name, objective=objective)
        return spec.stages[name].prepare(cell)


def _class_name(component: Component) -> str:
    """A notebook may hold two classes of one name."""
    cls = type(component)
    return f"{cls.__module__ if is_importable(cls) else id(cls)}.{cls.__qualname__}"
