"""The rules of the decision matrix, on intervals alone."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from probekit_basics.decodability.summary import Estimate

Effect = Literal["content-specific", "mechanical", "no effect", "inconclusive"]
SQUARES: Mapping[tuple[Effect, bool], str] = {
    ("content-specific", True): "content-specific representation",
    ("content-specific", False): "specific effect, no linear signal",
    ("mechanical", True): "mechanical clustering, real information",
    ("mechanical", False): "artefact of the loss",
}
"""By the effect, and by whether the classes are decodable."""


SMALLEST = 0.01
"""Below this, a difference of cosines or of shares of attention is no cluster, however sure it is."""


def passes(criterion: Estimate) -> bool:
    return criterion.low > 0 and criterion.value >= SMALLEST


class Evidence(NamedTuple):
    """One arm's criteria, and by how much the own content exceeds each."""

    criteria: Mapping[str, Estimate]
    shortfalls: Mapping[str, Estimate]

    def passes(self, name: str) -> bool:
        return passes(self.criteria[name])

    def fails(self, name: str, own: Estimate) -> bool:
        """Not passing is not enough, for a wide interval passes nothing. The swap must be shown to
        fall short of the own content, and to have less than half of its effect."""
        small = self.criteria[name].high < own.value / 2
        return not self.passes(name) and self.shortfalls[name].low > 0 and small


def judge(
    own: Mapping[str, Estimate], swaps: Mapping[str, Evidence], negligible: float
) -> tuple[Effect, str]:
    """Is the own content necessary? The answer, and its reason."""
    passed = [name for name, estimate in own.items() if passes(estimate)]
    if not passed:
        if open_ := [name for name, estimate in own.items() if not estimate.high < negligible]:
            reason = f"an effect of {negligible:g} on {listed(open_)} is not ruled out"
            return "inconclusive", f"The own content passes no criterion, but {reason}."
        reason = f"each is below {negligible:g}"
        return "no effect", f"The own content passes no criterion, and {reason}."
    opening = f"The own content passes {listed(passed)}."
    failed = {
        arm: [name for name in passed if swap.fails(name, own[name])] for arm, swap in swaps.items()
    }
    failures = "".join(f" {arm} fails {listed(names)}." for arm, names in failed.items() if names)
    if alike := [arm for arm, swap in swaps.items() if all(map(swap.passes, passed))]:
        return "mechanical", (
            f"{opening} So {'does' if len(alike) == 1 else 'do'} {listed(alike)}: the effect does "
            f"not need this content.{failures}"
        )
    if all(failed.values()):
        return "content-specific", f"{opening} No swap does.{failures}"
    unsure = "".join(
        f" {arm} neither passes nor clearly fails {listed([n for n in passed if not swap.passes(n)])}."
        for arm, swap in swaps.items()
        if not failed[arm]
    )
    return "inconclusive", f"{opening}{failures}{unsure} More prompts or seeds may settle it."


def decodable(accuracy: Estimate, bar: float) -> bool | None:
    """None if the interval spans the bar."""
    if accuracy.low > bar:
        return True
    return False if accuracy.high <= bar else None


def listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
