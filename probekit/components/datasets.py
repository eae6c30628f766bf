"""Where a recipe's data comes from."""

from typing import Any

from probekit.data.data import Data, as_it_is_now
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
