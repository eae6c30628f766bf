"""A site is a named tensor: where in the model it passes, and how its axes are laid out."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

Side = Literal["output", "input", "residual", "softmax"]


@dataclass(frozen=True)
class Site:
    """`side` says which of the module's tensors is meant.

    - `output`, `input`: the first tensor that it returns, or receives.
    - `residual`: its input, which the caller also keeps as a skip connection.
    - `softmax`: the attention pattern that it computes inside.
    """

    name: str
    module: nn.Module
    side: Side = "output"
    stream: str = "main"
    """Whose tokens its positions are: `source` in an encoder that feeds a decoder."""
    head_width: int | None = None
    pattern: bool = False
    keys: str | None = None
    """Whose tokens a pattern attends to, if not those of its own stream."""
    known: bool = False
    """From a site table, so it fires once in a pass and its layout need not be guessed."""

    @property
    def position_axis(self) -> int:
        return 2 if self.pattern else 1

    @property
    def head_axis(self) -> int | None:
        return 1 if self.pattern else 2 if self.head_width else None

    def view(self, x: Tensor) -> Tensor:
        """The tensor as users see it: heads that the model keeps joined get an axis."""
        return x.unflatten(-1, (-1, self.head_width)) if self.head_width and x.ndim == 3 else x
