# net.py
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.conv = nn.Conv1d(width, width, kernel_size=3)
        self.mlp = nn.Sequential(nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        past = nn.functional.pad(self.norm(x).mT, (2, 0))  # no token sees a later one
        return x + self.mlp(self.conv(past).mT)


class Net(nn.Module):
    def __init__(self, vocabulary, width=64, depth=4):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids):  # [batch, position] -> [batch, position, vocabulary]
        return self.head(self.layers(self.embed(ids)))
