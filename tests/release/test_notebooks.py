import nbformat
import pytest
from nbclient import NotebookClient

from places import ROOT

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


def executed(notebook, folder):
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [each.text for each in outputs if "cells failed" in each.get("text", "")]
    return [each.data for each in outputs if "data" in each]


def shown(name, folder, *more):
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    notebook.cells += [
        nbformat.v4.new_code_cell(each)
        if isinstance(each, str)
        else notebook.cells[each].copy() | {"id": "again"}
        for each in more
    ]
    return executed(nbformat.from_dict(notebook), folder)


def having(outputs, kind, text):
    return [each[kind] for each in outputs if text in each.get(kind, "")]


def test_the_tour_shows_sites_a_report_and_a_chart_and_a_cell_run_twice_stacks_no_hooks(tmp_path):
    hooks = "sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.module.modules())"
    outputs = shown("tour", tmp_path, 3, hooks)
    assert having(outputs, "text/html", "<code>blocks.11.hook_resid_post</code>")
    assert having(outputs, "text/html", "Where does GPT-2 keep who gets the bag?")
    assert having(outputs, "image/svg+xml", "limit")
    assert having(outputs, "text/html", "180/180 cells")
    first, again = having(outputs, "text/plain", "[' Mary']")
    assert first == again
    assert outputs[-1]["text/plain"] == "0"
    assert list(tmp_path.iterdir()) == []


def test_a_model_and_a_loop_of_the_users_own(tmp_path):
    outputs = shown("own_model", tmp_path)
    assert having(outputs, "text/plain", "'embedding unchanged': True")
    [report] = having(outputs, "text/html", "<iframe")
    assert "loss during training" in report and "could not be drawn" not in report


def test_the_decode_sweep_shows_its_texts(tmp_path):
    assert having(shown("decode_sweep", tmp_path), "text/html", "<iframe")


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda file: file.stem)
def test_it_is_committed_with_its_outputs_and_no_local_path(file):
    cells = [cell for cell in nbformat.read(file, 4).cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert cells[-1].outputs
    assert "site-packages" not in file.read_text() and "ipykernel_" not in file.read_text()
