"""Each metric is defined where it is shown, by what measured it."""

import json
import re
import shutil
from html import unescape
from typing import ClassVar

import pandas as pd
import pytest

import probekit as pk
import tiny
from places import ROOT
from probekit.components.registry import installed, is_shipped, load
from probekit_basics.decoding.judge import Judge


def defined_in(html):
    """By each section's heading, the definitions under it by their names."""
    found = {}
    for section in html.split("<section")[1:]:
        title = re.search(r"<(h2|strong|summary)>(?:<span.*?</span> )?(.*?)</\1>", section)[2]
        entries = re.findall(r"<dfn>(.*?)</dfn>: (.*?)</p>", section)
        assert len(dict(entries)) == len(entries)
        found[unescape(title)] = {name: unescape(text) for name, text in entries}
    return found


def test_every_metric_of_a_shipped_plugin_has_a_definition():
    classes = [
        load(kind, point)
        for kind in ("probes", "interventions")
        for points in installed()[kind].values()
        for point in points
    ]
    plugins = [cls.model_construct() for cls in classes if is_shipped(cls)]
    plugins += [
        load("probes", *installed()["probes"]["projection"]).model_construct(label="label"),
        Judge(perplexity="a/b"),
        Judge(classifier="a/b", label="good", metric="mood"),
        Judge(model="a/b", rubric="{output}", scores={"no": 0, "yes": 1}),
    ]
    for plugin in plugins:
        metrics = plugin.metrics if isinstance(plugin, pk.Probe) else plugin.state_metrics
        if metrics is None:  # the test of its recipe checks those that it yields
            assert plugin.use == "self_clustering"
        else:
            assert set(metrics) <= set(plugin.metric_definitions), plugin.use


class Height(pk.Probe):
    unit: int = 1

    @property
    def metric_definitions(self):
        return {"height": f"<b>In units of {self.unit}."}

    def measure(self, cell):
        yield {"metric": "height", "value": self.unit}
        yield {"metric": "unexplained", "value": 0}


class Counting(pk.Edit):
    state_metrics = ("size",)
    metric_definitions: ClassVar = {"size": "How large it was."}

    def edit(self, x, context):
        context.state["size"] = x[:, -1].norm(dim=-1)
        return x * 0.5


def in_prose(result):
    rows = result.rows("size")
    yield pk.Table("In other words", pd.DataFrame({"mean": [rows["value"].mean()]}))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    nothing = {"use": "scale", "site": "hook_embed", "factor": 0}
    tall = {"stages.read.probes": ["loss", {"use": Height, "unit": 2}]}
    recipe = {
        "model": tiny.model(),
        "data": [{"ids": [5 + n % 2] * 6 + [7 + n]} for n in range(12)],
        "stages": {"read": {"probes": ["loss", Height]}},
        "arms": {
            "whole": {},
            "halved": {"interventions": [{"use": Counting, "site": "m0"}], "set": tall},
            "blind": {"interventions": [nothing]},
        },
        "recovered": {"metric": "loss", "from": "blind", "to": {"arm": "whole"}, "name": "kept"},
        "figures": {"labels": {"height": "Stature"}},
        "analyses": [
            *(
                {"use": "response", "metric": m, "title": m.upper()}
                for m in ("height", "unexplained")
            ),
            in_prose,
        ],
        "claims": [
            {"says": "x", "metric": "kept", "left": {"arm": "halved"}, "is": "above", "right": 0}
        ],
    }
    pk.run(recipe, out := tmp_path_factory.mktemp("defined"))
    return out


def test_a_page_rebuilt_without_the_plugins_defines_what_each_section_shows(folder, probekit):
    (folder / "report.html").unlink()
    probekit("report", folder)
    sections = defined_in((folder / "report.html").read_text())
    assert sections["HEIGHT"] == {
        "height (Stature)": "In the arm whole and blind: <b>In units of 1. "
        "In the arm halved: <b>In units of 2."
    }
    assert sections["UNEXPLAINED"] == {}
    assert sections["In other words"] == {"size": "How large it was."}
    [(name, text)] = sections["Verdicts"].items()
    assert name == "kept" and "0 is its mean in the arm blind and 1 its mean at arm whole" in text
    assert "cross-entropy" in text


def test_a_comparison_and_a_notebooks_picture_define_their_metrics(folder, tmp_path):
    pk.compare(folder, folder).save(tmp_path / "both.html")
    assert list(defined_in((tmp_path / "both.html").read_text())["HEIGHT"]) == ["height"]
    shown = pk.measure(tiny.model(), ["the cat"], "top_tokens")._repr_html_()
    assert list(defined_in(shown)["Top tokens"]) == ["token_prob"]


def test_a_folder_of_the_release_gets_the_definitions_of_probekits_own_probes(tmp_path, probekit):
    shutil.copytree(ROOT / "tests/release/format_1", folder := tmp_path / "old")
    probekit("report", folder)
    sections = defined_in((folder / "report.html").read_text())
    for title in ("Verdicts", "loss by arm", "Last values"):
        assert "cross-entropy" in sections[title]["loss"]
    run = json.loads((folder / "run.json").read_text())
    run["recipe"]["stages"]["fit"]["probes"] = ["<Loss>"]  # a class of the user's own
    (folder / "run.json").write_text(json.dumps(run))
    assert pk.load(folder).run["definitions"] == {}


def test_a_mark_of_direction_in_a_users_text_is_spelt_out_in_the_page(tmp_path):
    name = "\u202eשלום"

    def words(result):
        yield pk.Table(name, pd.DataFrame({name: [name]}), name)
        yield pk.Verdict(name, name, name)

    recipe = {"question": name, "stages": {"s": {"probes": [Height]}}, "arms": {name: {}, "b": {}}}
    pk.run(recipe | {"analyses": [words]}, tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "\u202e" not in page and "The arm \\u202eשלום applies" in page
