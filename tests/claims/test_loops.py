"""The rules of verdicts follow a row through a loop of generating, filtering and fitting."""

import pytest

import probekit as pk
import tiny
from looping import SITE, find, outputs, read, recipe, student, table, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
SOME = "len(output_ids) > 0"
STEER = {"use": "add", "site": SITE, "vector": {"from": "find.direction"}}
USED = "Judge on held-out examples only"


def positive(stage, metric="loss"):
    claim = {"says": stage, "metric": metric, "left": {"stage": stage}, "is": "above", "right": 0}
    return claim | {"over": "example"}


def reasons(stages, *interventions, metric="loss", **more):
    claims = [positive(name, metric) for name in ("seen", "unseen")]
    result = pk.run(recipe(stages, *interventions, claims=claims, **more))
    return [claim["reason"] for claim in result.run["claims"]]


def prompts(**more):
    seen = {"use": "forward", "split": "train", "probes": ["loss"]} | more
    return {"seen": seen, "unseen": seen | {"split": "test"}}


UNGROUPED = table(24, derive={"text": "{question}"})


@pytest.mark.parametrize("text", [{}, {"text": "output"}], ids=str)
def test_a_student_is_not_judged_on_the_prompts_of_its_lessons(text):
    fit = student(data=outputs(where="len(output_ids) > 1", **text))
    seen, unseen = reasons({"fit": fit} | prompts(), data=UNGROUPED)
    assert 'for training in "fit"' in seen and USED not in unseen


def test_new_outputs_are_not_held_out_if_their_prompts_were_fitted_on():
    stages = {"find": find(), "again": write(), "other": write(split="test")}
    stages |= {"seen": read(source="again", where=SOME, text="{output} {output}")}
    stages |= {"unseen": read(source="other", where=SOME)}
    seen, unseen = reasons(stages, STEER | {"during": ["again", "other"]})
    assert "to fit find.direction" in seen and USED not in unseen


def test_what_shaped_the_teacher_counts_against_its_student():
    elsewhere = {"use": "table", "rows": ["tree tree tree home", "park park park home"]}
    stages = {"find": find(), "teach": write(data=elsewhere, split="all")}
    stages |= {"fit": student(data=outputs("teach"))} | prompts()
    seen, unseen = reasons(stages, STEER | {"during": "teach"})
    assert "to fit find.direction" in seen and USED not in unseen


def test_a_saved_direction_remembers_the_prompts_of_its_outputs(tmp_path):
    of_texts = find(text="output")
    del of_texts["probes"][0]["positions"]
    found = pk.run(recipe({"find": of_texts})).artifact("direction")
    found.save(tmp_path / "direction.safetensors")
    steer = STEER | {"vector": {"path": tmp_path / "direction.safetensors"}}
    seen, unseen = reasons(prompts(), steer)
    assert USED in seen and USED not in unseen


def test_samples_of_other_data_with_the_same_ids_are_held_out():
    other = {"use": "table", "rows": [f"tree tree tree tree tree {w}" for w in ("a", "on", "to")]}
    stages = {"fit": student(), "seen": write(), "unseen": write(data=other, split="all")}
    seen, unseen = reasons(stages, metric="late", data=UNGROUPED)
    assert USED in seen and USED not in unseen


def test_the_outputs_of_one_prompt_are_one_unit_whatever_is_fed_and_however_often_it_is_listed():
    data = [{"text": text} for text in [*tiny.TEXTS, *tiny.PAIRED] * 2]
    stages = {"write": write(stop_at_eos=False), "read": read(text="output")}
    claims = [positive("write", "late"), positive("read") | {"over": "group"}]
    result = pk.run(recipe(stages, data=data, claims=claims))
    assert [claim["n"] for claim in result.run["claims"]] == [6, 6]


def test_sides_that_kept_different_outputs_pair_on_the_prompts_that_both_have():
    stages = {"read": read(where="late > 0.5") | {"keep": "persona"}}
    sides = {"left": {"persona": "big"}, "right": {"persona": "small"}}
    claim = {"says": "", "metric": "loss", "is": "above"} | sides
    result = pk.run(recipe(stages, claims=[claim], data=table(24)))
    means = result.rows("loss").pivot_table("value", "group", "persona")
    both, [verdict] = means.dropna(), result.run["claims"]
    assert 5 < len(both) < len(means)
    assert (verdict["over"], verdict["n"]) == ("group", len(both))
    assert verdict["estimate"] == pytest.approx((both["big"] - both["small"]).mean())
    assert f"{len(both)} of {len(means)} groups" in verdict["method"]
