"""Every intervention and probe, on every kind of model, gives one answer however it is asked.

The plain trial runs the cases together in a stage, on texts of several lengths. `ways.py` has the
other ways of asking, and `cases.py` says what to do for a new plugin.
"""

import math
import re
from dataclasses import replace
from functools import cache
from itertools import product

import pytest

import probekit as pk
import tiny
from matrix.cases import REFUSED, ROWS, Case, cases, created, refusal, written
from matrix.subjects import KINDS, NEW_TOKENS, QUICK, ids, marked, subject
from matrix.trials import Trial, edit
from matrix.ways import SOURCES, WAYS, table
from probekit.components.registry import Registry, installed

PLUGINS = ("interventions", "probes")
NOT_OURS = re.compile(r"[A-Z]\w*(Error|Exception|Iteration): ")
"""How `cause` starts the message of anything but a ProbekitError."""


@pytest.fixture(scope="module")
def plainly(tmp_path_factory):
    """`plainly(kind, plugins)`: the plain trial, the cases that work, and their outcomes."""
    folder = tmp_path_factory.mktemp("matrix")

    @cache
    def run(kind, plugins):
        trial = Trial(subject(kind), data_of(subject(kind)), folder)
        working = [case for case in cases(plugins) if not refusal(case, trial.subject)]
        return trial, working, replace(trial, factors=(-2, 1, 0)).outcomes(plugins, working)

    return run


@cache
def data_of(made):
    """With what the model says under the edit, so that the probes of accuracy have some hits."""
    data, model = {split: made.rows(split) for split in ("train", "test")}, made.in_python
    with model.evaluating(), model.intervene(created("interventions", edit(made))):
        for row in (*data["train"], *data["test"]):
            logits = model.logits([row])[0, -1 if made.generates else -2]
            row["likeliest"] = f" {tiny.VOCABULARY[logits.argmax()]}"
        for rows in data.values() if made.generates else ():
            for row, text in zip(rows, model.generate(rows, NEW_TOKENS), strict=True):
                row["reference"] = text or "home"
    return data


def difference(found, expected):
    """None if the outcomes agree, else how they do not."""
    for outcome in (found, expected):
        if isinstance(outcome, str):
            return outcome
    if not expected:
        return "there is nothing to compare"
    if odd := found.keys() ^ expected.keys():
        return f"only one has {min(odd, key=str)}"
    for key, value in expected.items():
        if not math.isclose(found[key], value, rel_tol=1e-3, abs_tol=2e-4):
            return f"{key} is {found[key]:.5g}, not {value:.5g}"
    return None


def part(outcome, keep):
    if isinstance(outcome, str):
        return outcome
    return {key: value for key, value in outcome.items() if keep(key)}


def require_none(problems):
    if lines := [f"{name}: {problem:.300}" for name, problem in problems.items() if problem]:
        pytest.fail("\n".join(lines), pytrace=False)


def unclear(outcome, words):
    """None if it is a refusal of ours in these words."""
    if not isinstance(outcome, str):
        return f'it should be refused with "{words}", and gives numbers'
    return outcome if NOT_OURS.match(outcome) or words not in outcome else None


@pytest.mark.parametrize("plugins", PLUGINS)
def test_every_installed_plugin_has_the_options_that_it_requires(plugins):
    for case in cases(plugins):
        for name, option in Registry().find(plugins, case.use).model_fields.items():
            assert not option.is_required() or name in case.options, (
                f"{case.use} requires `{name}`. In tests/matrix/cases.py, add a value for it to "
                f'REQUIRED, or add Case("{case.use}", {{"{name}": ...}}) to ROWS.'
            )
    assert {row.use for row in ROWS[plugins]} <= set(installed()[plugins])
    assert set(REFUSED) <= {case.name for each in PLUGINS for case in cases(each)}


@pytest.mark.parametrize("plugins", PLUGINS)
@pytest.mark.parametrize("kind", marked(KINDS))
def test_it_works_or_is_refused_in_the_words_that_are_listed(plainly, kind, plugins):
    trial, _, outcomes = plainly(kind, plugins)
    advice = " In tests/matrix/cases.py, give it options in ROWS, or list this in REFUSED."
    problems = {name: o[:200] + advice for name, o in outcomes.items() if isinstance(o, str)}
    for case in cases(plugins):
        if words := refusal(case, trial.subject):
            problems[case.name] = unclear(trial.outcomes(plugins, [case])[case.name], words)
            if not problems[case.name]:
                problems[f"{case.name} in Python"] = unclear(trial.from_python(plugins, case), "")
    require_none(problems)


@pytest.mark.parametrize("kind", marked(KINDS))
def test_every_intervention_changes_the_answer(plainly, kind):
    trial, working, outcomes = plainly(kind, "interventions")
    controls = {}
    for case in working:
        name = f"control{case.trains:d}{len(case.needs)}"
        controls[case] = Case("", variant=name, needs=case.needs, trains=case.trains)
    without = trial.outcomes("interventions", {c.name: c for c in controls.values()}.values())
    assert not any(isinstance(outcome, str) for outcome in without.values()), without
    idle = [c.name for c in working if not difference(outcomes[c.name], without[controls[c].name])]
    assert not idle, "These change nothing. Give them stronger options in tests/matrix/cases.py."


@pytest.mark.parametrize("kinds", [QUICK, pytest.param(KINDS, marks=pytest.mark.slow)])
def test_every_probe_notices_an_edit(plainly, kinds):
    def under(factor, outcome):
        own = part(outcome, lambda key: key[1] == f"by{factor}")
        return own if isinstance(own, str) else {(k[0], *k[2:]): value for k, value in own.items()}

    noticed = {}
    for kind in kinds:
        _, working, outcomes = plainly(kind, "probes")
        for case in working:
            changed = difference(under(-2, outcomes[case.name]), under(1, outcomes[case.name]))
            noticed.setdefault(case, {})[kind] = bool(changed)
    for case, by_kind in noticed.items():
        enough = any if case.coarse or case.blind else all
        assert enough(by_kind.values()) != case.blind, f"{case.name} notices it on {by_kind}"


SAMPLE = {
    "alone": ("learned", "learned"),
    "reordered": ("encoder", "plain"),
    "unshared": ("rotary", "encoder_decoder"),
    "uncached": ("encoder_decoder", "rotary"),
    "few_tokens": (None, "rotary"),
    "by_path": ("learned", "peft"),
    "as_ids": ("encoder", "rotary"),
    "as_chats": (None, "encoder"),
    "as_chats_under_system": ("encoder", None),
    "under_template_options": (None, "encoder"),
    "from_csv": (None, "learned"),
    "from_frame": ("encoder", None),
    "in_python": ("plain", "plain"),
}
"""For a way, the model on which the interventions, and the probes, run in `make test`."""


def combinations(ways):
    for way, kind in product(ways, KINDS):
        if way == "uncached" and kind == "encoder":
            continue
        if way.startswith("from_") and kind not in ("learned", "encoder"):
            continue  # a source knows nothing of the model
        if way == "out_of_memory" and kind not in ("rotary", "encoder_decoder"):
            continue  # its smaller batches are those of `few_tokens`
        if kind not in QUICK and way not in ("alone", "unshared", "in_python"):
            continue  # these models decode without a cache, and get their ids as the others do
        for plugins, sampled in zip(PLUGINS, SAMPLE.get(way, (None, None)), strict=True):
            if way == "out_of_memory" and plugins == "interventions":
                continue  # they only act in the passes that stages and probes make
            if way == "few_tokens" and plugins == "interventions" and kind != "rotary":
                continue  # `alone` gives them small batches on the other models
            yield pytest.param(
                way, kind, plugins, marks=() if kind == sampled else pytest.mark.slow
            )


@pytest.mark.parametrize(("way", "kind", "plugins"), list(combinations(WAYS)))
def test_the_answer_is_the_same(plainly, way, kind, plugins):
    trial, working, outcomes = plainly(kind, plugins)

    def compared(key):
        return key[1] in (None, "by-2") and (way != "alone" or key[0] == "test0")

    expected = {case: part(outcomes[case.name], compared) for case in working}
    if way == "alone":  # a probe of the whole split has no value for one row
        working = [case for case in working if expected[case] and not case.pooled]
    if way == "by_path":
        working = [case for case in working if case.places(trial.subject)]
    if way == "uncached" and plugins == "probes":
        working = [case for case in working if case.generates]
    if way == "few_tokens":  # it checks its table on the whole rows, in a pass that ends there
        working = [case for case in working if case.use != "ngram_memory"]
    found = WAYS[way](trial).outcomes(plugins, working)
    require_none({c.name: difference(part(found[c.name], compared), expected[c]) for c in working})


@pytest.mark.parametrize(("way", "kind", "plugins"), list(combinations(["in_python"])))
def test_python_gives_what_a_stage_gives(plainly, way, kind, plugins):
    trial, working, outcomes = plainly(kind, plugins)
    problems = {}
    for case in (case for case in working if not case.random):
        found = trial.from_python(plugins, case)
        measured = {key[1:3] for key in found}
        expected = part(outcomes[case.name], lambda key, measured=measured: key[1:3] in measured)
        problems[case.name] = difference(found, expected)
    require_none(problems)


@pytest.mark.parametrize("source", SOURCES)
def test_answers_that_are_token_numbers_are_read_as_tokens_or_refused(plainly, source):
    trial, working, outcomes = plainly("learned", "probes")
    numbered = [
        row | {name: ids(row[name])[0] for name in ("answer", "distractor", "likeliest")}
        for row in trial.data["test"]
    ]
    data = table([row | {"part": "test"} for row in numbered], source, trial.folder)
    trial, problems = replace(trial, data=data | {"split": "part"}), {}
    readers = [c for c in working if _reads_one_token(created("probes", written(c, trial.subject)))]
    told = [replace(case, options=case.options | {"answers": "ids"}) for case in readers]
    assert len(readers) > 3
    for how, group in (("told", told), ("untold", readers)):
        for name, found in trial.outcomes("probes", group).items():
            if how == "told" or unclear(found, "answers: ids"):
                expected = part(outcomes[name], lambda key: key[1] == "by-2")
                problems[f"{name}, {how}"] = difference(found, expected)
    require_none(problems)


def _reads_one_token(probe):
    columns = probe.answer_columns() if isinstance(probe, pk.Answering) else ()
    return bool(columns) and all(answers.column != "said" for answers in columns)
