import nbformat
import pytest
from nbclient import NotebookClient

from places import ROOT

EXAMPLES = ROOT / "examples"


def executed(notebook, folder):
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [output.text for output in outputs if "cells failed" in output.get("text", "")]
    return [output.data for output in outputs if "data" in output]


def shown(name, folder, *more):
    """`more` are further cells: code, or the number of a cell to run again."""
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    for cell in more:
        if isinstance(cell, str):
            notebook.cells.append(nbformat.v4.new_code_cell(cell))
        else:
            notebook.cells.append(notebook.cells[cell].copy() | {"id": "again"})
    return executed(nbformat.from_dict(notebook), folder)


def having(outputs, kind, text):
    return [output[kind] for output in outputs if text in output.get(kind, "")]


@pytest.mark.slow
def test_the_tour_shows_sites_a_report_and_a_chart_and_a_cell_run_twice_stacks_no_hooks(tmp_path):
    hooks = "sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.module.modules())"
    outputs = shown("tour", tmp_path, 17, hooks)
    assert having(outputs, "text/html", "<strong>Logit lens</strong>")
    assert having(outputs, "text/plain", "blocks.0.hook_resid_post")
    assert not having(outputs, "text/html", "failed</strong>")
    assert having(outputs, "text/html", "Where does GPT-2 keep who gets the bag?")
    assert having(outputs, "image/svg+xml", "limit")
    assert having(outputs, "text/html", "180/180 cells")
    first, again = having(outputs, "text/plain", "[' Mary']")
    assert first == again
    assert outputs[-1]["text/plain"] == "0"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_model_and_a_loop_of_the_users_own(tmp_path):
    outputs = shown("own_model", tmp_path)
    assert having(outputs, "text/plain", "'embedding unchanged': True")
    [report] = having(outputs, "text/html", "<iframe")
    assert "loss during training" in report and "could not be drawn" not in report


@pytest.mark.slow
def test_the_decode_sweep_shows_its_texts(tmp_path):
    assert having(shown("decode_sweep", tmp_path), "text/html", "<iframe")


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda file: file.stem)
def test_it_is_committed_with_its_outputs_and_no_local_path(file):
    cells = [cell for cell in nbformat.read(file, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert cells[-1].outputs
    assert "site-packages" not in file.read_text() and "ipykernel_" not in file.read_text()
