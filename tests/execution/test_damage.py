"""Files that were cut off or left behind, and input that is too large or not printable."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import warnings

import pytest
import torch
from safetensors.torch import load_file

import probekit as pk
import small
import tiny
from probekit import kit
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


class Saves(pk.Probe):
    """An artifact with a tensor and a folder."""

    writes_files = True
    number: int = 1

    def measure(self, cell):
        (folder := cell.new_folder()).joinpath("numbers.txt").write_text(str(self.number) * 8)
        yield pk.Artifact("saved", {"x": torch.tensor([self.number])}, {"a": 1, "b": 2}, folder)
        yield {"metric": "number", "value": self.number}


def saving(number):
    fit = {"use": "train", "steps": number, "batch_size": 4, "save_weights": True}
    return small.recipe(stages={"fit": fit, "s": {"probes": [{"use": Saves, "number": number}]}})


def read_all(folder):
    result = pk.load(folder)
    saved = result.artifact("saved")
    by_path = pk.Artifact.load(folder / "artifacts/s.saved.safetensors")
    bias = result.weights("main seed=0")["mlp.0.bias"].tolist()
    text = (saved.folder / "numbers.txt").read_text()
    return result.rows("number")["value"].item(), saved["x"].item(), by_path["x"].item(), text, bias


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The folder of another run, whose files have the same names."""
    pk.run(saving(2), folder := tmp_path_factory.mktemp("other"))
    return folder


@pytest.mark.parametrize("cut", [False, True], ids=["swapped", "cut"])
@pytest.mark.parametrize(
    "pattern", ["run.json", "metrics.parquet", "checkpoints/*", "artifacts/*", "files/*/*"]
)
def test_a_file_that_the_run_did_not_write_is_refused_and_repaired(
    tmp_path, events, other, pattern, cut
):
    one = tmp_path / "one"
    pk.run(saving(1), one)
    whole, [file] = read_all(one), one.glob(pattern)
    assert whole[:4] == (1, 1, 1, "11111111")
    if cut:
        halve(file)
    else:
        shutil.copyfile(next(other.glob(pattern)), file)
    with pytest.raises(pk.InputError, match=file.name):
        read_all(one)
    with warnings.catch_warnings(action="ignore"):
        pk.run(saving(1), one)
    assert read_all(one) == whole
    if cut:
        assert not (one / "kept").exists() and len(list(one.glob("files/*"))) == 1


def test_a_changed_spreadsheet_or_an_artifact_read_by_its_path_is_named(tmp_path, events):
    pk.run(saving(1), out := tmp_path / "out")
    halve(out / "metrics.csv")
    with pytest.warns(UserWarning, match=r"metrics\.csv"):
        pk.load(out)
    pk.Artifact("saved", {"x": torch.ones(1)}).save(file := out / "artifacts/s.saved.safetensors")
    with pytest.raises(pk.InputError, match="its digest"):
        pk.Artifact.load(file)


def test_stored_work_that_has_changed_is_done_again(tmp_path, events):
    pk.run(saving(1), out := tmp_path / "out")
    whole, [cached] = read_all(out), tmp_path.glob("cache/checkpoints/*")
    for lot in out.glob("work/records/*"):
        lot.write_text(lot.read_text().replace('"value": 1.0', '"value": 7.0'))
    cached.write_bytes(cached.read_bytes()[:-1000] + bytes(1000))
    pk.run(saving(1), out)
    assert read_all(out) == whole and not (out / "kept").exists()
    pk.run(saving(2), tmp_path / "other")
    [others] = set(tmp_path.glob("cache/checkpoints/*")) - {cached}
    shutil.copyfile(others, cached)
    pk.run(saving(1), tmp_path / "third")
    assert read_all(tmp_path / "third") == whole


class Odd(torch.nn.Sequential):
    def __init__(self, buffer=None):
        super().__init__(torch.nn.Embedding(24, 8), torch.nn.Linear(8, 24, bias=False))
        self[1].weight.data = self[0].weight.data
        self.register_buffer("part", self[0].weight.data[2:4])
        self.register_buffer("odd", buffer)


def trained(model, folder):
    fit = {"use": "train", "steps": 1, "batch_size": 16, "save_weights": True}
    fit["optimizers"] = [{"use": "sgd", "lr": 1}]
    return pk.run(small.recipe(model=model, stages={"fit": fit}), folder)


def test_weights_that_share_memory_and_odd_tensors_are_stored_whole(tmp_path):
    model = Odd(torch.tensor([1 + 2j], dtype=torch.complex128).conj())
    weights, tokens = trained(model, tmp_path).weights("main seed=0"), small.rows(16)
    torch.nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:]).backward()
    torch.optim.SGD(model.parameters(), 1).step()
    torch.testing.assert_close(weights, model.state_dict())
    assert load_file(next(tmp_path.glob("checkpoints/*"))).keys() == weights.keys()


def test_a_tensor_that_cannot_be_stored_is_refused_before_the_work(tmp_path):
    with pytest.raises(pk.InputError, match=r'"odd" .*sparse.* cannot be stored'):
        trained(lambda: Odd(torch.eye(2).to_sparse()), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("first", [2**60, -(2**60), 2**63, 2**64])
def test_long_integers_keep_every_digit(tmp_path, first):
    users = [first + 1, first + 2]
    read = {"use": "forward", "probes": ["loss"]}
    data = [{"ids": [1, 2, 3 + n], "user": user} for n, user in enumerate(users)]
    recipe = RECIPE | {"data": data, "stages": {"a": read | {"keep": "user"}, "b": read}}
    for result in (pk.run(recipe, tmp_path), pk.load(tmp_path)):
        assert result.rows("loss", stage="a")["user"].tolist() == users
        assert result.rows("loss", user=users[1])["example"].tolist() == ["1"]
    assert all(str(user) in (tmp_path / "metrics.csv").read_text() for user in users)


def test_half_a_surrogate_pair_costs_no_result(tmp_path):
    odd = "a\ud83db"
    stages = {"write": RECIPE["stages"]["write"] | {"keep": "kind", "probes": ["decode_measures"]}}
    data = [{"ids": [1, 2], "id": odd, "kind": odd}]
    recipe = RECIPE | {"data": data, "stages": stages, "question": odd, "arms": {odd: {}}}
    pk.run(recipe | {"analyses": ["overview"]}, tmp_path)
    assert set(pk.load(tmp_path).metrics["kind"]) == {"a\\ud83db"}
    assert json.loads((tmp_path / "outputs.jsonl").read_text())["example"] == odd


def test_another_programs_run_json_is_never_replaced(tmp_path):
    (tmp_path / "run.json").write_text("{mine")
    with pytest.raises(pk.InputError, match="not a result folder"):
        pk.run(RECIPE, tmp_path)
    assert (tmp_path / "run.json").read_text() == "{mine"


@pytest.mark.filterwarnings("ignore:Moved into kept")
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
        return kit.Cache(tmp_path).file("a", 0, lambda path: made.append(path.write_text("1234")))

    halve(file())
    file().write_text("4321")
    assert [file().read_text(), file().read_text(), len(made)] == ["1234", "1234", 3]


KILLED = """
import os, pathlib, sys
from probekit.ground.storage import atomic, temporary_folder
with temporary_folder(), atomic(pathlib.Path(sys.argv[1])) as file:
    file.write_text("half")
    file.with_name(".tmpOfALibrary").write_text("half")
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
    assert not list(tmp_path.rglob("*unfinished*")) and not list(tmp_path.rglob(".tmp*"))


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
    text = f"question: &long {'a' * 500_000}\ndata: [{'*long,' * 5_000}]\nstages: {{}}"
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(pk.InputError, match=r"Aliases expand .* characters"):
        pk.run(tmp_path / "r.yaml")
