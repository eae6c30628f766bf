import pytest
import torch
import torch.nn.functional as F
from torch import nn

import probekit as pk

POINTS = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
LABELS = (POINTS[:, 0] > 0).long()
ROWS = [
    {"input": x, "label": str(int(y)), "side": "ab"[n % 2], "group": n // 4}
    for n, (x, y) in enumerate(zip(POINTS, LABELS, strict=True))
]


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


def recipe(**changes):
    fit = {"use": "train", "passes": 9, "objective": "classify", "probes": "classification"}
    fit["optimizers"] = {"use": "adamw", "lr": 0.1}
    data = {"train": ROWS[:24], "test": ROWS[24:]}
    return {"model": net, "data": data, "stages": {"fit": fit}, "analyses": []} | changes


def test_saved_weights_restore_a_model_with_a_layer_that_never_trained(tmp_path):
    frozen = recipe(seeds=[0, 1], interventions=[{"use": "freeze", "parameters": "0"}])
    result = pk.run(frozen, tmp_path, set={"stages.fit.save_weights": True})
    restored = net().eval()
    restored.load_state_dict(pk.load(tmp_path).weights("main seed=1"))
    logits = restored(POINTS[24:])
    losses = F.cross_entropy(logits, LABELS[24:], reduction="none")
    assert result.rows("class_loss", seed=1)["value"].tolist() == pytest.approx(losses.tolist())
    correct = result.rows("class_correct", seed=1)["value"]
    assert correct.tolist() == (logits.argmax(1) == LABELS[24:]).tolist()
    assert losses.mean() < result.rows("class_loss", seed=1, step=1)["value"].mean()
    assert not result.weights("main seed=0")["0.weight"].equal(restored[0].weight)
    with pytest.raises(pk.InputError, match="needs a result folder"):
        pk.run(frozen, set={"stages.fit.save_weights": True})


def test_rows_get_their_examples_group_and_kept_columns_which_a_claim_can_select():
    claim = {
        "says": "x",
        "metric": "class_loss",
        "left": {"side": "a"},
        "is": "above",
        "right": {"side": "b"},
    }
    with pytest.raises(pk.InputError, match="`keep`"):
        pk.run(recipe(claims=[claim]))
    result = pk.run(recipe(claims=[claim | {"over": "group"}]), set={"stages.fit.keep": "side"})
    rows = result.rows("class_loss")
    assert rows[["side", "group"]].to_numpy().tolist() == [
        [r["side"], str(r["group"])] for r in ROWS[24:]
    ]
    means = rows.groupby("side")["value"].mean()
    assert result.claims["estimate"][0] == pytest.approx(means["a"] - means["b"])


def test_a_split_column_that_nothing_divides_by_is_not_trained_across():
    rows = [row | {"split": "train" if n < 24 else "test"} for n, row in enumerate(ROWS)]
    with pytest.raises(pk.InputError, match="not divided by it"):
        pk.run(recipe(data=rows))
