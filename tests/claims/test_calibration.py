"""How often a false claim is supported, and a true one found. `pytest -s` prints the manual's table.

Each false claim lies on the very edge of being true, where it is hardest to tell.
"""

import csv
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import looping
import probekit as pk
import tiny
from made_up_claims import B, evidence, table, verdict
from places import ROOT
from probekit.claims.scales import RIGHT_OR_WRONG
from probekit.claims.statistics import Term, spread_of
from probekit.claims.verdicts import holm


def supported(*tables, **claim):
    return verdict(*tables, **claim)["verdict"] == "supported"


def is_below(values, limit, scale=None):
    """The verdict on one side's independent values, without the tables around it."""
    spread = spread_of([Term(1, values, values, scale or pk.Scale())])
    return spread.around(values.mean()).high < limit


def normal(random, effect):
    return supported(table("a", random.normal(effect, size=20)), right=0)


def paired_accuracy(random, effect):
    level = random.random(100)
    noisy = np.where(random.random(100) < 0.3, random.random(100), level)
    return supported(table("a", level < 0.7 + effect), table("b", noisy < 0.7))


def within_right_or_wrong(random, effect):
    """One side is wrong in 5% more of the examples, which is the margin."""
    right = random.random(size := 200 if effect else 20) < 0.8
    left = right & (random.random(size) >= (0.05 - effect) / 0.8)
    return supported(table("a", left), table("b", right), relation="within", margin=0.05)


def rare_exceptions(random, effect):
    """An edit leaves nine scores in ten as they were, and the rest fall to zero."""
    right = random.uniform(40, 80, size := 200 if effect else 20)
    left = right * (random.random(size) >= 0.1 - effect)
    return supported(table("a", left), table("b", right), relation="within", margin=6)


def groups_that_fail_whole(random, effect):
    right = np.repeat(random.random(30) < 0.7 + effect, 4)
    return supported(table("a", right, group=(np.arange(120) // 4).astype(str)), right=0.7)


def crossed(seeds, seed_error, trains=True):
    def case(random, effect):
        of_seeds = seed_error * random.normal(size=(seeds, 1))
        values = effect + of_seeds + random.normal(size=50) + 0.5 * random.normal(size=(seeds, 50))
        return supported(table("a", values), right=0, trains=trains)

    return case


def crossed_accuracy(random, effect):
    hard = random.normal(size=100) * 0.8 + random.normal(size=(3, 100)) * 0.6
    return supported(table("a", hard < stats.norm.ppf(0.8 + effect)), right=0.8, trains=True)


def beside_controls(of_draws, of_examples):
    """Controls differ by their draw, and the left side may vary more over examples than they do."""

    def case(random, effect):
        draws = of_draws * random.normal(size=(7, 1)) + 0.1 * random.normal(size=(7, 30))
        left = effect + draws[0] + of_examples * random.normal(size=30)
        controls = table("b", draws[1:]).rename(columns={"seed": "draw"}).assign(seed=0)
        return supported(table("a", left), controls, over="draw")

    return case


def best_of_20(random, effect):
    means = np.where(np.arange(20) == 7, effect, 0)[:, None]
    layers = np.repeat(np.arange(20), 30)
    tables = [
        table("a", random.normal(means, size=(20, 30)), stage=stage, layer=layers, seed=0)
        for stage in ("tune", "test")
    ]
    choose = {"over": "layer", "stage": "tune", "best": "highest"}
    return supported(*tables, left={"stage": "test"}, right=0, choose=choose)


def any_of_10(random, effect):
    samples = random.normal(size=(10, 20))
    samples[0] += effect
    found = holm([evidence([table("a", values)], right=0) for values in samples])
    return any(each["verdict"] == "supported" for each in found[: 1 if effect else None])


def best_seed_of_20(random, effect):
    """Each setting's luck with its seeds shows on both stages."""
    means = np.where(np.arange(20) == 7, effect, 0)[:, None, None] + random.normal(size=(20, 3, 1))
    layer, seed, example = np.indices((20, 3, 8)).reshape(3, -1)
    own = {"layer": layer, "seed": seed, "example": example.astype(str)}
    tables = [
        table("a", random.normal(means, 0.1, (20, 3, 8)).ravel(), stage=stage, **own)
        for stage in ("tune", "test")
    ]
    choose = {"over": "layer", "stage": "tune", "best": "highest"}
    return supported(*tables, left={"stage": "test"}, right=0, choose=choose, trains=True)


def whole_set(seeds):
    def case(random, effect):
        values = effect + 0.1 * random.normal(size=(seeds, 1))
        ends = {"low": values[:, 0] - 0.02, "high": values[:, 0] + 0.02, "example": None}
        return supported(table("a", values, **ends), right=0, trains=True)

    return case


def stated_seed(random, effect):
    values = effect + random.normal(size=30) + 0.02 * random.normal(size=(3, 1))
    return supported(table("a", values), right=0, trains=True, over="seed")


def looks_bounded(usual):
    """One value in twenty is 20 more than the others, which puts the mean 1 above them."""

    def case(random, effect):
        values = usual + 20 * (random.random(400 if effect else 20) < 0.05)
        return supported(table("a", values), relation="below", right=usual + 1 + effect)

    return case


class Tenfold:
    """Examples whose numbers differ by a multiple of 8 have the same input."""

    design = SimpleNamespace(derived={})

    def repeated(self, rows):
        return {str(number): str(number % 8) for number in range(8, 80)}

    def flattered(self, rows, chosen_on):
        return None


def repeated_prompts(random, effect):
    values = np.tile(random.normal(effect, size=8), 10)
    return supported(table("a", values), right=0, examples=Tenfold())


def skewed(shape, size, scale=None):
    """A true claim leaves the mean `effect` standard deviations of room."""
    mean, deviation = shape.mean(), shape.std()
    return lambda random, effect: is_below(
        shape.rvs(size, random_state=random), mean + effect * deviation, scale
    )


def log_probabilities(random, effect):
    """Their tail is the lower one."""
    shape = stats.lognorm(2)
    limit = shape.mean() + effect * shape.std()
    return supported(table("a", -shape.rvs(50, random_state=random)), right=-limit)


def one_side_skewed(random, effect):
    left = random.lognormal(-1.125, 1.5, 50)
    return supported(
        table("a", left), table("b", random.gamma(4, 0.25, 50) + effect), relation="below"
    )


def skewed_controls(random, effect):
    draws = random.lognormal(0, 1.5, size=(7, 1)) * random.normal(1, 0.01, size=(7, 30))
    controls = table("b", draws[1:]).rename(columns={"seed": "draw"}).assign(seed=0)
    return supported(table("a", draws[0] + effect), controls, over="draw")


CASES = {  # each with an effect that it must find
    "normal values": (normal, 0.8),
    "paired right or wrong": (paired_accuracy, 0.2),
    "within, right or wrong": (within_right_or_wrong, 0.045),
    "within, rare exceptions": (rare_exceptions, 0.09),
    "groups that fail whole": (groups_that_fail_whole, 0.27),
    "3 seeds share a test set": (crossed(3, 0.1), 0.8),
    "5 seeds share a test set": (crossed(5, 0.1), 0.8),
    "3 seeds that matter most": (crossed(3, 0.5), 2),
    "3 seeds of a forward recipe": (crossed(3, 0.25, trains=False), 1),
    "3 seeds, right or wrong": (crossed_accuracy, 0.17),
    "one more random control": (beside_controls(0.1, 0), 0.5),
    "an uneven effect beside random controls": (beside_controls(0.05, 1), 0.8),
    "the best of 20, by choose": (best_of_20, 0.8),
    "any of 10, corrected": (any_of_10, 1),
    "the best of 20 with 3 seeds": (best_seed_of_20, 30),
    "a whole set, one seed": (whole_set(1), None),
    "a whole set, 3 seeds": (whole_set(3), 0.4),
    "over: seed, written out": (stated_seed, 0.8),
    "zeros with rare large values": (looks_bounded(0), 2),
    "ones with rare large values": (looks_bounded(1), 2),
    "8 prompts, 10 times each": (repeated_prompts, 1.6),
    "log-normal 1, 8 values": (skewed(stats.lognorm(1), 8), None),
    "log-normal 1.5, 20 values": (skewed(stats.lognorm(1.5), 20), 8),
    "log-normal 1.5, 50 values": (skewed(stats.lognorm(1.5), 50), 4),
    "log-normal 1.5, 200 values": (skewed(stats.lognorm(1.5), 200), 2),
    "log-normal 2, negated, 50 values": (log_probabilities, 4),
    "log-normal 1, shifted, 20 values": (skewed(stats.lognorm(1, -1), 20), 8),
    "Pareto 2.5, 20 values": (skewed(stats.lomax(2.5), 20), 8),
    "gamma 0.3, 20 values": (skewed(stats.gamma(0.3), 20), 16),
    "probabilities near 0, 20 values": (skewed(stats.beta(0.2, 4), 20, scale=pk.Scale(0, 1)), 2),
    "paired, one side skewed": (one_side_skewed, 30),
    "one more skewed control": (skewed_controls, 1000),
}


def rate(case, effect, trials):
    random = np.random.default_rng(0)
    return np.mean([case(random, effect) for _ in range(trials)])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_false_claim_is_rarely_supported_and_a_true_one_mostly(name):
    case, effect = CASES[name]
    wrong, found = rate(case, 0, 400), effect and rate(case, effect, 50)
    print(f"\n{name}: {wrong:.1%} wrongly supported" + (f", {found:.0%} found" if effect else ""))
    assert wrong <= 0.05 and (not effect or found >= 0.7)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_false_claim_at_the_end_of_a_loop_is_rarely_supported():
    """Sample, score, filter, fit a direction, and project held-out outputs on it. Each study has its
    own questions, whose two prompts are drawn alike, so neither persona lies higher."""
    random, studies, questions = np.random.default_rng(0), 200, 6
    parts = [("train", -1)] * 40 + [("test", s) for s in range(studies) for _ in range(questions)]
    rows = [
        {"text": " ".join(random.choice(tiny.WORDS.split(), 7)), "group": group}
        | {"persona": persona, "part": part, "study": study}
        for group, (part, study) in enumerate(parts)
        for persona in ("big", "small")
    ]
    along = {"use": "projection", "site": looping.SITE, "direction": {"from": "find.direction"}}
    along |= {"positions": "generated", "pool": "mean"}
    stages = {
        "find": looping.find(),
        "again": looping.write(split="test", temperature=0.2, max_new_tokens=2),
        "read": looping.read(along, source="again", where="late < 1 and len(output_ids) > 0"),
    }
    stages["read"]["keep"] = ["persona", "study"]
    claims = [
        {"says": str(study), "metric": "projection", "is": "above"}
        | {"left": {"study": study, "persona": "big"}}
        | {"right": {"study": study, "persona": "small"}}
        for study in range(studies)
    ]
    data = {"use": "table", "rows": rows, "split": "part"}
    result = pk.run(looping.recipe(stages, data=data, claims=claims))
    verdicts = result.run["claims"]
    wrong = np.mean([claim["verdict"] == "supported" for claim in verdicts])
    naive = []  # as if each output were independent
    for _, study in result.rows("projection").groupby("study"):
        big, small = (side["value"] for _, side in study.groupby("persona"))
        naive.append(stats.ttest_ind(big, small).confidence_interval().low > 0)
    print(f"\nthe end of a loop: {wrong:.1%} wrongly supported, {np.mean(naive):.1%} by outputs")
    assert np.mean([claim["low"] is not None for claim in verdicts]) > 0.8
    assert wrong <= 0.05 < np.mean(naive)


@pytest.fixture(scope="module")
def real():
    """By name, a metric's values on 300 texts, and its scale."""
    texts = []
    for name, column in {
        "personas": "text",
        "languages": "english",
        "ioi_three_names": "clean",
    }.items():
        with (ROOT / f"recipes/data/{name}.csv").open() as file:
            texts += [row[column].split() for row in csv.DictReader(file)]
    random = np.random.default_rng(0)
    starts = dict.fromkeys(" ".join(words[: random.integers(4, 12)]) for words in texts)
    recipe = {"model": {"use": "hf", "name": "distilbert/distilgpt2"}, "data": list(starts)[:300]}
    ablate = {"use": "ablate", "site": "blocks.5.attn.hook_z", "heads": {"sweep": [1, 4, 6, 9]}}
    stages = {"read": {"use": "forward", "probes": ["kl"]}}
    result = pk.run(recipe | {"interventions": [ablate], "stages": stages, "analyses": []})
    found = {
        f"kl of head 5.{head}": (rows["value"].to_numpy(), result.scale("kl"))
        for head, rows in result.rows("kl").groupby("heads")
    }
    losses = pk.run(recipe | {"stages": {"read": {"probes": ["loss"]}}, "analyses": []})
    perplexity = np.exp(losses.rows("loss")["value"].to_numpy())
    return found | {"perplexity": (perplexity, pk.Scale(low=1, long_tailed=True))}


@pytest.mark.slow
@pytest.mark.parametrize("size", [16, 50, 200])
def test_real_divergences_and_perplexities_are_rarely_said_to_be_below_their_mean(real, size):
    for name, (values, scale) in real.items():

        def case(random, effect, values=values, scale=scale):
            return is_below(random.choice(values, size), values.mean() * effect, scale)

        wrong, found = rate(case, 1, 400), rate(case, 100, 50)
        print(f"\n{name}, {size} texts: {wrong:.1%} wrongly supported, {found:.0%} found")
        assert wrong <= 0.05 and (size < 20 or found >= 0.7)


def test_too_few_skewed_values_bound_their_mean_on_one_side_and_say_so():
    values = stats.lognorm(1.5).ppf(np.linspace(0.05, 0.95, 12))
    found = verdict(table("a", values), relation="below", right=1000)
    assert found["verdict"] == "inconclusive" and "12 units are too few" in found["reason"]
    expected = stats.ttest_1samp(values, 0).confidence_interval().low
    assert found["high"] is None and found["low"] == pytest.approx(expected - 1000)
    assert verdict(table("a", values), right=0)["verdict"] == "supported"


def test_values_that_all_agree_are_bounded_only_by_what_the_metric_states():
    zeros = table("a", np.zeros(20))
    assert "states no bounds" in verdict(zeros, relation="below", right=5)["reason"]
    found = verdict(zeros, relation="below", right=5, scale=pk.Scale(0, 10))
    assert found["high"] + 5 == pytest.approx(10 * stats.binomtest(0, 20).proportion_ci().high)


@pytest.mark.parametrize(
    ("accuracy", "size", "better"),
    [
        (0.9, 6, None),
        (0.9, 20, None),
        pytest.param(0.9, 100, 0.98, marks=pytest.mark.slow),
        pytest.param(0.99, 100, None, marks=pytest.mark.slow),
    ],
)
def test_an_accuracy_is_rarely_said_to_exceed_itself(accuracy, size, better):
    """Every outcome is tried, and weighted by its chance."""
    counts = np.arange(size + 1)
    said = [supported(table("a", np.arange(size) < k), right=accuracy) for k in counts]
    wrong = stats.binom.pmf(counts, size, accuracy) @ said
    print(f"\naccuracy {accuracy}, {size} examples: {wrong:.1%} wrongly supported")
    assert wrong <= 0.05
    assert better is None or stats.binom.pmf(counts, size, better) @ said > 0.9


@pytest.mark.parametrize(("right", "size"), [(0, 9), (6, 6), (17, 20), (99, 100)])
def test_right_or_wrong_values_get_scipys_exact_interval(right, size):
    found = verdict(table("a", np.arange(size) < right), right=0)
    expected = stats.binomtest(right, size).proportion_ci()
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected))
    assert found["method"] == "exact binomial interval"


@pytest.mark.parametrize("size", [6, 20, pytest.param(60, marks=pytest.mark.slow)])
def test_paired_right_or_wrong_values_hold_their_level_whatever_the_truth(size):
    outcomes = np.array(
        [(up, down, size - up - down) for up in range(size + 1) for down in range(size + 1 - up)]
    )
    samples = (np.repeat([1.0, -1, 0], counts) for counts in outcomes)

    def low(differences):
        sides = {1: 1.0 * (differences > 0), -1: 1.0 * (differences < 0)}
        terms = [Term(weight, side, side, RIGHT_OR_WRONG) for weight, side in sides.items()]
        return spread_of(terms).around(differences.mean()).low

    lows = np.array([low(sample) for sample in samples])
    shares = np.linspace(0.005, 0.995, 34)
    wrong = max(
        stats.multinomial.pmf(outcomes, size, [up, down, 1 - up - down]) @ (lows > up - down)
        for up in shares
        for down in shares[shares < 0.999 - up]
    )
    print(f"\npaired, {size} examples: at worst {wrong:.1%} wrongly supported")
    assert 0.005 < wrong <= 0.05


@pytest.mark.parametrize("size", [2, 3, 5, 30])
@pytest.mark.parametrize("unit", ["seed", "example"])
def test_with_one_source_of_normal_error_the_interval_is_students(size, unit):
    values = np.random.default_rng(size).normal(size=size)
    grid = np.tile(values[:, None], 7) if unit == "seed" else np.tile(values, (3, 1))
    found = verdict(table("a", grid), right=0, trains=True)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected))


def test_noise_that_no_example_shares_is_not_counted_twice():
    random, ratios = np.random.default_rng(0), []
    for _ in range(30):
        values = random.normal(size=(5, 40))
        found = verdict(table("a", values), right=0, trains=True)
        low, high = stats.ttest_1samp(values.mean(1), 0).confidence_interval()
        ratios.append((found["high"] - found["low"]) / (high - low))
    assert np.median(ratios) < 1.03


def test_controls_that_do_nothing_are_no_easier_to_beat_than_no_control():
    left = np.array([0.9, -0.7, 0.4, -0.5, 0.8, -0.3, 0.2, -0.4])
    controls = table("b", 1e-4 * np.arange(4)[:, None] + np.zeros(8))
    controls = controls.rename(columns={"seed": "draw"}).assign(seed=0)
    found = verdict(table("a", left), controls, over="draw")
    expected = stats.ttest_1samp(left, 0).confidence_interval()
    assert [found["low"], found["high"]] == pytest.approx(expected, abs=1e-3)
    assert (found["verdict"], found["crossed"]) == ("inconclusive", ["example", 8])


@pytest.mark.parametrize("trains", [False, True])
def test_a_stated_seed_changes_nothing(trains):
    values = table("a", np.random.default_rng(0).normal(size=20) + np.array([[0], [0.1], [0.3]]))
    stated, unsaid = (verdict(values, right=0, trains=trains, over=over) for over in ("seed", None))
    assert stated == unsaid


def test_sides_with_examples_of_their_own_each_bring_their_error():
    random = np.random.default_rng(0)
    left, right = (random.normal(size=n) + 1e-3 * random.normal(size=(3, 1)) for n in (20, 30))
    found = verdict(table("a", left), table("b", right), trains=True, right=B)
    halves = [np.diff(stats.ttest_1samp(x[0], 0).confidence_interval()) / 2 for x in (left, right)]
    assert found["high"] - found["estimate"] == pytest.approx(sum(halves).item(), rel=1e-3)


def test_holms_verdicts_are_those_of_the_sorted_p_values():
    samples = np.random.default_rng(5).normal(np.linspace(0, 1.2, 12)[:, None], size=(12, 20))
    p = stats.ttest_1samp(samples, 0, axis=1).pvalue
    passing = np.cumprod(np.sort(p) < 0.05 / np.arange(12, 0, -1)).sum()
    found = holm([evidence([table("a", values)], right=0) for values in samples])
    decided = {index for index, each in enumerate(found) if each["verdict"] != "inconclusive"}
    assert decided == set(np.argsort(p)[:passing]) and 0 < passing < (p < 0.05).sum()
