"""To a claim, a table's row is the same row however a stage formats it."""

import json

import pytest

import probekit as pk
import tiny
from probekit import kit
from probekit.data.overlap import overlap
from probekit.ground.options import validate
from probekit_basics.data.tables import Table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WORDS = tiny.WORDS.split()
ROWS = [{"q": f"{WORDS[n]} {WORDS[n + 1]}", "a": WORDS[n + 2]} for n in range(12)]
SHOTS = {"derive": {"p": {"shots": 2, "of": "{q} {a} ", "then": "{q}"}}, "text": "p"}
EACH = {"derive": {"k": {"each": WORDS[:8]}}, "text": "{k} {q}"}
LOSS = {"use": "forward", "probes": ["loss"]}
ABOVE = {"says": "It errs", "metric": "loss", "left": {"stage": "read"}, "is": "above", "right": 0}


def load(**options):
    return validate(Table, "table", options).load(tiny.tokenizer(), None)


def table(rows=ROWS, **options):
    return {"use": "table", "rows": rows} | options


def claim(data, stages=None, stated=None, **more):
    recipe = {"model": tiny.model(), "data": data, "stages": (stages or {}) | {"read": LOSS}}
    claims = [ABOVE | {"over": "example"} | (stated or {})]
    return pk.run(recipe | {"claims": claims, "analyses": []} | more).claims.iloc[0]


@pytest.mark.parametrize("formatted", [{"text": "the {q}"}, SHOTS, EACH])
def test_a_row_is_seen_in_any_format_and_no_other_row_is(formatted):
    measured, used = load(rows=ROWS[:8], text="{q} ?"), load(rows=ROWS[5:], **formatted)
    assert overlap(measured.split(), used.split(), None, False) == ["5", "6", "7"]
    divided = load(rows=ROWS, test=4, **formatted)
    assert not overlap(divided.split("test"), divided.split("train"), None, False)


def test_a_row_is_the_same_whichever_outer_members_and_column_names_are_given(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"form": "the", "rows": ROWS}))
    (tmp_path / "a.txt").write_text("a\nb\n")
    nested, lines = {"path": tmp_path / "a.json", "field": "rows"}, {"path": tmp_path / "a.txt"}
    for one, other in (
        (load(**nested, text="q"), load(**nested, text="{form} {q}")),
        (load(**lines, columns="x", text="{x}!"), load(**lines, columns="y", text="{y}?")),
    ):
        assert len(overlap(one.split(), other.split(), None, False)) == len(one.split())


@pytest.mark.slow
@pytest.mark.parametrize("through_outputs", [False, True])
@pytest.mark.parametrize(("split", "verdict"), [({}, "inconclusive"), ({"test": 8}, "supported")])
def test_no_claim_rests_on_rows_trained_on_in_another_format(through_outputs, split, verdict):
    rows = [row | {"group": row["q"]} if split else row for row in ROWS]
    other = table(rows, text="the {q}", **split)
    stages = {"fit": {"use": "train", "steps": 1, "data": other}}
    if through_outputs:
        write = {"use": "generate", "data": other, "split": "train", "samples": 2, "temperature": 1}
        fit = stages["fit"] | {"data": {"use": "outputs", "from": "write"}}
        stages = {"write": write | {"max_new_tokens": 2, "stop_at_eos": False}, "fit": fit}
    assert claim(table(rows, text="q", **split), stages).verdict == verdict


def test_shots_do_not_make_a_repeated_question_another_unit():
    rows = [row | {"n": n} for n, row in enumerate(ROWS[:4] * 3)]
    for text, count in (("p", 4), ("the {p}", 4), ("{n} {p}", 12)):
        assert len(set(kit.units(load(rows=rows, **SHOTS | {"text": text}).split()))) == count


def test_over_example_counts_the_rows_of_one_row_once():
    assert claim(table(ROWS[:2], **EACH)).n == 2


@pytest.mark.slow
def test_one_row_is_one_unit_also_between_two_arms():
    scale = {"use": "scale", "site": "blocks.0.hook_mlp_out", "factor": 3}
    arms = {"plain": {}, "scaled": {"interventions": [scale]}}
    sides = {"left": {"arm": "plain"}, "right": {"arm": "scaled"}}
    assert claim(table(ROWS[:1], **EACH), stated=sides, arms=arms).n == 1
