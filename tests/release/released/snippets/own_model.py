import torch
import torch.nn.functional as F
from torch import nn

import probekit as pk


class Adder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(13, 16)
        self.hidden = nn.Sequential(nn.Linear(32, 128), nn.GELU())
        self.out = nn.Linear(128, 13)

    def forward(self, pairs):
        return self.out(self.hidden(self.embed(pairs).flatten(1)))


torch.manual_seed(0)
pairs = torch.cartesian_prod(torch.arange(13), torch.arange(13))
sums = pairs.sum(1) % 13

net = Adder()
model = pk.wrap(net)
model.sites(pairs)


optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)


def train(steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(net(pairs), sums)
        loss.backward()
        optimizer.step()
    return round(loss.item(), 4)


early = train(50)
before = net.embed.weight.clone()
with model.intervene(pk.intervention("freeze", parameters="embed")):
    late = train(100)

{
    "loss at 50": early,
    "loss at 150": late,
    "embedding unchanged": torch.equal(before, net.embed.weight),
}


class AdderModel(pk.Architecture):
    def create(self, data):
        return Adder()


def answer_loss(cell, batch):
    logits = cell.model(torch.tensor(batch.column("ids")))
    return F.cross_entropy(logits, torch.tensor(batch.column("label")))


def fit(cell):
    yield {"metric": "loss", "value": answer_loss(cell, cell.examples)}


freeze = {
    "use": "freeze",
    "parameters": {"sweep": ["embed", "hidden"], "as": "frozen"},
    "after_passes": 10,
}
result = pk.run(
    {
        "question": "Which layer must keep learning?",
        "model": AdderModel,
        "data": [
            {"ids": pair, "label": total}
            for pair, total in zip(pairs.tolist(), sums.tolist(), strict=True)
        ],
        "seeds": [0, 1, 2],
        "stages": {
            "fit": {
                "use": "train",
                "passes": 30,
                "objective": answer_loss,
                "optimizers": [{"use": "adamw", "lr": 0.003}],
                "probes": [fit],
            }
        },
        "arms": {"control": {}, "frozen": {"interventions": [freeze]}},
        "claims": [
            {
                "says": "Freezing the hidden layer costs more than freezing the embedding",
                "metric": "loss",
                "left": {"frozen": "hidden"},
                "is": "above",
                "right": {"frozen": "embed"},
            }
        ],
    }
)
result.claims


result
