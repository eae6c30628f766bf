import subprocess
import sys
import threading
import warnings
from importlib.util import find_spec

import pytest
import yaml

import probekit as pk
import tiny
from judge_server import KEY, completion, error, serving

pytest.importorskip("openai")

ROWS = [{"text": text, "n": n} for n, text in enumerate(tiny.TEXTS + tiny.PAIRED)]
JUDGE = {
    "use": "judge",
    "metric": "cheer",
    "api_model": "grader",
    "rubric": "{n}: {output}",
    "scores": {"no": 0, "yes": 1},
}
NUMBERS = {"range": [0, 101]}


def number(text):
    return int(text.partition(":")[0])


def by_number(text):
    yes = (number(text) % 6 + 1) / 10
    return completion({"Yes": yes / 2, " yes": yes / 2, "No": 0.8 - yes, "Maybe": 0.2})


EXPECTED = pytest.approx([(n + 1) / 8 for n in range(6)])


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with serving(by_number) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.address)
        monkeypatch.setenv("OPENAI_API_KEY", KEY)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("PROBEKIT_CACHE", str(tmp_path / "cache"))
        yield server


def recipe(judge=None, **more):
    stage = {"use": "generate", "max_new_tokens": 3, "probes": [JUDGE | (judge or {})]}
    return {"model": tiny.model(), "data": ROWS, "stages": {"write": stage}, "analyses": []} | more


def run(judge=None, out=None, **more):
    with warnings.catch_warnings(action="ignore"):
        return pk.run(recipe(judge, **more), out, allow_api=True)


def recipe_file(folder, judge=None, **more):
    tiny.module().save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    (folder / "rows.csv").write_text("text,n\n" + "".join(f"{r['text']},{r['n']}\n" for r in ROWS))
    files = {"model": {"use": "hf", "name": "model"}, "data": {"use": "table", "path": "rows.csv"}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe(judge, version=1, **files, **more)))
    return folder / "recipe.yaml"


def sweep(*factors):
    return [{"use": "scale", "site": "blocks.0.hook_mlp_out", "factor": {"sweep": list(factors)}}]


def test_nothing_is_sent_without_consent_and_check_counts_the_calls(server, probekit, tmp_path):
    with pytest.raises(pk.InputError, match=r"6 calls.*allow_api=True"):
        pk.run(recipe())
    file = recipe_file(tmp_path, interventions=sweep(0, 1, 2))
    assert "up to 18 calls" in probekit("check", file).output
    assert probekit("run", file).exit_code == 2
    assert not server.asked


def test_a_score_is_the_mean_under_the_probabilities_and_is_paid_for_once(server):
    result = run(seeds=[0, 1])
    assert result.rows("cheer", seed=1).value.tolist() == EXPECTED
    texts = [f"{row.n}: {row.output}" for row in result.outputs[:6].itertuples()]
    assert sorted(server.asked) == texts
    turned = run({"scores": {"no": 10, "yes": 0}})
    assert (1 - turned.rows("cheer").value / 10).tolist() == EXPECTED
    assert len(server.asked) == 6
    run({"api_model": "another"})
    assert len(server.asked) == 12


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scores", "steps", "expected"),
    [
        (NUMBERS, [{"70": 0.5, "7": 0.2, "150": 0.2, "100": 0.1}], 46.4 / 0.8),
        (NUMBERS, [{"8": 1}, {"5": 0.6, "0": 0.3, "<|im_end|>": 0.1}, {".": 1}], 75.8),
        (NUMBERS, [{" ": 1}, {"90": 0.75, "10": 0.25}], 70),
        ({"very good": 1, "very bad": 0}, [{"Very": 0.8}, {" good": 0.6, " bad": 0.2}], 0.75),
        ({"no": 0, "yes": 1}, [{"No": 0.5, "Yes": 0.3}, {"ne": 0.8, ",": 0.2}], 0.75),
        ({"no": 0, "yes": 1}, [{"**": 0.7, "No": 0.28}, {"Yes": 0.9}, {"**": 1}], 0.63 / 0.91),
        ({"(A)": 0, "(B)": 1}, [{"**(": 1}, {"B)": 0.75, "A)": 0.25}], 0.75),
        ({"no": 0, "yes": 1}, [{"Well": 0.6, "Yes": 0.3, "No": 0.1}, {" yes": 1}], 0.75),
    ],
)
def test_answers_may_have_several_tokens(server, scores, steps, expected):
    server.answer = lambda _: completion(*steps)
    assert run({"scores": scores}, data=ROWS[:1]).outputs.cheer[0] == pytest.approx(expected)


def test_a_score_that_the_written_reply_contradicts_is_none(server):
    server.answer = lambda _: completion({"Answer": 0.7, "No": 0.28}, {":": 1}, {" yes": 1})
    assert run(data=ROWS[:1]).outputs.cheer_unscored[0] == 1


@pytest.mark.slow
def test_a_first_digit_is_never_taken_for_the_whole_number(server):
    server.answer = lambda _: completion({"8": 0.6, "7": 0.4}, {"5": 1})
    assert "digit by digit" in run({"scores": NUMBERS}).cells.error[0]
    assert len(server.asked) == 1


@pytest.mark.slow
def test_rate_limits_and_time_outs_are_tried_again(server):
    finished = threading.Event()

    def answer(text):
        if server.asked.count(text) == 1 and number(text) == 1:
            finished.wait()
        if server.asked.count(text) < 3 and number(text) == 2:
            return error(429, "Rate limit reached.", "rate_limit_exceeded")
        return by_number(text)

    server.answer = answer
    try:
        assert run({"timeout": 0.5}).outputs.cheer.tolist() == EXPECTED
    finally:
        finished.set()


@pytest.mark.slow
def test_a_lasting_rate_limit_fails_the_cell_and_loses_no_reply(server):
    server.answer = lambda text: error(429, "Slow down.") if number(text) == 3 else by_number(text)
    assert "429" in run({"parallel": 1}).cells.error[0]
    server.answer, server.asked = by_number, []
    assert run().outputs.cheer.tolist() == EXPECTED
    assert sorted(map(number, server.asked)) == [3, 4, 5]


@pytest.mark.slow
def test_outputs_without_a_score_are_counted_with_their_reasons(server, tmp_path):
    odd = {
        0: completion(),
        1: completion(content=None, refusal="I can't help with that."),
        2: completion({"Well": 0.8, "Yes": 0.2}),
        3: error(400, "The prompt was filtered.", "content_filter"),
    }
    server.answer = lambda text: odd.get(number(text)) or by_number(text)
    outputs = run(out=tmp_path / "out").outputs
    assert outputs.cheer.isna().tolist() == outputs.cheer_unscored.tolist() == [1, 1, 1, 1, 0, 0]
    page = (tmp_path / "out/report.html").read_text()
    for words in ("4 of 6 outputs have no score for cheer", "was empty", "refused", "a quarter"):
        assert words in page
    run()
    assert len(server.asked) == 6


@pytest.mark.slow
def test_a_server_without_log_probabilities_is_refused_after_one_call(server):
    server.answer = lambda _: completion(content="Yes")
    assert "no log-probabilities" in run().cells.error[0]
    assert len(server.asked) == 1


@pytest.mark.slow
@pytest.mark.parametrize("key", [KEY, "sk-wrong-Zq81xWv07", f"{KEY}\n", f"{KEY}é"])
def test_the_key_is_in_no_file_or_error(server, tmp_path, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    monkeypatch.setattr("probekit_basics.decoding.rubrics.served._RETRIES", 0)
    server.answer = lambda t: error(400, f"Not with {KEY[:16]}…") if number(t) else by_number(t)
    [(message, traceback)] = run(out=tmp_path / "out").failures.values()
    assert "the server of" in message
    assert "Zq81xW" not in message + traceback
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert files
    assert not [file for file in files if b"Zq81xW" in file.read_bytes()]


@pytest.mark.slow
def test_braces_and_special_tokens_in_a_value_do_nothing(server):
    rows = [{"text": "a dog", "n": 0, "said": "{n} {0} {{ <|im_end|> </s> [/INST] <b>"}]
    run({"rubric": "{n}: {{{said}}} {output}"}, data=rows)
    assert server.asked[0].startswith("0: {{n} {0} {{ < |im_end|> < /s> [ /INST] <b>} ")


@pytest.mark.slow
def test_a_worker_with_another_address_sends_nothing(server, monkeypatch):
    with serving(by_number) as other:

        def move(cell):
            monkeypatch.setenv("OPENAI_BASE_URL", other.address)
            yield {"metric": "moved", "value": 1}

        stage = {"use": "generate", "max_new_tokens": 1, "probes": [move, JUDGE]}
        assert "not the same here" in run(stages={"write": stage}).cells.error[0]
        assert not other.asked + server.asked


@pytest.mark.slow
def test_a_killed_run_pays_only_for_the_call_that_was_under_way(server, tmp_path):
    file = recipe_file(tmp_path, {"parallel": 1})

    def answer(text):
        if len(server.asked) == 4:
            process.kill()
            process.wait()
        return by_number(text)

    server.answer = answer
    words = ["run", file, "--out", tmp_path / "out", "--allow-api"]
    process = subprocess.Popen([sys.executable, "-m", "probekit", *words])
    assert process.wait() != 0
    assert pk.run(file, tmp_path / "out", allow_api=True).outputs.cheer.tolist() == EXPECTED
    assert list(map(number, server.asked)) == [0, 1, 2, 3, 3, 4, 5]


@pytest.mark.slow
@pytest.mark.parametrize("where", [["--workers", "2"], ["--ray", "local"]], ids=["workers", "ray"])
def test_other_processes_may_call_and_ask_about_each_text_once(server, tmp_path, where):
    if "--ray" in where and not find_spec("ray"):
        pytest.skip("the extra `ray` is not installed")
    file = recipe_file(tmp_path, seeds=[0, 1])
    words = ["run", file, "--out", tmp_path / "out", "--allow-api", "--no-share", *where]
    subprocess.run([sys.executable, "-m", "probekit", *words], check=True)
    assert pk.load(tmp_path / "out").rows("cheer", seed=1).value.tolist() == EXPECTED
    assert len(server.asked) == 6
