"""Every plugin that has a site gives one answer under its short name and under its long one."""

from dataclasses import replace

import pytest

from matrix.cases import cases
from matrix.subjects import subject
from matrix.test_plugins import PLUGINS, data_of, difference, require_none
from matrix.trials import Trial

pytestmark = pytest.mark.slow
HEAD = {"site": "blocks.1.attn.hook_z", "heads": 2}
WRITTEN = {"direction": [1, -2, 0, 3, 1, 2]}
"""In place of options that are as wide as the stream."""
OF_EVERY_HEAD = ("project", "noise", "interchange")
"""With `heads`, these draw numbers for all the heads, or take a direction for each."""


def at(case, where):
    return replace(case, options=case.options | where)


def by_rank(outcome):
    """Without the sites' names, which are in the keys."""
    return outcome if isinstance(outcome, str) else dict(enumerate(outcome.values()))


def at_a_branch(plugins):
    return [case for case in cases(plugins) if case.options.get("site") == "<branch>"]


@pytest.fixture
def trial(tmp_path):
    return Trial(subject("learned"), data_of(subject("learned")), tmp_path)


@pytest.mark.parametrize("plugins", PLUGINS)
def test_an_mlp_is_its_output(trial, plugins):
    long = trial.outcomes(plugins, at_a_branch(plugins))
    short = trial.outcomes(plugins, [at(case, {"site": "m0"}) for case in at_a_branch(plugins)])
    require_none({name: difference(by_rank(short[name]), by_rank(long[name])) for name in long})


def test_a_head_is_its_site_with_heads(trial):
    edits = [case for case in at_a_branch("interventions") if case.use not in OF_EVERY_HEAD]
    long = trial.outcomes("interventions", [at(case, HEAD) for case in edits])
    working = [case for case in edits if not isinstance(long[case.name], str)]
    assert len(working) > 6
    short = trial.outcomes("interventions", [at(case, {"site": "a1.h2"}) for case in working])
    require_none({name: difference(short[name], long[name]) for name in short})


@pytest.mark.parametrize("plugins", PLUGINS)
def test_the_others_take_a_head_too(trial, plugins):
    chosen = [c for c in at_a_branch(plugins) if plugins == "probes" or c.use in OF_EVERY_HEAD]
    narrow = [at(c, {k: v for k, v in WRITTEN.items() if k in c.options}) for c in chosen]
    found = trial.outcomes(plugins, [at(case, {"site": "a1.h2"}) for case in narrow])
    require_none({name: outcome for name, outcome in found.items() if isinstance(outcome, str)})
