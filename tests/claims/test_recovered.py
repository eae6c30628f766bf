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
    endings = [f" {word}" for word in tiny.WORDS.split()]
    rows = [ROWS[0] | {key: ROWS[0][key] + end for key in ("text", "clean")} for end in endings]
    result = pk.run(recipe(rows))

    def mean(metric, **where):
        return np.mean(result.rows(metric, **where)["value"])

    low, high = (mean("logit_diff", arm=arm) for arm in ("corrupt", "clean"))
    for layer in (0, 2):
        expected = (mean("logit_diff", layer=layer) - low) / (high - low)
        assert mean("recovered", layer=layer) == pytest.approx(expected)
    assert [mean("recovered", arm=arm) for arm in ("corrupt", "clean")] == pytest.approx([0, 1])


def test_a_gap_near_zero_is_refused_and_the_rows_are_kept(tmp_path):
    with pytest.warns(UserWarning, match="too near zero"):
        result = pk.run(recipe(ROWS, to="same"), tmp_path)
    assert (tmp_path / "report.html").read_text().count("too near zero") == 1
    assert set(result.metrics["metric"]) == {"logit_diff"}


def given(cell):
    """The arm is read from a keyword of the stage: it recovers `share` of each example's gap."""
    for each in cell.examples:
        share = {"low": 0, "high": 1, "part": each["share"]}[cell.inputs["arm"]]
        yield {"metric": "m", "value": each["gap"] * share, "example": each["id"]}


def fractions(rows, claims=(), **more):
    arms = {arm: {"set": {"stages.s.inputs": {"arm": arm}}} for arm in ("low", "high", "part")}
    recipe = {"data": rows, "stages": {"s": {"probes": [given], "keep": "kind"}}, "arms": arms}
    recovered = {"metric": "m", "from": "low", "to": "high", **more}
    return pk.run(recipe | {"recovered": recovered, "claims": list(claims), "analyses": []})


KINDS = [{"text": "", "kind": "a", "gap": 1, "share": 0.1}] * 10
KINDS += [{"text": "", "kind": "b", "gap": 9, "share": 0.9}] * 10


def test_a_kind_of_example_gets_its_own_fraction_or_none():
    claim = {"says": "", "metric": "recovered", "is": "above", "right": 0.5}
    claim["left"] = {"arm": "part", "kind": "a"}
    with pytest.raises(pk.InputError, match="give it `by: kind`"):
        fractions(KINDS, [claim])
    assert fractions(KINDS).rows("recovered")["kind"].isna().all()
    assert fractions(KINDS, [claim], by="kind").claims["estimate"][0] == pytest.approx(0.1 - 0.5)


def test_each_group_counts_once():
    rows = [row | {"group": min(n, 14)} for n, row in enumerate(KINDS)]  # 10 of a, and 5 of b
    found = fractions(rows).rows("recovered", arm="part")["value"]
    assert len(found) == 15 and found.mean() == pytest.approx((1 + 5 * 8.1) / (10 + 5 * 9))
