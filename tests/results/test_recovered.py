import numpy as np
import pytest

import probekit as pk
import tiny

ROWS = [
    {"text": text, "clean": clean, "answer": " cat", "distractor": " dog"}
    for text, clean in zip(tiny.TEXTS, tiny.PAIRED, strict=True)
]


def recipe(data, to="clean"):
    patch = {"use": "patch", "source": "clean", "site": "blocks.$layer.hook_resid_pre"}
    return {
        "model": tiny.model(),
        "data": {"use": "table", "rows": data},
        "axes": {"layer": [0, 2]},
        "stages": {"read": {"use": "forward", "probes": ["logit_diff"]}},
        "arms": {
            "corrupt": {},
            "same": {},
            "clean": {"set": {"data.text": "clean"}},
            "patched": {"interventions": [patch | {"positions": 1}]},
        },
        "recovered": {"metric": "logit_diff", "from": "corrupt", "to": to},
        "analyses": [],
    }


def test_the_fraction_is_the_ratio_of_the_mean_effect_to_the_mean_gap():
    result = pk.run(recipe([ROWS[0]] * 30 + ROWS))

    def mean(metric, **where):
        return np.mean(result.rows(metric, **where)["value"])

    low, high = (mean("logit_diff", arm=arm) for arm in ("corrupt", "clean"))
    for layer in (0, 2):
        expected = (mean("logit_diff", layer=layer) - low) / (high - low)
        assert mean("recovered", layer=layer) == pytest.approx(expected)
    assert [mean("recovered", arm=arm) for arm in ("corrupt", "clean")] == pytest.approx([0, 1])


def test_a_gap_near_zero_is_refused_and_the_rows_are_kept():
    with pytest.warns(UserWarning, match="too near zero"):
        result = pk.run(recipe(ROWS, to="same"))
    assert set(result.metrics["metric"]) == {"logit_diff"}
