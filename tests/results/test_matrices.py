"""Scores that are stored as a matrix are read as the rows that they stand for."""

import pandas as pd
import pytest
import torch

import probekit as pk
import tiny

PAIRS = [{"text": "the cat sat", "other": "a dog sat", "answer": " home", "distractor": " bird"}]
EDGES = {"use": "edge_attribution", "source": "other"}
UNITS = {"use": "attribution", "source": "other", "site": "blocks.*.attn.hook_z"}
UNITS |= {"by": ["position", "unit"], "positions": [0, "1:"]}


def run(probes, out=None, **more):
    edit = {"use": "scale", "site": "blocks.0.hook_mlp_out", "factor": {"sweep": [1, 2]}}
    recipe = {"model": tiny.model(), "data": PAIRS, "interventions": [edit]}
    return pk.run(recipe | {"stages": {"score": {"probes": probes}}} | more, out)


@pytest.mark.parametrize(
    ("probe", "metric"),
    [(EDGES, "edge_score"), pytest.param(UNITS, "attribution", marks=pytest.mark.slow)],
)
def test_a_matrix_gives_the_rows_that_could_have_been_stored(probe, metric, tmp_path):
    stored = run([probe | {"rows": 10**6}], analyses=[]).rows(metric).reset_index(drop=True)
    result = run([probe], tmp_path)
    assert pd.read_parquet(tmp_path / "metrics.parquet").empty
    for found in (result.rows(metric), pk.load(tmp_path).rows(metric)):
        pd.testing.assert_frame_equal(found[list(stored)], stored, check_dtype=False)
    assert len(result.tables[f"The largest of {metric}"]) == 20
    assert [f for f in result.findings if f["kind"] == "problem"] == []


@pytest.mark.slow
def test_claims_charts_and_comparisons_read_a_matrix():
    edge = {"sender": "m0", "receiver": "logits"}
    claim = {"says": "It matters", "metric": "edge_score", "is": "above", "right": 0}
    chart = {"use": "heatmap", "metric": "edge_score", "x": "sender", "y": "receiver"}
    result = run(
        [EDGES, "logit_diff"], claims=[claim | {"left": edge | {"factor": 2}}], analyses=[chart]
    )
    scores = result.artifact("edges", factor=2)
    at = scores.about["senders"].index("m0"), scores.about["receivers"].index("logits")
    assert result.run["claims"][0]["sides"][0] == pytest.approx(scores["scores"][at].item())
    assert list(result.figures) == ["edge_score by receiver and sender"]
    assert set(result.metrics["metric"]) == {"logit_diff"}
    assert f"Of {2 * int(scores['exists'].sum()) + 2} means" in repr(pk.compare(result, result))


@pytest.mark.slow
def test_two_matrices_of_one_metric_are_told_apart_by_their_probes():
    result = run([EDGES, EDGES | {"name": "fine", "steps": 2}], analyses=[])
    largest = result.rows("edge_score", probe="fine", factor=1)["value"].abs().max()
    assert largest == result.artifact("fine", factor=1)["scores"].abs().max().item()


def test_a_description_that_does_not_fit_its_tensor_fails_the_cell():
    class Wrong(pk.Probe):
        def measure(self, cell):
            matrix = {"metric": "m", "tensor": "x", "axes": [["unit", ["a", "b"]]]}
            yield pk.Artifact("scores", {"x": torch.ones(3)}, {"as_rows": [matrix]})

    with pytest.warns(UserWarning, match="as many names as it is long"):
        run([Wrong()])
