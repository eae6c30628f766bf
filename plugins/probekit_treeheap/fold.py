"""The TreeHeap encoder: source pieces into slots, and slots folded into a tree."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import probekit as pk
from probekit_treeheap.heap import mlp

SLOTS = 32
NATIVE_SCALE = math.sqrt(0.5)
DEFAULT_DEPTH = 7
PIECES_IN_A_SLOT = {5: 4, 6: 2, 7: 1}
"""By depth."""


def capacity(depth: int) -> int:
    """How many source pieces the tree holds."""
    if depth not in PIECES_IN_A_SLOT:
        raise pk.InputError(f"A TreeHeap's depth is 5, 6 or 7, not {depth!r}.")
    return SLOTS * PIECES_IN_A_SLOT[depth]


def too_long(name: str, pieces: int, depth: int) -> pk.InputError:
    return pk.InputError(
        f"{name} has {pieces} pieces, and at depth {depth} a TreeHeap holds {capacity(depth)}. "
        "Leave out such sentences, or give the model `cut: true` to read only their start."
    )


class Leaves(nn.Module):
    """A residual BiGRU over the source, whose neighbouring states are packed into slots."""

    def __init__(self, vocabulary: int, width: int, cut: bool) -> None:
        super().__init__()
        self.cut = cut
        self.embed = nn.Embedding(vocabulary, width)
        self.gru = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        packs = {str(depth): nn.Linear(n * width, width) for depth, n in PIECES_IN_A_SLOT.items()}
        self.pack = nn.ModuleDict(packs)
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor, mask: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """Leaves `[batch, 32, width]`, zero where empty, and which of them are valid."""
        room = capacity(depth)
        if not self.cut and mask[:, room:].any():
            raise too_long("A source", int(mask.sum(1).max()), depth)
        ids, mask = ids[:, :room], mask[:, :room].bool()
        x = self.embed(ids)
        packed = pack_padded_sequence(x, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.gru(packed)[0], True, total_length=x.shape[1])
        x = F.pad((x + states).where(mask[..., None], 0), (0, 0, 0, room - x.shape[1]))
        slots = rearrange(x, "batch (slot piece) width -> batch slot (piece width)", slot=SLOTS)
        valid = F.pad(mask, (0, room - mask.shape[1]))[:, :: room // SLOTS]
        return self.norm(self.pack[str(depth)](slots)).where(valid[..., None], 0), valid


class Scale(nn.Module):
    """FOLD's s: a constant, or one learned value for each depth."""

    def __init__(self, learned: bool) -> None:
        super().__init__()
        start = torch.full((len(PIECES_IN_A_SLOT),), NATIVE_SCALE)
        self.values = nn.Parameter(start) if learned else nn.Buffer(start, persistent=False)

    def forward(self, depth: int) -> Tensor:
        return self.values[list(PIECES_IN_A_SLOT).index(depth)]


class Merge(nn.Module):
    """The merge of two valid children. It is a module so that it is a site."""

    def forward(self, left: Tensor, right: Tensor, scale: Tensor) -> Tensor:
        return scale * (left + right)


class KUp(nn.Module):
    """The gated correction that is added to a folded parent."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = mlp(3 * width, 2 * width, width)
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, parent: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return self.gate.sigmoid() * self.mlp(torch.cat([parent, left, right], -1)).tanh()


class Encoder(nn.Module):
    def __init__(self, vocabulary: int, width: int, learned_scale: bool, cut: bool) -> None:
        super().__init__()
        self.leaves = Leaves(vocabulary, width, cut)
        self.scale = Scale(learned_scale)
        self.merge = Merge()
        self.kup = KUp(width)

    def forward(self, ids: Tensor, mask: Tensor, depth: int) -> tuple[Tensor, Tensor]:
        """The nodes that the decoder reads, `[batch, 63, width]`, and which of them are valid."""
        fold, valid = self.leaves(ids, mask, depth)
        scale = self.scale(depth)
        reads, valids = [fold], [valid]
        while fold.shape[1] > 1:
            # Slots fill from the left, so a lone child is a left one, and an empty one is zero.
            left, right = fold[:, ::2], fold[:, 1::2]
            both, valid = valid[:, 1::2], valid[:, ::2]
            fold = self.merge(left, right, scale).where(both[..., None], left)
            read = fold + self.kup(fold, reads[0][:, ::2], reads[0][:, 1::2])
            reads.insert(0, read.where(valid[..., None], 0))
            valids.insert(0, valid)
        return torch.cat(reads, 1), torch.cat(valids, 1)
