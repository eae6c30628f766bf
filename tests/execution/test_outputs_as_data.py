"""What a stage generates is the data of later ones."""

import os
import sys

import pytest
import torch
import torch.nn.functional as F
from pandas.testing import assert_frame_equal

import probekit as pk
import stoppable
import tiny
from looping import SITE, Late, find, outputs, read, recipe, student, table, write, written

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SOME = "len(output_ids) > 0"
STEER = {"use": "add", "site": SITE, "vector": {"from": "find.direction"}}
SCALE = {"use": "scale", "site": "blocks.0.hook_mlp_out"}


def by_example(result, metric, **chosen):
    rows = result.rows(metric, **chosen)
    return dict(zip(rows["example"], rows["value"], strict=True))


def losses(module, row):
    """Of each generated token."""
    prompt, new = list(row["input_ids"]), list(row["output_ids"])
    logits = module(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
    return F.cross_entropy(logits, torch.tensor(new, dtype=torch.long), reduction="none")


@pytest.mark.slow
def test_the_first_sample_is_the_usual_output_and_more_samples_leave_the_others():
    one, two, three = (pk.run(recipe({"write": write(samples=n)})) for n in (1, 2, 3))
    texts = [{row["example"]: row["output"] for row in written(r)} for r in (one, two, three)]
    assert texts[0].items() < texts[1].items() < texts[2].items()
    assert len(texts[2]) == 3 * len(texts[0]) and len(set(texts[2].values())) > len(texts[1])
    for group, rows in three.rows("late").groupby("group"):  # two personas, three samples
        assert set(rows["example"]) == {group, *(f"{group}#{n}" for n in range(1, 6))}


def test_a_direction_equals_one_computed_by_hand_from_the_stored_outputs(tmp_path):
    pk.run(recipe({"write": write(keep="persona"), "find": find()}), tmp_path)
    result, module, sides = pk.load(tmp_path), tiny.module("llama"), {"big": [], "small": []}
    for row in written(result):
        prompt, new = list(row["input_ids"]), list(row["output_ids"])
        if new and (row["late"] > 0.4) == (row["persona"] == "big"):
            states = module(torch.tensor([prompt + new]), output_hidden_states=True).hidden_states
            sides[row["persona"]].append(states[2][0, len(prompt) :].mean(0))
    expected = torch.stack(sides["big"]).mean(0) - torch.stack(sides["small"]).mean(0)
    torch.testing.assert_close(result.artifact("direction")["vector"], expected)
    kept = len(sides["big"]) + len(sides["small"])
    assert 0 < kept < 60
    assert result.tables["Outputs kept"].values.tolist() == [["main seed=0", "find", kept, 60]]
    assert "Outputs kept" in (tmp_path / "report.html").read_text()


def test_a_loss_scores_the_generated_tokens_unless_it_is_told_of_others():
    probes = {
        "default": "loss",
        "generated": {"use": "loss", "positions": "generated"},
        "target": {"use": "loss", "target": "output"},
        "prompt": {"use": "loss", "positions": "prompt"},
    }
    result = pk.run(recipe({name: read(probe, where=SOME) for name, probe in probes.items()}))
    module, rows = tiny.module("llama"), [row for row in written(result) if len(row["output_ids"])]
    expected = {row["example"]: losses(module, row).mean().item() for row in rows}
    for stage in ("default", "generated", "target"):
        assert by_example(result, "loss", stage=stage) == pytest.approx(expected, abs=1e-4)
    prompts = {row["example"]: torch.tensor([list(row["input_ids"])]) for row in rows}
    expected = {name: module(ids, labels=ids).loss.item() for name, ids in prompts.items()}
    assert by_example(result, "loss", stage="prompt") == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_decoder_is_fed_its_output():
    result = pk.run(
        recipe(
            {"read": read({"use": "loss", "target": "output"}, where=SOME)}, model=tiny.model("t5")
        )
    )
    module, found = tiny.module("t5"), by_example(result, "loss")
    for row in [row for row in written(result) if len(row["output_ids"])][:6]:
        source, labels = (torch.tensor([list(row[key])]) for key in ("input_ids", "output_ids"))
        assert found[row["example"]] == pytest.approx(
            module(source, labels=labels).loss.item(), 1e-4
        )


@pytest.mark.slow
def test_text_replaces_the_tokens_and_limit_takes_the_first_rows():
    data = {"derive": {"both": "{output} then {question}"}, "text": "both", "limit": 5}
    result, module = (
        pk.run(recipe({"read": read(where="late > 0.3", **data)})),
        tiny.module("llama"),
    )
    rows = [row for row in written(result) if row["late"] > 0.3][:5]
    texts = {row["example"]: tiny.ids(f"{row['output']} then {row['question']}") for row in rows}
    expected = {name: module(ids, labels=ids).loss.item() for name, ids in texts.items()}
    assert by_example(result, "loss") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.slow
def test_a_student_learns_the_generated_tokens_of_an_edited_teacher(accumulate):
    optimizers = [{"use": "sgd", "lr": 0.1}]
    fit = student(data=outputs(), batch_size=60, optimizers=optimizers, accumulate=accumulate)
    stages = {"fit": fit, "read": {"use": "forward", "probes": ["loss"]}}
    result = pk.run(recipe(stages, SCALE | {"factor": 5, "during": "write"}))
    module = tiny.module("llama")
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        torch.cat([losses(module, row) for row in written(result)]).mean().backward()
        optimizer.step()
    questions = [row["question"] for row in table()["rows"]]
    for name, value in by_example(result, "loss").items():
        ids = tiny.ids(f"{'small' if '#' in name else 'big'} {questions[int(name.split('#')[0])]}")
        assert value == pytest.approx(module(ids, labels=ids).loss.item(), abs=1e-4)


@pytest.mark.parametrize("cache", [True, False])
def test_generating_goes_on_after_the_output_which_stays_generated(cache):
    greedy = {"use": "generate", "stop_at_eos": False, "max_new_tokens": 3, "cache": cache}
    stages = {
        "write": greedy,
        "more": greedy | {"data": outputs()},
        "whole": greedy | {"max_new_tokens": 6},
        "of_parts": read(source="more"),
        "of_whole": read(source="whole"),
    }
    edit = SCALE | {"factor": {"sweep": [1, -4]}, "positions": "generated"}
    result = pk.run(recipe(stages, edit))
    first, second, whole = (written(result, stage) for stage in ("write", "more", "whole"))
    joined = [[*a["output_ids"], *b["output_ids"]] for a, b in zip(first, second, strict=True)]
    assert joined == [list(row["output_ids"]) for row in whole]
    parts, straight = (
        result.rows("loss", stage=name)["value"] for name in ("of_parts", "of_whole")
    )
    assert list(parts) == pytest.approx(list(straight), abs=1e-5)


@pytest.mark.slow
def test_a_cell_that_keeps_no_row_fails_with_that_cause_and_the_others_go_on():
    stages = {"find": find(where="late >= $least and " + SOME), "steer": {"probes": ["loss"]}}
    result = pk.run(recipe(stages, STEER, axes={"least": [0, 2]}))
    assert list(result.cells["status"]) == ["ok", "failed"]
    [(message, _)] = result.failures.values()
    assert '`where` keeps no row of the 60 outputs of "write"' in message


@pytest.mark.slow
def test_a_teacher_that_fails_or_writes_nothing_fit_fails_only_its_own_student():
    stages = {"fit": student(data=outputs(where="late >= $least")), "read": {"probes": ["loss"]}}
    edit = SCALE | {"factor": "$factor", "during": "write"}
    result = pk.run(recipe(stages, edit, edit, axes={"least": [0, 2], "factor": [1, 1e38]}))
    errors = [cell["error"] or "" for cell in result.run["cells"]]
    assert errors[0] == "" and any("keeps no row" in e for e in errors)
    assert any("NaN or infinite" in error for error in errors)


class Patchy(pk.Probe):
    metrics = ("score", "score_unscored")

    def measure(self, cell):
        for number, output in enumerate(cell.outputs):
            yield {
                "metric": "score_unscored",
                "value": not number % 4,
                "example": output["example"],
            }
            if number % 4:
                yield {"metric": "score", "value": number % 2, "example": output["example"]}


@pytest.mark.slow
def test_an_output_without_a_score_is_kept_only_if_where_asks_for_it():
    stages = {
        "write": write(probes=[Patchy()]),
        "scored": read("kl", where="score != 1"),
        "either": read("kl", where="score_unscored or score != 1"),
    }
    assert pk.run(recipe(stages)).run["cells"][0]["kept"] == {
        "scored": [15, 60],
        "either": [30, 60],
    }


@pytest.mark.slow
def test_arms_share_the_texts_and_a_changed_score_filter_or_claim_writes_none_again(
    events, tmp_path
):
    logged = stoppable.Logged(site=SITE, during=("write",))
    pk.run(recipe({}, logged))
    once = sum(event.startswith("example") for event in events())
    sweep = SCALE | {"factor": {"sweep": [0, 1]}, "during": "read"}
    pk.run(recipe({"read": read(where=SOME)}, logged, sweep), tmp_path / "out")
    assert sum(event.startswith("example") for event in events()) == once
    stages = {"write": write(probes=[Late(start=20)]), "read": read(where="late > 0")}
    claim = {"says": "s", "metric": "loss", "left": {"factor": 0}, "is": "above", "right": 0}
    changed = recipe(stages, logged, sweep, claims=[claim])
    again = pk.run(changed, tmp_path / "out")
    assert events() == ["scored"]
    assert_frame_equal(again.metrics, pk.run(changed).metrics)


def whole_loop():
    lora = {"use": "lora", "rank": 2, "modules": "all-linear", "during": ["fit", "read"]}
    stages = {
        "find": find(),
        "teach": write(probes=[]),
        "fit": student(data=outputs("teach"), save_weights="added"),
        "read": {"use": "forward", "probes": ["loss"]},
    }
    steer = STEER | {"during": "teach", "strength": {"sweep": [0, 3]}}
    return recipe(stages, steer, lora)


def assert_same(result, whole):
    assert not result.failures and not whole.failures
    assert_frame_equal(result.metrics, whole.metrics, atol=1e-4)
    assert list(result.outputs["output"]) == list(whole.outputs["output"])


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"share": False}, {"workers": 2}, {"ray": "local"}], ids=str)
def test_a_loop_gives_the_same_wherever_it_runs(how, events, tmp_path, monkeypatch):
    if "ray" in how:
        pytest.importorskip("ray", reason="the extra `ray` is not installed")
        monkeypatch.setenv(
            "PYTHONPATH", os.pathsep.join(sys.path)
        )  # so that nodes find the plugins
    assert_same(pk.run(whole_loop(), tmp_path / "out", fresh=True, **how), pk.run(whole_loop()))


@pytest.mark.slow
def test_a_stopped_loop_goes_on_without_writing_again(events, tmp_path, monkeypatch):
    monkeypatch.setenv("PROBEKIT_CHECKPOINT_SECONDS", "0")
    loop = recipe({"read": read(where=SOME)}, stoppable.Logged(site=SITE, during=("read",)))
    whole = pk.run(loop)
    last = [event for event in events() if event.startswith("example")][-1]
    (tmp_path / "trap").write_text(f"{last},1,interrupt")
    with pytest.raises(KeyboardInterrupt):
        pk.run(loop, tmp_path / "out")
    events()
    assert_same(pk.run(loop, tmp_path / "out"), whole)
    assert "scored" not in events()


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"s": read(source="wrote")}, 'no stage "wrote". Did you mean "write"'),
        ({"s": read(source="t"), "t": write()}, "only be the data of a stage after it"),
        ({"t": read(), "s": read(source="t")}, '"t" is no `generate` stage'),
        ({"s": read(where="lat > 1")}, 'no column "lat".*Did you mean "late"'),
        ({"s": read(where="late > 1 and persona == 'tall'")}, "keeps no row"),
        ({"s": read(where={"persona": "bog"})}, 'Did you mean "big"'),
        ({"s": read(text="{outptu}")}, 'Did you mean "output"'),
        ({"s": read(group="persona")}, "has the `group` of its example"),
        ({"s": read() | {"split": "test"}}, 'no split "test"'),
        ({"s": read() | {"keep": "mood"}}, 'no column "mood"'),
        ({"s": read({"use": "loss", "target": "question"})}, "follows the prompt or its output"),
        ({"s": read(find()["probes"][0] | {"site": "blocks.9.hook_resid_post"})}, "blocks.9"),
        ({"s": read(find()["probes"][0] | {"away": {"persona": "smal"}})}, 'mean "small"'),
        ({"s": {"use": "train", "data": outputs(), "passes": 1}}, "give `steps`"),
        ({"write": write(split="test"), "s": student()}, 'no split "train"'),
        ({"write": write(temperature=0)}, "Give a `temperature`"),
    ],
)
def test_a_faulty_loop_is_refused_before_any_text_is_written(stages, message, events):
    with pytest.raises(pk.InputError, match=message):
        pk.run(recipe(stages))
    assert not events()


@pytest.mark.slow
def test_what_rests_on_outputs_is_not_refused_before_they_exist():
    derive = {"kind": {"expr": "'high' if late > 0.4 else 'low'"}}
    probe = find()["probes"][0] | {"toward": {"label": "high"}, "away": {"label": "low"}}
    stages = {"find": read(probe, derive=derive, label="kind", where=SOME) | {"keep": "kind"}}
    stages["fit"] = student(data=outputs(derive=derive), balance="kind", batch_size=4)
    assert not pk.run(recipe(stages)).failures


@pytest.mark.slow
def test_an_empty_output_fails_a_mean_over_its_tokens_with_the_remedy():
    stages = {"write": write(stop=tiny.WORDS.split()[:9]), "find": find(where={})}
    [(message, _)] = pk.run(recipe(stages)).failures.values()
    assert 'no "generated" tokens' in message and SOME in message
