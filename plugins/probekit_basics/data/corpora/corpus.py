"""What all corpora share: the row length, the tokenizer, and the pool of training rows."""

from pathlib import Path
from typing import Annotated, Any

import numpy as np
import tokenizers
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationInfo, field_validator

import probekit as pk
from probekit import kit

__all__ = ["require_size"]


class Corpus(pk.Dataset):
    length: PositiveInt = 64
    """Tokens that the model reads in one row."""
    train_tokens: PositiveInt | None = None
    """The size of the training pool, rounded down to whole rows. A smaller pool is part of a larger
    one, with the same tokenizer and validation rows. Default: all of the training side."""
    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of the corpus that is kept for validation."""
    seed: NonNegativeInt = 0
    """The seed of the division and the shuffle. The recipe's `seeds` do not change the data."""
    tokenizer: Any = None
    """For a model that has none: a Hugging Face name or folder, or a `tokenizer.json`."""

    @field_validator("tokenizer", mode="before")
    @classmethod
    def _local_tokenizer(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        path = kit.beside_recipe(value, info)
        return path if path.exists() or value.endswith(".json") else value

    def choose_tokenizer(self, of_model: Any) -> Any:
        stated = self.tokenizer
        if isinstance(stated, Path) and stated.is_file():
            try:
                stated = tokenizers.Tokenizer.from_file(str(stated))
            except Exception as error:  # the library raises no narrower type
                raise pk.InputError(f"{stated} is not a tokenizer.json: {error}") from error
        elif isinstance(stated, str | Path):
            stated = kit.Pretrained(str(stated)).tokenizer(required=True)
        if of_model is None:
            return stated
        if stated is not None and kit.Codec.of(stated).digest() != kit.Codec.of(of_model).digest():
            raise pk.InputError("The model has another tokenizer. Take `tokenizer` out of `data`.")
        return of_model

    def shuffled(self, rows: int, side: str) -> np.ndarray:
        return np.random.default_rng([self.seed, *side.encode()]).permutation(rows)

    def pools(self, train: kit.TokenRows, validation: kit.TokenRows) -> dict[str, pk.Split]:
        """Both sides shuffled, and the training side cut to `train_tokens`."""
        if not len(train) or not len(validation):
            raise pk.InputError(
                f"The corpus is too small: it gives {len(train)} training and {len(validation)} "
                f"validation rows of {self.length} tokens. Give more text, or a smaller `length`."
            )
        wanted = len(train) if self.train_tokens is None else self.train_tokens // self.length
        if not 0 < wanted <= len(train):
            raise pk.InputError(
                f"train_tokens is {self.train_tokens:,}, and this corpus allows {self.length:,} "
                f"(one row) to {len(train) * self.length:,}. Leave it out to train on all of it."
            )
        return {
            "train": train.take(self.shuffled(len(train), "train")[:wanted]),
            "validation": validation.take(self.shuffled(len(validation), "validation")),
        }


def require_size(options: pk.Options, tokenizer: Any, vocabulary: int) -> None:
    """Refuse a `vocabulary` that was given for a tokenizer which is not going to be trained."""
    size = kit.Codec.of(tokenizer).size
    if "vocabulary" in options.model_fields_set and vocabulary != size:
        raise pk.InputError(
            f"`vocabulary` is {vocabulary:,}, but there is a tokenizer of {size:,} tokens already, "
            "so none is trained. Take `vocabulary` out of `data`."
        )


def windows(tokens: np.ndarray, length: int) -> np.ndarray:
    """A view `[rows, length + 1]` in which each token but the first is a target at most once."""
    if len(tokens) <= length:
        return np.empty((0, length + 1), tokens.dtype)
    return np.lib.stride_tricks.sliding_window_view(tokens, length + 1)[::length]
