"""A run into a folder that holds a result."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import probekit as pk
import small

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Level(pk.Probe):
    level: float = 1
    reads: Path | None = None
    named: str | None = None

    def measure(self, cell):
        if self.level == 99:
            raise KeyboardInterrupt
        yield {"metric": "level", "value": 1 / self.level}
        yield pk.Artifact("made", {"x": torch.tensor([self.level])})


def recipe(**options):
    return {"stages": {"s": {"probes": [{"use": Level, **options}]}}, "analyses": []}


def training(**options):
    fit = {"use": "train", "steps": 1, "batch_size": 4, "save_weights": True} | options
    return small.recipe(stages={"fit": fit})


def level(folder):
    result = pk.load(folder)
    value = result.artifact("made")["x"].item()
    assert result.metrics["value"].item() == 1 / value
    return value


def tree(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def out(tmp_path, events):
    return tmp_path / "out"


def test_the_old_result_stays_after_an_interrupt_and_after_every_cell_fails(out):
    pk.run(recipe(), out)
    with pytest.raises(KeyboardInterrupt):
        pk.run(recipe(level=99), out, fresh=True)
    assert level(out) == 1
    assert pk.run(recipe(level=0), out).cells["status"].tolist() == ["failed"]
    assert level(out) == 1


@pytest.mark.parametrize(
    "listed", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["with digests", "without"]
)
def test_a_kill_at_any_rename_leaves_one_whole_result(out, tmp_path, monkeypatch, listed):
    """A copy of the folder at some moment is what a kill at that moment leaves."""
    pk.run(recipe(), out)
    if not listed:
        run = json.loads((out / "run.json").read_text())
        del run["files"], run["origin"]
        (out / "run.json").write_text(json.dumps(run))
        shutil.rmtree(out / "work")
    (out / "metrics.csv").write_text("mine")
    copies, rename = [], Path.replace

    def watched(source, target):
        if (out / ".replacing/new/report.html").exists() or (out / ".replacing/old").exists():
            copies.append(shutil.copytree(out, tmp_path / str(len(copies))))
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", watched)
        pk.run(recipe(level=2), out)
    levels = [level(copy) for copy in copies]
    assert levels == sorted(levels) and set(levels) == {1, 2}
    for copy, found in zip(copies, levels, strict=True):
        with pytest.raises(KeyboardInterrupt):
            pk.run(recipe(level=99), copy)
        assert level(copy) == found and b"mine" in tree(copy).values()
        assert [path.name for path in copy.rglob(".*")] == [".lock"]


def test_a_dict_may_grow_or_be_edited_but_another_is_refused(out):
    first = small.recipe(stages={"s": {"probes": [Level]}})
    pk.run(first, out)
    before = tree(out)
    for change in (
        {"model.dropout": 0.5},
        {"data": [[1, 2, 3]]},
        {"stages.s.probes": [small.Watch]},
        {"stages": {"other": {"probes": [Level]}}},
    ):
        with pytest.raises(pk.InputError, match=r"another recipe.*replace=True"):
            pk.run(first | {"model": {"use": small.SmallNet}}, out, set=change)
    assert tree(out) == before
    claim = {"says": "High", "metric": "level", "left": {"arm": "a"}, "is": "above", "right": 0}
    grown = {"question": "New?", "seeds": [0, 1], "arms": {"a": {}, "b": {}}, "claims": [claim]}
    assert len(pk.run(first | grown, out).cells) == 4
    pk.run(recipe(level=2), out, replace=True)
    assert level(out) == 2


FILE = """
model: {use: python, factory: "net.py:net"}
data: [{ids: [1, 2]}, {ids: [3, 4]}]
analyses: []
stages: {read: {use: forward, probes: [loss], batch_tokens: %d}}
"""
NET = "from torch import nn\ndef net(): return nn.Embedding(8, 8)"


def test_a_file_may_be_edited_or_moved_but_another_or_a_variant_is_refused(probekit, out):
    def run(name, *more):
        return probekit("run", name, "--trust-code", "--out", "out", *more).exit_code

    Path("net.py").write_text(NET)
    Path("a.yaml").write_text(FILE % 100)
    Path("b.yaml").write_text(FILE % 200)
    assert [run("a.yaml"), run("b.yaml"), run("a.yaml", "--set", "data=[[5, 6]]")] == [0, 2, 2]
    Path("a.yaml").write_text((FILE % 300).replace("3, 4", "4, 5"))
    assert run("a.yaml") == 0
    Path("moved").mkdir()
    for name in ("a.yaml", "net.py"):
        Path(name).rename(Path("moved", name))
    assert run("moved/a.yaml") == 0
    Path("net.py").write_text(NET)
    assert run("b.yaml", "--replace") == 0
    for name in ("origin.json", "../run.json"):
        stored = json.loads((out / "work" / name).read_text())
        assert str(out.parent) not in json.dumps([stored["origin"], stored["files"]])
    assert str(out.parent) not in (out / "work/origin.json").read_text()


def test_saved_weights_that_would_not_be_made_again_are_named(out):
    pk.run(training(), out)
    pk.run(training(probes=["loss"]) | {"seeds": [0, 1], "arms": {"renamed": {}}}, out)
    assert len(list(out.rglob("*.safetensors"))) == 2
    before = tree(out)
    for other in (
        training(probes=["loss"]),
        training(probes=["loss"], steps=2) | {"seeds": [0, 1]},
    ):
        with pytest.raises(pk.InputError, match=r"not make again: .*cell-renamed-seed-1"):
            pk.run(other, out)
    assert tree(out) == before
    pk.run(training(steps=2), out, replace=True)
    assert len(list(out.rglob("*.safetensors"))) == 1


def test_saved_weights_that_come_out_differently_are_kept(out):
    model = small.Net()
    first = pk.run(training() | {"model": model}, out).weights("main seed=0")["mlp.0.bias"].clone()
    model.mlp[0].bias.data += 1
    pk.run(training() | {"model": model}, out)
    [kept] = out.glob("kept/checkpoints/*")
    assert torch.equal(load_file(kept)["mlp.0.bias"], first)


@pytest.mark.parametrize("option", ["reads", pytest.param("named", marks=pytest.mark.slow)])
def test_a_file_that_the_recipe_reads_outlives_every_run(out, option):
    pk.run(recipe(), out)
    file = out / "artifacts/s.made.safetensors"
    for number in (2, 3, 4):
        pk.run(recipe(level=number, **{option: str(file)}), out)
        assert (level(out), load_file(file)["x"].item()) == (number, 1)
    assert len(list(out.glob("artifacts/*"))) == 2
    with pytest.raises(pk.InputError, match=r"reads .*metrics\.csv"):
        pk.run(recipe(**{option: str(out / "metrics.csv")}), out, replace=True)


def test_users_files_outlive_runs_and_reports(out, probekit):
    charted = recipe(level={"sweep": [1, 2]}) | {"analyses": ["overview"]}
    pk.run(charted, out)
    [figure] = out.glob("figures/*.svg")
    staying = [figure, out / "figures/02-mine.pdf", out / "checkpoints/cell-mine.safetensors"]
    staying += [out / "work/forks/notes", out / "files/0123456789ab/a", out / ".unfinished-paper"]
    for file in (*staying, out / "report.html"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    assert figure.name in probekit("report", out).output
    pk.run(charted, out, fresh=True, replace=True)
    assert {file.read_text() for file in (*staying, out / "kept/report.html")} == {"mine"}
    assert figure.with_stem(f"{figure.stem}+2").read_text().startswith("<svg")


def test_a_run_json_cannot_lay_claim_to_a_file_outside(out, tmp_path):
    pk.run(recipe(), out)
    shutil.copy(out / "metrics.csv", tmp_path / "mine.csv")
    run = json.loads((out / "run.json").read_text())
    run["files"]["artifacts/../../mine.csv"] = run["files"]["metrics.csv"]
    (out / "run.json").write_text(json.dumps(run))
    pk.run(recipe(level=2), out)
    assert (tmp_path / "mine.csv").exists()


def test_what_a_stopped_probe_had_written_is_cleared(out):
    def writes(cell):
        (cell.new_folder() / "half").write_text("")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pk.run({"stages": {"s": {"probes": [writes]}}}, out)
    assert list(out.glob("files/*/half"))
    pk.run(recipe(), out)
    assert not (out / "files").exists()


def test_an_edited_comparison_is_not_written_over(tmp_path):
    comparison, page = pk.compare(pk.run(recipe()), pk.run(recipe(level=2))), tmp_path / "a.html"
    comparison.save(page)
    comparison.save(page)
    page.write_text(page.read_text().replace("<body", "<body id=mine"))
    with pytest.raises(pk.InputError, match="Name another file"):
        comparison.save(page)


def test_writing_out_a_default_keeps_the_weights_and_the_work(tmp_path):
    pk.run(training(), tmp_path / "out")
    again = pk.run(training(order="replay", accumulate=1), tmp_path / "out")
    assert all(cell["reused"] for cell in again.run["cells"])


def test_editing_the_datas_note_makes_no_other_recipe(tmp_path):
    for note in ("first", "second"):
        data = {"use": "table", "rows": ["a", "b"], "note": note}
        result = pk.run({"data": data, "stages": {"s": {"probes": [Level()]}}}, tmp_path / "out")
    assert result.run["data"][0]["note"] == "second"
