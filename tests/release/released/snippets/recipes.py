import torch
from sklearn.datasets import load_digits
from torch import nn

import probekit as pk


def net():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


images, labels = load_digits(return_X_y=True)
rows = [{"input": torch.tensor(x / 16), "label": y} for x, y in zip(images, labels)]
fit = {"use": "train", "passes": 4, "objective": "classify", "probes": ["classification"]}
freeze = {"use": "freeze", "parameters": "0", "after_passes": 1}
claim = {
    "metric": "class_loss",
    "left": {"arm": "frozen"},
    "is": "above",
    "right": {"arm": "control"},
}
result = pk.run(
    {
        "model": net,
        "data": {"train": rows[:1500], "test": rows[1500:]},
        "seeds": [0, 1, 2],
        "stages": {"fit": fit | {"save_weights": True}},
        "arms": {"control": {}, "frozen": {"interventions": [freeze]}},
        "claims": [{"says": "Freezing the first layer raises the loss", **claim}],
    },
    out="runs/digits",
)
trained = net()
trained.load_state_dict(result.weights("frozen seed=0"))
