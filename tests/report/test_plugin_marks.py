"""Each chart of the shipped plugins, in a browser: its marks and its CSV against the stored results."""

import math
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import browsers
import charted
import tiny
from probekit_ngram import fits
from report import pointing

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.* cells failed")]


@pytest.fixture
def tab():
    with browsers.chromium() as (page, faults):
        yield browsers.ChromiumTab(page, faults)
    assert faults == []


@pytest.fixture
def opened(tab, tmp_path):
    """`opened(run)` gives its result, and leaves its report in `tab`, in a narrow window."""

    def run_and_open(run):
        result = run(tmp_path)
        assert [found for found in result.findings if found["kind"] == "problem"] == []
        tab.resize(800, 900)
        tab.open((result.folder / "report.html").as_uri())
        return result

    return run_and_open


def same(one, other):
    """Numbers are shown to six digits, and a null is left out."""
    if pd.isna(one) or pd.isna(other):
        return pd.isna(one) and pd.isna(other)
    if isinstance(one, str) or isinstance(other, str):
        return one == other
    return math.isclose(one, other, rel_tol=2e-5, abs_tol=2e-6)


def assert_same_rows(found, expected):
    left = list(found)
    for wanted in expected:
        alike = (row for row in left if all(same(row.get(k), wanted.get(k)) for k in row | wanted))
        match = next(alike, None)
        assert match, f"{wanted} is not among {left}"
        left.remove(match)
    assert left == []


def check(tab, title, expected, guides=()):
    """The mouse, the keyboard and the CSV give these rows. Only the first two give `guides`."""
    if isinstance(expected, pd.DataFrame):
        expected = expected.to_dict("records")
    assert expected
    figure = pointing.figure_titled(tab, title)
    pointed = pointing.at_each_mark(tab, figure)
    assert all(pointed)
    assert_same_rows(pointing.distinct(pointed), [*expected, *guides])
    assert_same_rows(pointing.distinct(pointing.at_each_key(tab, figure)), [*expected, *guides])
    assert_same_rows(pointing.saved(tab, title).to_dict("records"), expected)
    hidden = "(figure) => (({ scrollWidth, clientWidth }) => scrollWidth - clientWidth)(document.querySelector(figure))"  # noqa: E501
    assert tab.evaluate(hidden, figure) == 0
    return pointed


def caption(result, title):
    return next(found["caption"] for found in result.findings if found["title"] == title)


def over_seeds(rows, keys, name, limits=(-np.inf, np.inf)):
    """Student's interval. Seeds that do not differ give none."""
    table = rows.groupby(keys)["value"].agg(["mean", "sem", "size"]).reset_index()
    half = table["sem"].where(table["sem"] > 1e-12) * stats.t.ppf(0.975, table["size"] - 1)
    ends = {"95% low": table["mean"] - half, "95% high": table["mean"] + half}
    table = table.assign(**{end: values.clip(*limits) for end, values in ends.items()})
    return table.drop(columns="sem").rename(columns={"mean": name, "size": "seeds"})


def with_own_interval(rows):
    """A metric's own interval and that of its seeds, added in quadrature."""
    value, low, high = rows[["value", "low", "high"]].mean()
    seeds = rows["value"].sem() * stats.t.ppf(0.975, len(rows) - 1)
    return value, value - np.hypot(value - low, seeds), value + np.hypot(high - value, seeds)


def zones_of(arm, kind, good):
    spans = (list(run) for inside, run in groupby(charted.PUSHES, good.__contains__) if inside)
    named = {"cells": f"arm {arm}", "zone": kind}
    return [named | {"from push": s[0], "to push": s[-1]} for s in spans if len(s) >= 3]


def test_the_zone_charts_give_settings_and_never_ranks(tab, opened):
    result = opened(charted.sweep)
    outputs = result.outputs
    native = outputs.query("arm == 'whole' and push == 30").set_index(["seed", "example"])["output"]
    outputs["unchanged"] = [native[o.seed, o.example] == o.output for o in outputs.itertuples()]
    measures = ["formed", "eos", "empty", "loop", "unchanged"]
    curves, tiles, zones = [], [], []
    for arm, of_arm in outputs.groupby("arm"):
        means = of_arm.groupby("push")[measures].mean()
        stable = means.query("formed >= 0.9 and eos >= 0.9 and empty <= 0.05")
        own = {
            "formed": zones_of(arm, "focal", stable.index),
            "unchanged": zones_of(arm, "quality", means.query("unchanged >= 0.95").index),
        }
        zones += own["formed"] + own["unchanged"]
        for (push, measure), mean in means.stack().items():
            row = {"cells": f"arm {arm}", "push": push, "measure": measure}
            curves.append(row | {"mean": mean, "outputs": 2 * len(charted.PROMPTS)})
            if measure in own:
                around = [z for z in own[measure] if z["from push"] <= push <= z["to push"]]
                tiles.append(curves[-1] | next(iter(around), {}))
    assert {"cells": "arm constructor", "zone": "quality", "from push": 20, "to push": 40} in zones
    assert {zone["zone"] for zone in zones} == {"focal", "quality"}
    check(tab, "The focal plane of push", tiles, zones)
    for rows in check(tab, "Ways of failing along push", curves, zones):
        assert len({row["cells"] for row in rows}) == 1
        assert sorted(row["measure"] for row in rows if "measure" in row) == sorted(measures)


def criteria(result):
    for metric in result.metrics["metric"].unique():
        name, _, centred = metric.partition("_")
        if name.startswith("crit"):
            for arm, rows in result.rows(metric).groupby("arm"):
                value, low, high = with_own_interval(rows)
                yield {
                    "condition": arm,
                    "raw or centred": centred or "raw",
                    "criterion": name,
                    "formula": rows["formula"].iloc[0],
                    "value": value,
                    "95% low": low,
                    "95% high": high,
                    "outcome": "above zero" if low > 0 else "spans zero",
                    "optimised by the loss": "no",
                    "seeds": len(rows),
                }


def similarities(result, cosine, suffix):
    for metric in result.metrics["metric"].unique():
        kind, *classes = metric.removesuffix("_centred").split("_")
        if kind in ("intra", "cross") and metric == "_".join([kind, *classes]) + suffix:
            for arm, rows in result.rows(metric).groupby("arm"):
                for one, other in {(classes[0], classes[-1]), (classes[-1], classes[0])}:
                    row = {"condition": arm, "raw or centred": cosine, "class": one}
                    values = {"mean cosine": rows["value"].mean(), "seeds": len(rows)}
                    yield row | {"other class": other} | values


def accuracies(result):
    named = {
        "site_accuracy": "each site",
        "accuracy": "site chosen in training",
        "bag_of_tokens_accuracy": "bag of tokens",
        "majority_accuracy": "majority class",
        "shuffled_accuracy": "shuffled labels",
    }
    measured = result.metrics[result.metrics["metric"].isin(named)]
    for (arm, metric, site), rows in measured.groupby(["arm", "metric", "site"], dropna=False):
        (value, low, high), bounds = with_own_interval(rows), "the 95% interval"
        if metric == "shuffled_accuracy":
            low, high, bounds = (
                rows["value"].min(),
                rows["value"].max(),
                "the range of the shuffles",
            )
        row = {"condition": arm, "classifier": named[metric], "site": site}
        row |= {"layer": rows["layer"].iloc[0], "accuracy": value, "seeds": rows["seed"].nunique()}
        yield row | {"low": max(low, 0), "high": min(high, 1), "low and high are": bounds}


def test_the_charts_of_a_swap_say_their_arm_cosine_and_seeds(tab, opened):
    result = opened(charted.swap)
    check(tab, "The criteria by arm", list(criteria(result)))
    for cosine, suffix in (("raw", ""), ("centred", "_centred")):
        expected = list(similarities(result, cosine, suffix))
        check(tab, f"Similarity of the classes, {cosine}", expected)

    keys = ["arm", "seed", "example", "class"]
    prompts = result.metrics.pivot_table("value", keys, "metric").reset_index()
    prompts = prompts[prompts["seed"] == (prompts["arm"] == "constructor")]  # its seed 0 failed
    names = {"arm": "condition", "pc1": "first component", "pc2": "second component"}
    check(
        tab, "The prompts in two dimensions", prompts.astype({"example": int}).rename(columns=names)
    )
    assert "seed 0" not in caption(result, "The prompts in two dimensions")

    expected = list(accuracies(result))
    assert any(row["high"] == 1 and row["accuracy"] < 0.9 for row in expected)
    for rows in check(tab, "Accuracy by layer", expected):
        assert len({row["condition"] for row in rows}) == 1 and len(rows) == 5

    specific, mechanical = "own content passes what swaps fail", "a swap passes all that it does"
    squares = [
        (specific, "decodable", "content-specific representation", "possibly this run"),
        (specific, "not decodable", "specific effect, no linear signal", "possibly this run"),
        (mechanical, "decodable", "mechanical clustering, real information", None),
        (mechanical, "not decodable", "artefact of the loss", None),
    ]
    columns = ["criteria", "classes", "reading", "found in"]
    check(tab, "Decision matrix", pd.DataFrame(squares, columns=columns))


def logit_diff(module, text, layer=None, value=None):
    """And the output of the first or the given layer's MLP, for which `value` may stand in."""
    seen = []

    def hook(_, inputs, output):
        seen.append(output if value is None else value)
        return seen[0]

    with module.transformer.h[layer].mlp.register_forward_hook(hook):
        logits = module(tiny.ids(text)).logits[0, -1]
    home, park = map(tiny.VOCABULARY.index, ("home", "park"))
    return logits[home] - logits[park], seen[0]


def patches(module):
    for layer in range(2):
        changes = []
        for text, other in zip(tiny.TEXTS[:2], tiny.PAIRED, strict=False):
            before, own = logit_diff(module, text, layer)
            theirs = logit_diff(module, other, layer)[1]
            estimate = (torch.autograd.grad(before, own)[0] * (theirs - own)).sum()
            after = logit_diff(module, text, layer, theirs)[0]
            changes.append([estimate.item(), (after - before).item()])
        names = (f"change in logit_diff by {way}" for way in ("attribution", "real patching"))
        means = dict(zip(names, np.mean(changes, 0), strict=True))
        yield {"patch": f"blocks.{layer}.hook_mlp_out", "examples": 2} | means


def choose(tab, title, label):
    figure = pointing.figure_titled(tab, title)
    tab.click(f"section:has({figure}) input[value='{label}'] + label")


def test_the_pictures_of_tokens_give_tokens_and_the_models_own_numbers(tab, opened):
    opened(charted.tokens)
    module = tiny.module(n_layer=2)
    module.set_attn_implementation("eager")
    check(tab, "Attribution beside real patching", list(patches(module)))

    words = tiny.TEXTS[0].split()
    attentions = module(tiny.ids(tiny.TEXTS[0]), output_attentions=True).attentions
    for layer, head in ((0, 1), (1, 2)):
        choose(tab, "Attention on example 0", f"a{layer}.h{head}")
        tiles = [
            {"position": query, "token": words[query], "attends to position": key}
            | {"attends to token": words[key], "attention": weight}
            for query, row in enumerate(attentions[layer][0, head].tolist())
            for key, weight in enumerate(row[: query + 1])
        ]
        check(tab, "Attention on example 0", tiles)

    for example, text in enumerate(tiny.TEXTS[:2]):
        output = module(tiny.ids(text), output_hidden_states=True)
        top = output.logits[0, -1].softmax(0).topk(4)
        bars = [
            {"rank": rank + 1, "token": tiny.VOCABULARY[index], "probability": top[0][rank].item()}
            for rank, index in enumerate(top.indices)
        ]
        choose(tab, "Top tokens", example)
        check(tab, "Top tokens", bars)
        early = module.lm_head(module.transformer.ln_f(output.hidden_states[1]))
        tiles = [
            {"site": f"blocks.{layer}.hook_resid_post", "layer": layer, "position": at}
            | {"input token": text.split()[at], "top token": tiny.VOCABULARY[row.argmax()]}
            | {"probability": row.softmax(0).max().item()}
            for layer, logits in enumerate((early, output.logits))
            for at, row in enumerate(logits[0])
        ]
        choose(tab, "Logit lens", example)
        check(tab, "Logit lens", tiles)


CENTRE = "f, at the centre of its bin"


def in_bins(table, centre=CENTRE):
    least = table.pop("frequency")
    ends = {"least count": least, "greatest count": 2 * least - 1}
    return table.assign(**ends, **{centre: np.sqrt(least * (2 * least - 1))})


def check_counts(tab, result):
    def of(metric):
        return result.rows(metric, rows=4096).rename(columns={"arm": "series"})

    keys = ["series", "order", "frequency"]
    check(tab, "Gap by frequency", in_bins(over_seeds(of("bin_gap"), keys, "gap")))
    assert "2 to 3 seeds" in caption(result, "Gap by frequency")
    shares = []
    for sample, metric in (("training", "bin_train_mass"), ("validation", "bin_val_mass")):
        for (series, order), rows in of(metric).query("frequency > 0").groupby(keys[:2]):
            filled = rows.pivot_table("value", "frequency", "seed", fill_value=0).stack()
            table = over_seeds(
                filled.reset_index(name="value"), keys[2:], "share of tokens", (0, 1)
            )
            shares.append(in_bins(table).assign(series=series, order=order, sample=sample))
    check(tab, "Token mass by frequency", pd.concat(shares))


def check_kernel(tab, result):
    rows = result.metrics.query("arm == 'both' and rows == 4096 and epoch == 5")
    exact = rows.pivot_table("value", ["order", "frequency"], "metric").reset_index()
    exact = exact.query("frequency >= 1 and exact_val_tokens >= 4 and exact_train_tokens >= 4")
    constants = result.tables["Kernel test"].query("quantity == 'C'").set_index("order")["estimate"]
    octaves, points = np.digitize(exact["frequency"], np.geomspace(1, 30_000, 25)), []
    for (order, _), part in exact.groupby(["order", octaves]):
        columns = np.log(part["frequency"]), part["exact_gap"], part["missing_mass"]
        f, gap, mass = np.average(columns, 1, part["exact_val_tokens"])
        if gap > 0:
            point = {"series": "both", "order": order, CENTRE: np.exp(f), "gap": gap}
            points.append(point | {"C M(f)": constants[order] * mass})
    check(tab, "The gap beside the missing mass", points)


def check_rescaling(tab, result):
    rows = result.rows("bin_gap", last=False, arm="both", rows=4096, order=2, epoch=[4, 5])
    means = rows.query("frequency < 8").groupby(["epoch", "frequency"])["value"].mean()
    x, y = "f, or e f", "gap, or gap / A_e"
    raw = in_bins(means.reset_index(name=y), x).rename(columns={"epoch": "pass"})
    views = [
        raw.assign(view="gap against f"),
        raw.assign(view="gap against e f", **{x: raw[x] * raw["pass"]}),
        raw.assign(view="gap / A_e against f"),
    ]
    views[2][y] /= raw.groupby("pass")[y].transform(stats.gmean)
    check(tab, "Rescaling across passes: both, order 2", pd.concat(views))


def check_sizes(tab, result):
    gaps = result.rows("gap_fixed").dropna(subset="rows").rename(columns={"arm": "series"})
    sizes = over_seeds(gaps, ["series", "rows"], "gap_fixed")
    # A law through two sizes passes through the geometric mean of each.
    laws = gaps.query("rows <= 1024").groupby(["series", "rows"])["value"].agg(stats.gmean)
    check(
        tab, "Gap against table size", sizes.join(laws.rename("power law"), on=["series", "rows"])
    )

    keys = ["series", "order", "frequency"]
    rows = result.rows("bin_gap").query("frequency < 8").rename(columns={"arm": "series"})
    whole = rows.query("rows == 4096 and value > 0")[[*keys, "seed", "value"]]
    rows = rows.query("rows < 4096").merge(whole, on=[*keys, "seed"], suffixes=("", "_whole"))
    rows["value"] /= rows["value_whole"]
    check(tab, "Dilution", in_bins(over_seeds(rows, [*keys, "rows"], "share of the largest's gap")))


def check_passes(tab, result):
    gaps = result.rows("gap_fixed", last=False).rename(columns={"epoch": "passes"})
    base = gaps.query("arm == 'no_table'").set_index(["seed", "passes"])["value"].rename("base")
    gaps = gaps.query("arm != 'no_table'").join(base, on=["seed", "passes"])
    gaps["value"] -= gaps["base"]
    gaps["series"] = [f"{arm}, rows {size:g}" for arm, size in gaps[["arm", "rows"]].to_numpy()]
    net = over_seeds(gaps, ["series", "passes"], "net gap_fixed")
    for rows in check(tab, "What the tables add to the gap", net):
        assert len({row["passes"] for row in rows}) == 1 and len(rows) == 6
    for name, window in (("fit to all passes", 5), ("fit to the shortest window", 4)):
        net[name] = net.groupby("series")["net gap_fixed"].transform(
            lambda means, window=window: fits.recurrence(means[:window]).curve(5)
        )
    check(tab, "The recurrence", net)


def test_the_charts_of_tables_give_counts_intervals_and_fits(tab, opened):
    result = opened(charted.tables)
    for check_some in (check_counts, check_kernel, check_rescaling, check_sizes, check_passes):
        check_some(tab, result)


def test_the_charts_of_a_corpus_give_its_bins_and_no_share_above_one(tab, opened):
    result = opened(charted.audit)
    counts = result.metrics.query("seed == 0").pivot_table(
        "value", ["order", "frequency"], "metric"
    )
    counts = counts.reset_index().eval("tokens = contexts * frequency")
    counts["new"] = counts["tokens"] * counts["missing_mass"]
    counts["frequency"] = 2 ** np.floor(np.log2(counts["frequency"]))
    sums = counts.groupby(["order", "frequency"], as_index=False).sum()
    bins = in_bins(sums[["order", "frequency"]].assign(series="main"))
    spectrum = {"n(f), contexts seen f times": sums["contexts"] / sums["frequency"]}
    check(tab, "The count spectrum", bins.assign(**spectrum))
    mass = bins.assign(**{"M(f)": sums["new"] / sums["tokens"]})
    check(tab, "Missing mass", mass[mass["M(f)"] > 0])
    rows = result.metrics.dropna(subset="rows").rename(columns={"rows": "table rows"})
    shares = over_seeds(rows, ["order", "metric", "table rows"], "share", (0, 1))
    assert ((shares["95% high"] == 1) & (shares["share"] < 1)).any()
    check(tab, "Collisions by table size", shares.assign(series="main"))
