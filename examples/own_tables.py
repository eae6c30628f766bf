"""Is your own n-gram table memorising, and which contexts are to blame?

The model, its table and the training loop are plain PyTorch. probekit only steps in at a pass
boundary. Run: python examples/own_tables.py [TEXT_FILE]
"""

import copy
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import probekit as pk


class TrigramLM(nn.Module):
    def __init__(self, rows=20011, width=32):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.trigrams = nn.Embedding(rows, width)
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, ids):
        x = F.pad(ids, (2, 0), value=256)
        keys = (x[:, :-2] * 257 + x[:, 1:-1]) * 257 + x[:, 2:]
        return self.head(self.embed(ids) + self.trigrams(keys % self.trigrams.num_embeddings))


def loss(net, rows):
    return F.cross_entropy(net(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def train(net, optimizer, rows, passes):
    for batch in rows.split(8) * passes:
        optimizer.zero_grad()
        loss(net, batch).backward()
        optimizer.step()


def main(path):
    torch.manual_seed(0)
    text = torch.tensor(list(path.read_bytes()))
    rows = text.unfold(0, 65, 64)  # [rows, 64 + 1]: the model reads all but a row's last byte
    rows = rows[torch.randperm(len(rows))][:768]
    training, validation = rows.tensor_split([len(rows) * 2 // 3])

    net = TrigramLM()
    groups = [
        {"params": net.trigrams.parameters(), "lr": 0.2},
        {"params": [*net.embed.parameters(), *net.head.parameters()], "lr": 0.01},
    ]
    optimizer = torch.optim.Adam(groups)
    train(net, optimizer, training, passes=1)

    arms = {
        "control": [],
        "table_freeze": [pk.intervention("table_freeze", parameters="trigrams")],
        "backbone_freeze": [pk.intervention("backbone_freeze", parameters="trigrams")],
        "hash_reseed": [pk.intervention("hash_reseed", site="trigrams")],
        "mask_low": [pk.intervention("mask_low", site="trigrams", threshold=8)],
        "mask_high": [pk.intervention("mask_high", site="trigrams", threshold=9)],
    }
    print(f"{'arm':16} {'train':>6} {'val':>6} {'gap':>6}")
    for arm, interventions in arms.items():
        fork, its_optimizer = copy.deepcopy((net, optimizer))
        with pk.wrap(fork).intervene(*interventions, data=training):  # the masks count `data`
            train(fork, its_optimizer, training, passes=2)
            with torch.no_grad():
                seen, unseen = loss(fork, training), loss(fork, validation)
        print(f"{arm:16} {seen:6.2f} {unseen:6.2f} {unseen - seen:6.2f}")


if __name__ == "__main__":
    # By default, a long text that is at hand: the source of torch.nn.functional.
    main(Path(sys.argv[1] if len(sys.argv) > 1 else F.__file__))
