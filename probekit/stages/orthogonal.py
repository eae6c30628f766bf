"""Training a matrix that is kept orthogonal, under any optimizer.

torch's `orthogonal` keeps a sign on the diagonal of a Householder parameter, and reads it as an
integer. The slightest weight decay makes that 0, and with it the whole matrix.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList


def householder_parameters(
    modules: Iterable[nn.Module], stepped: Mapping[Tensor, nn.Parameter]
) -> list[nn.Parameter]:
    """What the optimizers hold for the trained parameters that have such a diagonal."""
    found = []
    for module in modules:
        if isinstance(module, ParametrizationList):
            kind = getattr(getattr(module[0], "orthogonal_map", None), "name", None)
            if kind == "householder" and module.original in stepped:
                found.append(stepped[module.original])
    return found


@contextmanager
def keeping_diagonals(parameters: Sequence[nn.Parameter]) -> Iterator[None]:
    """Afterwards the diagonal of each is as it was."""
    diagonals: list[Tensor] = [p.detach().diagonal(dim1=-2, dim2=-1) for p in parameters]
    before = [diagonal.clone() for diagonal in diagonals]
    yield
    for diagonal, values in zip(diagonals, before, strict=True):
        diagonal.copy_(values)
