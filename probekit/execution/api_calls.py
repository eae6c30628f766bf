"""The calls that a run's probes make to a server, which need the user's consent."""

from collections import Counter

from probekit.execution.plan import Plan
from probekit.ground.errors import InputError


def api_calls(plan: Plan) -> Counter[str]:
    """The most that each stage makes. Cells that share a result count once."""
    calls: Counter[str] = Counter()
    distinct = {
        key: (spec, name) for spec, keys in plan.record_keys.items() for name, key in keys.items()
    }
    for spec, name in distinct.values():
        stage = spec.stages[name]
        for probe in stage.probes:
            if probe.calls_api:
                cell = stage.cell_for(plan.resources.cell(spec, name, None), probe)
                calls[name] += probe.count_calls(cell)
    return calls


def require_allowed(plan: Plan) -> None:
    """Before any work, so that no process is ever given a job that it may not do."""
    if calls := api_calls(plan):
        raise InputError(
            f'The stage "{next(iter(calls))}" sends texts to a server, and the run would make up to '
            f"{calls.total():,} calls, which may cost money. To allow that, pass --allow-api (in "
            "Python, allow_api=True)."
        )
