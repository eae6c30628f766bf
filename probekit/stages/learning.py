"""Which of the modules that interventions have added a `train` stage leaves untrained, and why."""

from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from probekit.runner.building import BuiltIntervention
from probekit.stages.weights import Weights

_NONE, _ZERO, _SOME = range(3)  # no gradient, one of zeros, and any other
FROZEN = "it is frozen in every step"


class Learning:
    def __init__(
        self, bound: Iterable[BuiltIntervention], stepped: Mapping[Tensor, Tensor], weights: Weights
    ) -> None:
        """`stepped` has, for each trained parameter, what its optimizer holds. Make this at the
        stage's start. A module that an earlier stage has changed is left out."""
        self._stepped, self._weights = stepped, weights
        self.gradients: dict[str, int] = {}
        """By id, the most that a module has got while it was free to learn."""
        self._parameters: dict[str, list[nn.Parameter]] = {}
        for one in bound:
            own = [p for p in one.built.parameters() if p.requires_grad] if one.adds_module else []
            if own and not weights.any_differs(own):
                self._parameters[one.name] = own

    def observe(self) -> None:
        """Before a step. A module costs nothing more once it has had a gradient."""
        for name, parameters in self._parameters.items():
            for parameter in parameters:
                best = self.gradients.get(name, _NONE)
                if best != _SOME and parameter.requires_grad and parameter in self._stepped:
                    self.gradients[name] = max(best, _kind(self._stepped[parameter].grad))

    def left_out(self) -> dict[str, str]:
        """Those that no optimizer holds, with that reason."""
        own = self._parameters.items()
        names = (name for name, parameters in own if self._stepped.keys().isdisjoint(parameters))
        return dict.fromkeys(names, "the `parameters` of no optimizer include it")

    def untrained(self) -> dict[str, str]:
        """By id, the reason. Weight decay alone is no training."""
        reasons, left_out = {}, self.left_out()
        for name, parameters in self._parameters.items():
            best = self.gradients.get(name)
            if best != _ZERO and self._weights.any_differs(parameters):
                continue
            if name in left_out:
                reasons[name] = left_out[name]
            elif best == _SOME:
                reasons[name] = "its learning rate is too low to change it"
            elif best is not None:
                reasons[name] = "it got no gradient, so the loss does not depend on it"
            else:
                reasons[name] = FROZEN
        return reasons


def _kind(gradient: Tensor | None) -> int:
    if gradient is None:
        return _NONE
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return _SOME if values.any() else _ZERO
