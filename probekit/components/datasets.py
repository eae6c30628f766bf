"""Where a recipe's data comes from."""

from collections.abc import Collection, Sequence
from typing import Any

from pydantic import Field

from probekit.data.data import Data, as_it_is_now
from probekit.data.splits import Example, Split
from probekit.ground.options import Component
from probekit.ground.storage import Cache


class Dataset(Component):
    """A kind of data. Implement `load`."""

    def load(self, tokenizer: Any, cache: Cache) -> Data:
        """`tokenizer` is the one that the model will use, or None if the data must bring it."""
        raise NotImplementedError(f"{type(self).__name__} must implement load(tokenizer, cache).")


class Inline(Dataset):
    """Examples written in the recipe itself, or handed over from Python."""

    examples: Any

    def load(self, tokenizer: Any, cache: Cache) -> Data:
        return as_it_is_now(self.examples)


class FromOutputs(Dataset):
    """A stage's data that is made of what an earlier stage of the same cell has generated.

    Implement `examples` and `foresee`, in place of `load`. Both must pass on the columns of a row.
    """

    stage: str = Field(alias="from")
    """The `generate` stage that writes the outputs."""

    @property
    def feeds_as_written(self) -> bool:
        """Whether the model is fed the tokens of the prompt and the output, and not a column."""
        return True

    def examples(
        self, rows: Sequence[Example], split: str, metrics: Sequence[str], tokenizer: Any
    ) -> Split:
        """From a row for each output of that split. Of the `metrics`, a row may have None."""
        raise NotImplementedError(f"{type(self).__name__} must implement examples.")

    def foresee(
        self, rows: Sequence[Example], awaited: Collection[str], is_open: bool, tokenizer: Any
    ) -> tuple[Split, set[str]]:
        """For the checks before a run: the examples that may be kept, and the columns that they
        still lack. The rows lack the `awaited` ones, and if `is_open`, metrics of unknown names."""
        raise NotImplementedError(f"{type(self).__name__} must implement foresee.")
