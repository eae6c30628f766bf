"""Where a model's named sites lie, what shared work may skip, and how a state becomes logits."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from probekit.adapters.discovery.axes import TimeFirst
from probekit.adapters.discovery.survey import FINER, Declared, Survey
from probekit.adapters.discovery.trial import Subject
from probekit.adapters.shortcuts import Shortcuts
from probekit.ground.errors import InputError
from probekit.tokens.sites import Site


class Examined(Subject, Protocol):
    """`Adapter` explains each."""

    anatomy: "Anatomy"

    @property
    def weightless(self) -> bool: ...

    @property
    def time_first(self) -> TimeFirst: ...

    @property
    def stand_in(self) -> "Examined | None": ...

    def logit_caps(self) -> Sequence[float]: ...


class Anatomy:
    """Every answer comes from the survey, which runs the model. A table is a subclass that states
    some of them beforehand."""

    def __init__(self, model: Examined, declared: Declared | None = None) -> None:
        self._model, self.survey = model, Survey(model, declared)

    @property
    def stated(self) -> Collection[str]:
        """The names of the sites that are known without running the model."""
        return ()

    def stated_site(self, name: str) -> Site:
        raise KeyError(name)

    def discovered(self, inner: bool) -> Mapping[str, Site] | None:
        """See `Survey.sites`. None for an outline of which nothing can be learnt."""
        survey = self._runnable_survey()
        sites = self._with_batch_first(survey.sites(inner) if survey else {})
        return None if self._model.weightless and not sites else sites

    def listed(self) -> Mapping[str, Site]:
        """The discovered sites, only to show their names and shapes. A table may find them faster."""
        return self.discovered(inner=True) or {}

    def _with_batch_first(self, sites: Mapping[str, Site]) -> Mapping[str, Site]:
        """The survey takes the positions of a time-first stream for its rows."""
        time_first = self._model.time_first
        if not time_first.taps:
            return sites
        turned = (time_first.turned(site) for site in sites.values())
        if self._stream_is_time_first(sites):
            turned = (site for site in turned if time_first.shows_batch_first(site))
        return {site.name: site for site in turned}

    def _stream_is_time_first(self, sites: Mapping[str, Site]) -> bool:
        stream = (site for name, site in sites.items() if "hook_resid_" in name)
        return any(self._model.time_first.turned(site) is not site for site in stream)

    def site_names(self) -> Sequence[str]:
        """Names beyond the module paths, but for the finer ones."""
        if self.stated:
            return list(self.stated)
        return [name for name in self.discovered(inner=True) or () if not name.endswith(FINER)]

    def why_not(self, name: str) -> str | None:
        """Why a block lacks the site of that name, if the survey knows."""
        if self.stated and not self.discovered(inner=False):
            return None  # it would say that the model has no blocks
        survey = self._runnable_survey()
        return survey.why_not(name) if survey else None

    def shortcuts(self) -> Shortcuts:
        """What shared work may skip in the model as it is now."""
        survey = self._runnable_survey()
        if survey is None or self._stream_is_time_first(survey.sites(inner=False)):
            return Shortcuts()
        return survey.shortcuts()

    def holds_under(self, inputs: Mapping[str, Any]) -> bool:
        """Whether its answers hold in a call with these keywords. No trial was given any."""
        return not inputs or bool(self.stated)

    def unembed(self, hidden: Tensor) -> Tensor:
        """Logits from the residual stream `[..., width]`, through the model's own last layers."""
        if (tail := self.survey.tail(self._model.logit_caps())) is None:
            raise InputError(
                f"probekit does not know the final norm of a {type(self._model.root).__name__}: no "
                "chain of its modules leads from the last block to its logits."
            )
        return tail(hidden)

    def _runnable_survey(self) -> Survey | None:
        runnable = self._model.stand_in if self._model.weightless else self._model
        return runnable.anatomy.survey if runnable else None
