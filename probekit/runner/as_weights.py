"""What the interventions that are attached come to as changes of the weights."""

from probekit.ground.errors import InputError
from probekit.hooks.scope import Scope, Standing, WeightForm
from probekit.runner.runner import Runner


def weight_forms(runner: Runner) -> dict[str, WeightForm]:
    """An intervention that only freezes, observes or overwrites needs none."""
    forms = {}
    for scope in _interventions(runner):
        if scope.weight_form is not None:
            forms[scope.name] = scope.weight_form
        beyond_weights = scope.edits or scope.prefix or scope.changes > scope.overwrites
        if beyond_weights and not scope.as_weights:
            raise InputError(
                f"{scope.name} has no form as weights, so a model that is saved would lack it. Leave "
                "it out here, as by `during`. If it does equal a change of the weights, its plugin "
                "can say so with `hooks.as_weights`."
            )
    return forms


def is_own_baseline(runner: Runner) -> bool:
    """Whether lifting the interventions would leave every forward pass as it is."""
    lifted = (scope for scope in _interventions(runner) if scope.standing is not Standing.PART)
    return not any(scope.edits or scope.prefix or scope.changes for scope in lifted)


def _interventions(runner: Runner) -> list[Scope]:
    return [scope for scope in runner.manager.scopes() if scope.intervenes]
