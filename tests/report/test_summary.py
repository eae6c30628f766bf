"""The summary says what was run and found, truly and in the reader's terms."""

import json
import re
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest

import probekit as pk
import tiny
from places import ROOT
from probekit.execution.explaining import outline
from probekit.recipe.parsing import shipped
from probekit.recipe.recipe import load_recipe
from probekit.recipe.tree import to_python
from probekit.report.summary import sites
from probekit.report.summary.paragraphs import summary
from probekit.results import older, older_outline
from probekit.results.result import for_page

CODE = re.compile(r"[$`{}<]|hook_|\w\.(?!csv\b|jsonl?\b)[A-Za-z_*\[]|[A-Za-z]\.\d")


def text_of(result):
    return " ".join(text for texts in summary(result).values() for text in texts)


def planned(name):
    """What a run of a shipped recipe would store, had every cell measured nothing."""
    recipe, settings = load_recipe(shipped()[name]), {}
    for spec in recipe.cells:
        parts = {key: getattr(spec, key) for key in ("model", "data", "stages", "interventions")}
        if spec.arm not in settings:
            settings[spec.arm] = recipe.disclosure.settings(parts)
    cells = [
        {"id": c.id, **c.coordinates, "axes": c.axes, "status": "ok", "error": None}
        for c in recipe.cells
    ]
    run = {"recipe": to_python(recipe.tree), "settings": settings, "outline": outline(recipe)}
    run |= {"cells": cells, "axes": recipe.axes, "claims": []}
    run["data"] = [{"use": "table", "splits": {"all": 1}}]
    metrics = pd.DataFrame(columns=["cell", "stage", "metric"])
    return SimpleNamespace(run=run, metrics=metrics, findings=[])


@pytest.mark.parametrize("name", shipped())
def test_no_shipped_recipe_is_told_as_code_and_an_older_folder_sweeps_the_same(name):
    result = planned(name)
    assert not CODE.search(text := text_of(result)), text
    run = result.run
    guessed = older_outline.outline(run, run["settings"])
    for arm, entries in run["outline"].items():
        fixed = [entry["path"] for entry in guessed[arm] if not entry["axes"]]
        assert [
            entry["path"] for entry in entries if entry["axes"] and entry["path"] in fixed
        ] == []
    run["outline"] = older_outline.outline(run, older.with_names_only(run)["settings"])
    assert not CODE.search(text := text_of(result)), text


@pytest.mark.parametrize(
    ("name", "sentence"),
    [
        ("ioi_patching", "the residual stream before the block given by the axis layer"),
        ("ioi_patching", "The arm clean sets the data's text to clean (not corrupt)."),
        ("causal_tracing", "Every arm but clean applies noise to the token embeddings"),
        (
            "fold_microscope",
            "kup_bypass (in the stage decode; switched on and off by the axis kup)",
        ),
        ("freeze", "the values 1 and 2 in the arm table_freeze; the values 1, 2 and 3 in the arm"),
        ("steering", "The stage write, which runs in the arm sentiment, generates text."),
        ("ngram_memory", "The model is gpt2 with random weights."),
        ("cache_swap", "(content A). The arm alien applies cache_swap (content B)."),
        ("cache_swap", "sets passes in the stage fit to 0 (not 10)"),
    ],
)
def test_it_tells_what_differs_between_arms_and_cells(name, sentence):
    assert sentence in text_of(planned(name))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("m3", "the MLP's output in block 3"),
        ("a4.h7", "the heads' weighted values in block 4 (head 7)"),
        ("blocks.[2:5].hook_attn_out", "the attention's output in the blocks from 2 up to 4"),
        ("blocks.3.mlp.hook_post[17,18]", "2 units of the MLP's hidden layer in block 3"),
        ("transformer.h.2.mlp", "the module mlp in h 2 in transformer"),
    ],
)
def test_a_site_is_put_in_words(name, words):
    assert sites.site(name) == words


class Signed(pk.Edit):
    key: str
    size: float = 1

    def edit(self, x, context):
        if self.size < 0:
            raise ValueError("negative")
        return x * self.size


def test_every_claim_the_sweeps_extremes_and_failures_are_told_and_no_private_option():
    edit = {"use": Signed, "key": "swordfish", "size": {"sweep": [-1, 0, 1]}}
    edit["site"] = {"sweep": ["blocks.0.hook_mlp_out", "blocks.1.hook_mlp_out"]}
    claim = {"metric": "loss", "left": {"size": 1, "site": "blocks.0.hook_mlp_out"}, "is": "above"}
    claims = [claim | {"says": f"Over {-n}", "right": -n} for n in range(9)]
    recipe = {"model": tiny.model(), "data": [{"ids": [5, 6, n]} for n in range(5, 15)]}
    recipe |= {"stages": {"read": {"probes": ["loss"]}}, "interventions": [edit], "analyses": []}
    with pytest.warns(UserWarning, match="2 of 6 cells failed"):
        result = pk.run(recipe | {"claims": claims})
    text = text_of(result)
    assert all(f"“Over {-n}”" in text for n in range(9)) and "2 of 6 cells failed" in text
    means = result.metrics.groupby(["size", "site"])["value"].mean()
    least, size = re.search(r"from ([\d.]+) \(size (\d), site the MLP's output in", text).groups()
    assert (float(least), int(size)) == (pytest.approx(means.min(), rel=1e-3), means.idxmin()[0])
    assert not CODE.search(text) and "swordfish" not in text + json.dumps(result.run["outline"])


def test_a_folder_of_the_release_is_told_without_its_private_texts(tmp_path):
    shutil.copytree(ROOT / "tests/release/format_1", folder := tmp_path / "old")
    run = json.loads((folder / "run.json").read_text())
    run["settings"]["noisy"]["interventions"]["jitter"]["key"] = "swordfish"
    run["recipe"]["arms"]["noisy"]["interventions"][0]["key"] = "swordfish"
    (folder / "run.json").write_text(json.dumps(run))
    text = text_of(for_page(pk.load(folder)))
    assert "jitter to the module mlp (after pass 1; size set by the axis size;" in text
    assert "2 seeds" in text and "2 of 6 cells failed" in text and "Noise raises the loss" in text
    assert not CODE.search(text) and "swordfish" not in text
