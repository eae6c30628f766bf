"""How many tokens a pass may take in, and going on with fewer when the device runs out of memory.

Whatever cuts work into passes asks `budget.tokens()`, and tells `budget.note` what it cut. Work that
can be done again from its start goes through `budget.fitting`:

    with runner.budget.limited(stage.batch_tokens):
        rows = runner.budget.fitting(lambda: [read(batch) for batch in model.batches(examples)])
"""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch

from probekit.ground.errors import InputError
from probekit.ground.interrupts import restoring
from probekit.ground.notes import note

BATCH_TOKENS = 4096
LOGITS_A_TOKEN = 8192
"""This many logits take about the memory of one token's activations."""
_NO_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED")
"""How the CPU, MPS and CUDA's libraries say it, which raise a plain `RuntimeError`."""

T = TypeVar("T")


class _Piece(NamedTuple):
    rows: int
    cost: int


class Budget:
    def __init__(self, may_repeat: Callable[[], bool] = lambda: True) -> None:
        self._may_repeat = may_repeat
        self.limit: int | None = None
        """The stage's `batch_tokens`. None outside a stage."""
        self.room: int | None = None
        """What it was lowered to when memory ran out. It lasts as long as the outermost block."""
        self._latest: _Piece | None = None
        self._blocks = 0
        self._retrying = False

    def tokens(self, asked: int | None = None) -> int:
        """The most for one pass now. A caller may ask for fewer than the stage allows."""
        wanted = asked or self.limit or BATCH_TOKENS
        return min(wanted, self.limit or wanted, self.room or wanted)

    def note(self, rows: int, cost: float) -> None:
        """The next piece of work has so many rows, and takes so many of the budget's tokens."""
        self._latest = _Piece(rows, int(cost))

    @restoring
    def limited(self, tokens: int | None = None) -> Iterator[None]:
        """A block with at most `tokens` in a pass, which remembers what did not fit."""
        before = self.limit
        try:
            self._blocks += 1
            self.limit = self.tokens(tokens) if tokens else before
            yield
        finally:
            self._blocks, self.limit = self._blocks - 1, before
            if not self._blocks:
                self.room = self._latest = None

    def fitting(self, work: Callable[[], T], name: str = "A pass") -> T:
        """Call `work`, and again with half the tokens each time that memory runs out.

        Of nested calls only the outermost repeats, since its work may have seen the failed pass.
        """
        if self._retrying:
            return work()
        with self.limited():
            try:
                self._retrying = True
                return self._until_it_fits(work, name)
            finally:
                self._retrying, self._latest = False, None

    def _until_it_fits(self, work: Callable[[], T], name: str) -> T:
        failed = False
        while True:
            try:
                made = work()
            except RuntimeError as error:
                if not is_out_of_memory(error) or not self._may_repeat():
                    raise
                failed, said = True, str(error).partition("\n")[0]
            else:
                if failed:
                    note(
                        "The device ran out of memory, so the work went on in smaller batches. "
                        "A lower `batch_tokens` would avoid the failed passes."
                    )
                return made
            gc.collect()  # only now has the traceback let go of the pass's tensors
            self._lower(name, said)

    def _lower(self, name: str, said: str) -> None:
        latest, self._latest = self._latest, None
        tokens = self.tokens()
        alone = latest and latest.rows == 1 and self.room and self.room < latest.cost
        if not alone and tokens > 1:
            self.room = max(1, min(tokens, latest.cost if latest else tokens) // 2)
            return
        self.room = None  # other cells and probes may need less
        fixes = "load the model in 16 bits or quantized, or use a device with more memory"
        if latest:
            raise InputError(
                f"{name} runs out of memory on a single example, so a lower `batch_tokens` cannot "
                f"help. Shorten the longest examples, read fewer sites or positions, {fixes}. "
                f"({said:.200})"
            )
        raise InputError(
            f"{name} runs out of memory whatever `batch_tokens` is. If it calls the model itself, "
            f"have it loop over `cell.model.batches(examples)`. Otherwise {fixes}. ({said:.200})"
        )


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    """For work that cannot be cut smaller without changing its result. It also decorates."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        said = str(error).partition("\n")[0]
        raise InputError(f"{advice} ({said:.200})") from None


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error)))
