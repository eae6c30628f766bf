"""Files that were cut off or left behind, and input that is too large or not printable."""

import os
import subprocess
import sys
import tempfile

import pytest
import torch

import probekit as pk
import small
import tiny
from probekit.stages.checkpoint import Checkpoint, stored_record
from probekit.stages.record import Record

RECIPE = {
    "model": {"use": "hf", "name": "gpt2", "pretrained": False, "config": tiny.CONFIGS["gpt2"]},
    "data": [[1, 2, 3], [4, 5], [6]],
    "stages": {"write": {"use": "generate", "max_new_tokens": 2, "probes": []}},
    "analyses": [],
}


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def drop_last_line(file):
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *(
            (name, halve)
            for name in ("run.json", "outputs.jsonl", "metrics.parquet", "findings.json")
        ),
        ("outputs.jsonl", drop_last_line),
        ("run.json", lambda file: file.write_text("")),
    ],
)
def test_a_cut_off_file_is_named_and_the_next_run_repairs_it(tmp_path, name, damage):
    whole = pk.run(RECIPE, tmp_path).outputs
    damage(tmp_path / name)
    with pytest.raises(pk.InputError, match=f"{name} is missing or damaged"):
        pk.load(tmp_path)
    assert pk.run(RECIPE, tmp_path).run["cells"][0]["reused"]
    assert pk.load(tmp_path).outputs.equals(whole)


def test_another_programs_run_json_is_never_replaced(tmp_path):
    (tmp_path / "run.json").write_text("{mine")
    with pytest.raises(pk.InputError, match="not a result folder"):
        pk.run(RECIPE, tmp_path)
    assert (tmp_path / "run.json").read_text() == "{mine"


def test_cut_off_weights_are_named_and_made_again(tmp_path, events):
    def train():
        return pk.run(small.recipe(), tmp_path / "out", set={"stages.fit.save_weights": True})

    whole = train().weights("main seed=0")["embed.weight"].clone()
    for file in tmp_path.rglob("*.safetensors"):
        halve(file)
    with pytest.raises(pk.InputError, match=r"safetensors is missing or damaged"):
        pk.load(tmp_path / "out").weights("main seed=0")
    assert torch.equal(train().weights("main seed=0")["embed.weight"], whole)


def test_a_cut_off_cache_file_is_made_again_and_a_whole_one_is_not(tmp_path):
    made = []

    def file():
        return pk.Cache(tmp_path).file("a", 0, lambda path: made.append(path.write_text("1234")))

    halve(file())
    assert [file().read_text(), file().read_text(), len(made)] == ["1234", "1234", 2]


KILLED = """
import os, pathlib, sys
from probekit.storage import atomic, temporary_folder
with temporary_folder(), atomic(pathlib.Path(sys.argv[1])) as file:
    file.write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


def test_leftovers_are_cleared_once_their_run_is_dead(tmp_path, monkeypatch, events):
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    command = [sys.executable, "-c", KILLED, tmp_path / "cache/data/a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        pk.run(RECIPE, tmp_path / "out")
        assert len(list(tmp_path.rglob("*unfinished*"))) == 2
        other.kill()
    pk.run(RECIPE, tmp_path / "out")
    assert not list(tmp_path.rglob("*unfinished*"))


@pytest.mark.slow
def test_a_checkpoint_may_hold_more_than_a_safetensors_header_can(tmp_path):
    record = Record([{"metric": "m" * 1000, "value": n} for n in range(110_000)])
    weights = {f"layer.{n}": torch.tensor([n]) for n in range(20_000)}
    Checkpoint(3, record, weights).save(tmp_path / "a")
    assert stored_record(tmp_path / "a") == record
    assert Checkpoint.load(tmp_path / "a").weights == weights


def test_no_character_of_the_data_stops_a_chart(tmp_path):
    odd = [*map(chr, range(32)), "\x7f", "\ufffe", "\uffff", "\ud83d", "]]>", "&#11;", "\\u000b"]
    data = [{"text": tiny.TEXTS[0], "kind": f"a{each}b"} for each in odd if each != "\ud83d"]
    stages = {"read": {"use": "forward", "probes": ["loss"], "keep": ["kind"]}}
    charts = [{"use": "response", "metric": "loss", "x": "kind", "title": "a\x0bb"}]
    charts += [{"use": "heatmap", "metric": "loss", "x": "arm", "y": "kind"}]
    recipe = {"model": tiny.model(), "data": data, "stages": stages, "analyses": charts}
    result = pk.run(recipe | {"arms": {"ar\x01m\\u0002": {}}}, tmp_path)
    assert result.run["problems"] == [] and len(list(tmp_path.glob("figures/*.png"))) == 2
    assert "U+000B" in result.figures["a\x0bb"].svg


def test_aliases_of_a_long_text_are_refused_before_they_are_copied(tmp_path):
    text = f"question: &long {'a' * 500_000}\ndata: [{'*long,' * 50_000}]\nstages: {{}}"
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(pk.InputError, match=r"Aliases expand .* characters"):
        pk.run(tmp_path / "r.yaml")
