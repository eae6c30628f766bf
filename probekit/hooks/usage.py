"""Finding out whether the model uses an edited tensor, by following it through one call.

An edited tensor gets a mark, and so does whatever torch computes from a marked one. If no marked
tensor outlives the call, the model has dropped the edit. A value that escapes into Python or is
written in place counts as used. After a step that the trace cannot see, nothing is concluded.
"""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from probekit.tokens.containers import tensors_in

Marks = frozenset[Hashable]
_READ_NO_VALUES = {"__get__", "__len__", "size", "dim", "numel", "stride", "is_floating_point"}


class Usage(TorchFunctionMode):
    def __init__(self, given: Iterable[Tensor]) -> None:
        """`given` are the tensors that exist before the call, other than parameters."""
        super().__init__()
        self.edited: set[Hashable] = set()
        self.used: set[Hashable] = set()
        self.unclear: set[Hashable] = set()
        self._marks = WeakIdKeyDictionary(dict.fromkeys(given, frozenset()))
        self._paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def marks(self, tensor: Tensor) -> Marks:
        if tensor not in self._marks and not isinstance(tensor, nn.Parameter):
            self.unclear |= self.edited  # made out of sight, perhaps from an edited one
            self._marks[tensor] = frozenset()
        return self._marks.get(tensor, frozenset())

    def mark(self, tensor: Tensor, marks: Marks) -> None:
        self.edited |= marks
        if self._paused:  # its module was called by another edit
            self.used |= marks
        self._marks[tensor] = marks

    def finish(self, output: Any) -> None:
        for tensor in tensors_in(output):
            self.marks(tensor)
        self.used = self.used.union(*self._marks.values())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._paused:
            return result
        given, results = list(tensors_in((args, kwargs))), list(tensors_in(result))
        if not results and getattr(func, "__name__", "") in _READ_NO_VALUES:
            return result
        marks: Marks = frozenset().union(*map(self.marks, given))
        if not results:
            self.used |= marks
        for tensor in results:
            if any(tensor is x for x in given):  # in place, so its views have changed too
                self.used |= marks - self.marks(tensor)
            self._marks[tensor] = marks
        return result
