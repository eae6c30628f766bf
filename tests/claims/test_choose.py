"""Claims in whole recipes: `choose`, several seeds, and what `probekit check` can tell."""

import pytest

import probekit as pk
import tiny

WORDS = tiny.WORDS.split()
ROWS = [
    {"text": f"{a} {b} sat", "answer": " cat", "distractor": " dog", "kind": "ab"[n % 2]}
    for n, (a, b) in enumerate(zip(WORDS, reversed(WORDS), strict=True))
]
READ = {"use": "forward", "probes": ["logit_diff", "kl"], "keep": ["kind"]}
SCALE = {"use": "scale", "site": "blocks.$layer.hook_mlp_out", "factor": "$factor"}
CHOOSE = {"over": ["layer", "factor"], "stage": "tune", "best": "highest"}
EDITED = {"arm": "edited", "stage": "test"}


def run(out=None, top=None, **claim):
    recipe = {
        "model": tiny.model(),
        "data": {"validation": ROWS[:10], "test": ROWS[10:]},
        "axes": {"layer": [0, 1, 2], "factor": [-1, 0.5, 3]},
        "stages": {"tune": READ | {"split": "validation"}, "test": READ | {"split": "test"}},
        "arms": {
            "plain": {},
            "edited": {"interventions": [SCALE]},
            "other": {
                "interventions": [SCALE | {"site": "blocks.$layer.hook_attn_out", "factor": 0}]
            },
        },
        "claims": [{"says": "x", "metric": "logit_diff", "is": "above", "right": 0} | claim],
        "analyses": [],
    }
    return pk.run(recipe | (top or {}), out)


def means(result, metric, stage, arm="edited", by=("layer", "factor")):
    return result.rows(metric, arm=arm, stage=stage).groupby(list(by))["value"].mean()


@pytest.mark.parametrize("best", ["highest", "lowest"])
def test_the_choice_is_made_on_one_stage_and_binds_both_sides_on_the_other(best):
    result = run(left=EDITED, right={"arm": "other"}, choose=CHOOSE | {"best": best})
    tuned = means(result, "logit_diff", "tune")
    layer, factor = tuned.idxmax() if best == "highest" else tuned.idxmin()
    other = means(result, "logit_diff", "test", "other", ["layer"])[layer]
    assert result.claims["chosen"][0] == {"layer": layer, "factor": factor}
    assert result.claims["estimate"][0] == pytest.approx(
        means(result, "logit_diff", "test")[layer, factor] - other
    )


def test_only_settings_within_their_limits_are_ranked_by_the_metric_named():
    kl = means(run(top={"claims": []}), "kl", "tune").sort_values()
    choose = CHOOSE | {"metric": "kl", "subject_to": {"kl": {"below": kl.iloc[3:5].mean()}}}
    [claim] = run(left=EDITED, right={"arm": "plain"}, choose=choose).run["claims"]
    assert tuple(claim["chosen"].values()) == kl.index[3] and claim["chosen_among"] == 4
    [claim] = run(left=EDITED, choose=choose | {"subject_to": {"kl": {"below": 0}}}).run["claims"]
    assert claim["verdict"] == "inconclusive" and "No setting meets" in claim["reason"]


def test_a_column_that_right_names_is_not_bound():
    result = run(left=EDITED, right={"arm": "edited", "factor": 0.5}, choose=CHOOSE)
    layer, factor = means(result, "logit_diff", "tune").idxmax()
    tested = means(result, "logit_diff", "test")
    assert result.claims["estimate"][0] == pytest.approx(tested[layer, factor] - tested[layer, 0.5])


def test_the_report_says_what_was_picked_and_what_many_claims_risk(tmp_path, probekit):
    claim = {"says": "x", "metric": "logit_diff", "is": "above", "right": 0}
    claims = [claim | {"left": EDITED, "choose": CHOOSE}] * 10
    plain = run(tmp_path / "a", {"claims": claims})
    layer, factor = means(plain, "logit_diff", "tune").idxmax()
    for shown in ((tmp_path / "a/report.html").read_text(), probekit("report", "a").output):
        assert f"layer {layer:g}, factor {factor:g}, which has the highest" in shown
        assert "expect up to 0.5 false ones" in shown
    corrected = run(tmp_path / "b", {"claims": claims, "correction": "holm"})
    assert corrected.claims["low"][0] < plain.claims["low"][0]
    assert "false ones" not in (tmp_path / "b/report.html").read_text()


ONE = {"arm": "edited", "layer": 0, "factor": 3}


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"left": EDITED | {"stage": "tune"}, "choose": CHOOSE}, "both choose and judge"),
        ({"left": {"arm": "edited"}, "choose": CHOOSE}, "must name the `stage`"),
        (
            {
                "left": EDITED,
                "choose": CHOOSE,
                "top": {"data": {"validation": ROWS, "test": ROWS[3:]}},
            },
            "same examples",
        ),
        ({"left": EDITED, "choose": CHOOSE | {"over": "layer"}}, "differ in factor"),
        ({"left": EDITED, "choose": CHOOSE | {"stage": "tun"}}, 'no stage "tun"'),
        ({"left": EDITED, "choose": CHOOSE | {"subject_to": {"lk": {"below": 1}}}}, '"lk"'),
        ({"left": EDITED | {"arm": "other"}, "choose": CHOOSE}, 'axis "factor" to choose'),
        ({"left": EDITED}, "differ in layer, factor"),
        ({"left": ONE}, "differ in stage"),
        ({"left": ONE | EDITED, "over": "group"}, "no column `group`"),
        ({"left": ONE | EDITED | {"kind": "c"}}, "No example has kind: c"),
        ({"left": EDITED | {"arm": "plain"}, "over": "layer"}, 'axis "layer"'),
    ],
)
def test_a_claim_that_cannot_fit_is_refused_before_any_work(tmp_path, claim, message):
    with pytest.raises(pk.InputError, match=message):
        run(tmp_path / "out", **claim)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("over", [None, "example"])
def test_a_forward_recipe_with_several_seeds_is_judged_over_examples_and_seeds(over):
    noise = {"use": "noise", "site": "hook_embed", "std": 0.1}
    top = {
        "seeds": [0, 1, 2],
        "axes": {},
        "arms": {"plain": {}, "edited": {"interventions": [noise]}},
    }
    result = run(top=top, left=EDITED, right={"arm": "plain", "stage": "test"}, over=over)
    [claim], rows = result.run["claims"], result.rows("logit_diff", stage="test")
    by_arm = rows.groupby("arm")["value"].mean()
    assert claim["estimate"] == pytest.approx(by_arm["edited"] - by_arm["plain"])
    assert (claim["over"], claim["n"], claim["crossed"]) == ("example", 10, ["seed", 3])


def test_too_few_units_is_a_warning_of_check(probekit, tmp_path):
    (tmp_path / "r.yaml").write_text("""
model: {use: hf, name: gpt2, pretrained: false, config: {n_layer: 1, n_embd: 12}}
data: {train: [[1, 2, 3]], test: [[3, 2, 1], [2, 2, 1]]}
stages: {fit: {use: train, steps: 1, probes: [loss]}}
claims: [{says: It learns, metric: loss, is: below, right: 1}]
""")
    checked = probekit("check", "r.yaml")
    assert checked.exit_code == 0 and "has only one seed" in checked.output
    assert "only one" not in probekit("check", "r.yaml", "--set", "seeds=[0, 1]").output


def test_an_arm_without_the_axis_can_be_chosen():
    choose = CHOOSE | {"over": ["arm", "layer", "factor"], "metric": "kl", "best": "lowest"}
    chosen = run(left={"stage": "test"}, choose=choose).claims["chosen"][0]
    assert chosen == {"arm": "plain", "layer": None, "factor": None}


def test_stages_that_share_a_group_are_refused():
    rows = [row | {"group": row["kind"]} for row in ROWS]
    with pytest.raises(pk.InputError, match='the group "a"'):
        run(top={"data": {"validation": rows[:10], "test": rows[10:]}}, left=EDITED, choose=CHOOSE)
