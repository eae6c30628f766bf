"""One cell of an experiment, as the plugins that measure and train it see it."""

import shutil
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from probekit.components.company import Company, Scorer
from probekit.data.data import Data
from probekit.data.samples import Samples
from probekit.data.splits import Split
from probekit.ground.digests import digest, digest_file
from probekit.ground.errors import InputError
from probekit.ground.randomness import generator
from probekit.model import Model


class HasLoss(Protocol):
    """A `pk.Objective`, as a cell knows one."""

    @property
    def use(self) -> str: ...

    def loss(self, cell: "Cell", batch: Split) -> Tensor: ...


@dataclass(frozen=True)
class Cell:
    """A cell as probes and objectives see it, with its interventions attached.

    It does not say which arm it is, because arms that begin alike share their measurements.
    """

    _model: Model | None
    data: Data
    """The stage's data, with all its splits."""
    split: str | None = None
    """The name of the split that is measured. None stands for the held-out one."""
    seed: int = 0
    stage: str = ""
    """The stage's name in the recipe."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """The stage's keywords for the model: call `cell.model(batch, **cell.inputs)`."""
    step: int | None = None
    """In training, the step that is being taken or was just taken, from 1."""
    last_step: bool = True
    """False in mid-training. A probe can keep its costly rows for the end."""
    loss: float | None = None
    """In training, the loss of that step's batch before the step."""
    batch_size: int = 32
    """How many examples to run at a time: in a `train` stage, its own `batch_size`."""
    objective: HasLoss | None = None
    """That of this `train` stage, or of the latest one."""
    outputs: Sequence[Mapping[str, Any]] = ()
    """In a `generate` stage: for each example its `example`, `output`, `output_ids` and `eos`."""
    generates: bool = False
    """Whether this is a `generate` stage, which `check` can ask before there are outputs."""
    samples: int = 1
    """How many outputs that stage writes for a prompt. `examples` has a row for each."""
    files: Path | None = None
    """Where `new_folder` makes its folders. None in a run without a result folder."""
    _company: Company | None = None

    @property
    def has_model(self) -> bool:
        """False in a recipe that only looks at data."""
        return self._model is not None

    @property
    def model(self) -> Model:
        """The model, with the cell's weights and interventions."""
        if self._model is None:
            raise InputError("This probe needs a `model` in the recipe.")
        return self._model

    @property
    def examples(self) -> Split:
        """What the stage measures: its `split`, by default the held-out one."""
        split = self.data.split(self.split)
        if self.samples == 1:
            return split
        return self.data.remember((split, self.samples), partial(Samples, split, self.samples))

    def new_folder(self) -> Path:
        """An empty one in the result folder, for an artifact's files. The probe sets `writes_files`."""
        if self.files is None:
            raise InputError(
                "This probe writes files, so the run needs a result folder. Give `out`."
            )
        (folder := self.files / uuid.uuid4().hex[:12]).mkdir(parents=True)
        return folder

    def stored_once(self, folder: Path) -> Path:
        """Where a finished `new_folder` lies from now on. Those with equal files become one."""
        contents = _contents(folder)
        shared = folder.with_name(contents[:12])
        try:
            return folder.rename(shared)
        except OSError:  # it is there already
            if _contents(shared) != contents:
                return folder
        shutil.rmtree(folder)
        return shared

    def score_outputs(self, key: object, score: Scorer) -> Sequence[Any]:
        """`score(self.outputs)`, which gives a value for each output by that output alone.

        For each `key` it is called once, on the outputs of all the cells that were generated together.
        """
        if self._company is None:
            return score(self.outputs)
        return self._company.scores(key, score, self.outputs)

    def generator(self, *salt: object) -> torch.Generator:
        """A generator of the seed, the stage and `salt`. Add `cell.step` for new draws each step."""
        return generator(self.seed, self.stage, *salt)


def _contents(folder: Path) -> str:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return digest([[file.relative_to(folder).as_posix(), digest_file(file)] for file in files])
