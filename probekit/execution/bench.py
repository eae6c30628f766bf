"""What one process has loaded: every data set that it was asked for, and the latest model."""

from collections.abc import Mapping
from typing import Any

from probekit.components.options import Component
from probekit.components.probes import Cell
from probekit.components.sources import Dataset, Live
from probekit.data.data import Data
from probekit.digests import digest
from probekit.errors import ProbekitError
from probekit.models.model import Model
from probekit.randomness import seeded
from probekit.recipe.setup import Setup
from probekit.stages.train import Train
from probekit.storage import Cache


class Bench:
    def __init__(self, cache: Cache, expected: Mapping[str, str] | None = None) -> None:
        self.cache = cache
        self.expected = expected or {}
        """In a worker, the digest that each data set had when the run was planned."""
        self.loaded: dict[str, Data] = {}
        self._tokenizers: dict[str, Any] = {}
        self._names: dict[int, tuple[str, Component | None]] = {}
        self._model: tuple[object, Model] | None = None

    def name(self, component: Component | None) -> str:
        """The same for equal options, also in another process."""
        if id(component) not in self._names:
            described = component and [type(component).__qualname__, component._describe()]
            self._names[id(component)] = digest(described), component
        return self._names[id(component)][0]

    def tokenizer(self, setup: Setup) -> Any:
        """The model's own."""
        name = self.name(setup.model)
        if name not in self._tokenizers:
            self._tokenizers[name] = setup.model and setup.model.load_tokenizer()
        return self._tokenizers[name]

    def source(self, setup: Setup, stage: str | None = None) -> Dataset | None:
        """A stage's data set; without a stage, the one that the model is made for."""
        own = [each.data for name, each in setup.stages.items() if stage in (name, None)]
        choices = [setup.data, *own] if stage is None else [*own, setup.data]
        return next((each for each in choices if each is not None), None)

    def data(self, setup: Setup, stage: str | None = None) -> Data:
        source, main = self.source(setup, stage), self.source(setup)
        tokenizer, owner = self.tokenizer(setup), self.name(setup.model)
        if tokenizer is None and source is not main:
            tokenizer, owner = self.data(setup).tokenizer, self.name(main)
        key = self.name(source) + ("" if tokenizer is None else owner)
        if key not in self.loaded:
            with seeded("data"):
                data = Data({}) if source is None else source.load(tokenizer, self.cache)
            if (
                data.tokenizer is None
                and tokenizer is not None
                and not isinstance(setup.model, Live)
            ):
                data = Data(data.splits, tokenizer, data.vocab_size, data.note)
            if key in self.expected and self.expected[key] != data.digest:
                raise ProbekitError("The data changed during the run. Run the command again.")
            self.loaded[key] = data
        return self.loaded[key]

    def model(self, setup: Setup) -> Model | None:
        """As its architecture makes it. Whoever changes it must put it back."""
        if setup.model is None:
            return None
        data = self.data(setup)
        key = self.name(setup.model), id(data), setup.seed
        if self._model is None or self._model[0] != key:
            self._model = None  # let go of the old one first
            with seeded(setup.seed, "model"):
                self._model = key, setup.model.place(data)
        return self._model[1]

    def cell(self, setup: Setup, name: str, model: Model | None) -> Cell:
        stage, data = setup.stages[name], self.data(setup, name)
        known: dict[str, Any] = {"split": stage.split, "objective": setup.objective(name)}
        if isinstance(stage, Train):
            data = stage.view(data)
            known |= {"split": stage.eval_split, "batch_size": stage.batch_size}
        return Cell(model, data, seed=setup.seed, stage=name, inputs=stage.inputs, **known)
