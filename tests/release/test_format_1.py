"""A result folder as the first release wrote it. It must never be regenerated."""

import csv
import json
import shutil
from pathlib import Path

import pytest

import probekit as pk
import small


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "old")


def test_it_opens_whole(folder):
    result = pk.load(folder)
    with (folder / "metrics.csv").open(encoding="utf-8-sig", newline="") as stream:
        rows = [(row["cell"], row["metric"], float(row["value"])) for row in csv.DictReader(stream)]
    assert list(result.metrics[["cell", "metric", "value"]].itertuples(index=False)) == rows
    lines = (folder / "outputs.jsonl").read_text().splitlines()
    assert result.outputs["output_ids"].tolist() == [
        json.loads(line)["output_ids"] for line in lines
    ]
    assert result.cells["status"].value_counts().to_dict() == {"ok": 4, "failed": 2}
    assert result.events["step"].tolist() == [2] * 4
    assert result.claims["n"].tolist() == [2]
    left, right = result.run["claims"][0]["sides"]  # which that release did not store
    assert left - right == pytest.approx(result.claims["estimate"].item())
    assert list(result.tables) == ["Last values"]
    weights = result.weights("control seed=0")
    assert weights["mlp.3.bias"].shape == (16,)


def test_its_report_is_rebuilt_with_no_plugin_of_its_recipe(folder, probekit):
    assert probekit("report", folder).exit_code == 0
    page = (folder / "report.html").read_text()
    for part in (
        "Does the folder still open?",
        "2 of 6 cells failed",
        "Figure 2",
        "Generated texts",
    ):
        assert part in page
    assert len(list((folder / "figures").iterdir())) == 4


def test_its_new_page_has_todays_charts_and_the_result_keeps_its_own(folder, probekit):
    stored = (folder / "findings.json").read_bytes()
    probekit("report", folder)
    assert b"highest seed" not in stored and "highest seed" in (folder / "report.html").read_text()
    assert (folder / "findings.json").read_bytes() == stored
    assert pk.load(folder).findings == json.loads(stored)


def contents(folder):
    return {file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_rebuilding_its_report_keeps_an_edited_figure_and_the_result(folder, probekit):
    (folder / "figures/02-loss-by-arm.svg").write_text("edited")
    before = pk.load(folder)
    probekit("report", folder)
    assert b"edited" in contents(folder)
    assert pk.load(folder).metrics.equals(before.metrics) and pk.load(folder).weights(
        "control seed=0"
    )


@pytest.mark.filterwarnings("ignore:Moved into kept")
def test_a_run_into_it_loses_nothing(folder):
    written = pk.load(folder).recipe
    (folder / "figures/02-loss-by-arm.svg").write_text("edited")
    weights, before = contents(folder / "checkpoints"), contents(folder)
    with pytest.raises(pk.InputError, match=r"another recipe.*cell-control-seed-0"):
        pk.run(small.recipe(), folder)
    jitter = written["arms"]["noisy"]["interventions"][0] | {"use": small.Jitter}
    jitter["size"] = {"sweep": [1]}
    same = written | {
        "model": small.SmallNet,
        "data": {"use": small.Tokens, "count": 8},
        "arms": {"control": {}, "noisy": {"interventions": [jitter]}},
        "analyses": [],
    }
    with pytest.raises(pk.InputError, match=r"will not make again.*seed-1"):
        pk.run(same, folder, set={"seeds": [0]})
    assert contents(folder) >= before
    pk.run(same, folder, set={"stages.fit.passes": 3}, workers=1)
    assert contents(folder) >= {*weights, b"edited"}
    assert pk.load(folder).metrics["step"].max() == 6


def test_a_later_format_is_refused_by_name(folder):
    run = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(json.dumps(run | {"format": 2}))
    with pytest.raises(pk.InputError, match="needs a newer probekit"):
        pk.load(folder)
