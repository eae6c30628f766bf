import json
import re
import shutil
from pathlib import Path

import pytest

import probekit as pk


def level(cell):
    for number in range(6):
        yield {
            "metric": "level",
            "example": number,
            "value": cell.inputs["x"] * cell.inputs["gain"] + number,
        }


def run(folder, gain, xs):
    claim = {"says": "<b>High</b>", "metric": "level", "left": {"x": 2}, "is": "above", "right": 10}
    stages = {"s": {"probes": [level], "inputs": {"gain": gain, "x": {"sweep": xs}}}}
    analyses = [{"use": "response", "metric": "level", "x": "x"}]
    return pk.run({"stages": stages, "claims": [claim], "analyses": analyses}, folder)


@pytest.fixture
def folders(tmp_path):
    run(tmp_path / "a", 1, [0, 2])
    run(tmp_path / "b", 10, [0, 2, 3])
    stored = json.loads((tmp_path / "b/run.json").read_text())
    stored["versions"]["torch"] = "0.1"
    (tmp_path / "b/run.json").write_text(json.dumps(stored))
    return tmp_path / "a", tmp_path / "b"


def test_it_names_what_differs_and_overlays_the_charts(folders):
    comparison = pk.compare(*folders)
    tables = {title: frame.to_numpy().tolist() for title, frame in comparison.tables.items()}
    assert tables["Recipe"] == [
        ["stages.s.inputs.gain", "1", "10"],
        ["stages.s.inputs.x.sweep", "[0, 2]", "[0, 2, 3]"],
    ]
    assert [row[::2] for row in tables["Software and data"]] == [["torch", "0.1"]]
    [[_, first, second, differs]] = tables["Verdicts"]
    assert first.startswith("refuted: -5.5") and second.startswith("supported: 12.5") and differs
    assert tables["Metrics"][0] == ["level", "arm main, x 2", 4.5, 22.5, 18]
    assert len(tables["Metrics"]) == 2  # x 0 is equal, and x 3 is in one run
    [figure] = comparison.figures.values()
    drawn = {
        (r["series"], r["at"], r["value"])
        for rows in figure.spec["datasets"].values()
        for r in rows
    }
    assert {("run a", 2, 4.5), ("run b", 2, 22.5)} <= drawn


def test_the_command_takes_a_released_folder_and_replaces_only_its_own_page(folders, probekit):
    old = shutil.copytree(Path(__file__).parents[1] / "release/format_1", "old")
    ended = probekit("compare", old, old, *folders)
    assert ended.exit_code == 0, ended.output
    assert re.search(r"Verdicts: 1 of \d+ differ, and \d+ are not in every run", ended.output)
    page = Path("comparison.html").read_text()
    assert "stages.s.inputs.gain" in page and "failed:" not in page
    assert "Recipe: No difference." in probekit("compare", old, old).output
    refused = probekit("compare", *folders, "--out", folders[0] / "report.html")
    assert refused.exit_code == 2 and "is no comparison" in refused.output
    assert probekit("compare", old).exit_code == probekit("compare", old, "nowhere").exit_code == 2


@pytest.mark.slow
def test_its_page_opens_with_text_as_text(folders, tmp_path, browse):
    pk.compare(*folders).save(tmp_path / "page.html")
    with browse(tmp_path / "page.html") as page:
        assert "1 of 1 differ" in page.inner_text("#summary") and page.locator("b").count() == 0
        assert page.locator("figure > svg").count() == 1
