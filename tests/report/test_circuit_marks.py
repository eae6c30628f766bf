"""A circuit and its faithfulness in real browsers, against the stored scores."""

import pandas as pd
import pytest

import probekit as pk
import tiny
from report import pointing

pytestmark = pytest.mark.slow
CURVE = "Faithfulness against the size of the circuit"
INTO = {"<q>": "query", "<k>": "key", "<v>": "value"}
# Two layers of four heads. A head has three inputs, and every part reads all that came before it.
ALL_EDGES = 12 * 1 + 5 + 12 * 6 + 10 + 11


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    pairs = zip(tiny.TEXTS, tiny.PAIRED, strict=True)
    data = [{"text": a, "twin": b, "answer": " home", "distractor": " park"} for a, b in pairs]
    kept = {"use": "circuit", "source": "twin", "scores": {"from": "score.edges"}}
    scoring = {"use": "edge_attribution", "source": "twin", "rows": 20}
    recipe = {
        "model": tiny.model(n_layer=2, n_head=4),
        "data": {"train": data[1:], "test": data[:1]},
        "stages": {
            "score": {"split": "train", "probes": [scoring]},
            "test": {"split": "test", "probes": ["logit_diff"]},
        },
        "arms": {
            "full": {},
            "empty": {"interventions": [kept | {"top": 0}]},
            "best": {"interventions": [kept | {"share": {"sweep": [0.1, 0.5, 1]}}]},
        },
        "recovered": {
            "metric": "logit_diff",
            "from": "empty",
            "to": "full",
            "name": "faithfulness",
        },
        "analyses": [{"use": "circuit_graph", "sizes": [10, 20]}, "faithfulness"],
    }
    return pk.run(recipe, tmp_path_factory.mktemp("circuit"))


def best_edges(result, count):
    stored = pd.read_csv(result.folder / "metrics.csv")
    rows = stored.query("metric == 'edge_score' and arm == 'full'")
    rows = rows.sort_values("value", key=abs, ascending=False).head(count)
    return [
        {
            "sender": row.sender,
            "receiver": row.receiver,
            "into": INTO.get(row.receiver[-3:], "MLP or logits"),
            "edge score": pytest.approx(row.value, rel=1e-5),
            "rank": rank,
        }
        for rank, row in enumerate(rows.itertuples(), 1)
    ]


def ends(edge):
    return {edge["sender"], edge["receiver"].partition("<")[0]}


def test_each_edge_gives_its_score_and_the_csv_has_only_edges(found, visit):
    edges = best_edges(found, 10)
    with visit(found.folder / "report.html") as tab:
        figure = pointing.figure_titled(tab, "The circuit")
        for read in (pointing.at_each_mark, pointing.at_each_key):
            rows = pointing.distinct(read(tab, figure))
            assert sorted((r for r in rows if "rank" in r), key=lambda r: r["rank"]) == edges
            assert {row["part"] for row in rows if "part" in row} == set().union(*map(ends, edges))
        assert pointing.saved(tab, "The circuit").to_dict("records") == edges
        assert "edge_score" in tab.texts(".is-charts")[0]


def test_a_chosen_part_has_its_edges_marked_and_listed_through_reloading_and_back(found, visit):
    lit = """() => [...document.querySelectorAll('.is-charts [aria-roledescription="line mark"]')]
      .filter((line) => line.closest("figure").offsetParent && !line.matches(".faded")).length"""

    def view():
        ranks = tab.texts(".is-charts table tbody td:last-child")
        return tab.evaluate(lit), sorted(map(int, ranks))

    def own(count):
        ranks = [edge["rank"] for edge in best_edges(found, count) if part in ends(edge)]
        return len(ranks), ranks

    part = best_edges(found, 20)[-1]["sender"]
    with visit(found.folder / "report.html") as tab:
        tab.select(".parts select", part)
        assert view() == own(10)
        tab.click(".pk-choice > label:last-of-type")
        assert view() == own(20) != own(10)
        tab.reload()
        assert view() == own(20)
        tab.back()
        assert view() == own(10)
        tab.back()
        assert view() == (10, [])


def test_faithfulness_is_read_at_a_number_of_edges_out_of_all(found, visit):
    stored = pd.read_csv(found.folder / "metrics.csv").query("metric == 'logit_diff'")
    ends = stored.groupby("arm")["value"].mean()
    kept = (stored.groupby("share")["value"].mean() - ends["empty"]) / (
        ends["full"] - ends["empty"]
    )
    expected = [
        pytest.approx([share * ALL_EDGES, ALL_EDGES, value], rel=1e-4)
        for share, value in kept.items()
    ]
    with visit(found.folder / "report.html") as tab:
        pointed = pointing.distinct(pointing.at_each_mark(tab, pointing.figure_titled(tab, CURVE)))
        for rows in (pointed, pointing.saved(tab, CURVE).to_dict("records")):
            assert [[r["edges"], r["all edges"], r["faithfulness"]] for r in rows] == expected
        assert f"The whole model has {ALL_EDGES} edges." in tab.texts(".is-chart .caption")[0]
