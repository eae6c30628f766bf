"""What a run's metrics mean, gathered from all that measured them into `run["definitions"]`."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from probekit.claims.recovered import Recovered
from probekit.ground.words import listed

OF_TRAINING = {"batch_loss": "The training objective on the current batch, before its step."}
"""What a stage that trains records by itself."""

Place = Mapping[str, str]
"""Such as `{"stage": "read", "arm": "control"}`."""
Stated = tuple[Place, Mapping[str, str]]
"""A place, and the definitions that hold there."""


def gathered(
    stated: Iterable[Stated], fractions: Sequence[Recovered], wanted: Collection[str]
) -> dict[str, str]:
    """One text for each of the `wanted` metrics that has a definition."""
    places: dict[str, dict[str, list[Place]]] = {}
    for place, definitions in stated:
        for metric, text in definitions.items():
            places.setdefault(metric, {}).setdefault(text, []).append(place)
    texts = {metric: _joined(by_text) for metric, by_text in places.items()}
    for fraction in fractions:
        texts[fraction.name] = fraction.definition
        if fraction.metric in texts:
            texts[fraction.name] += f" As for {fraction.metric}: {texts[fraction.metric]}"
    return {metric: text for metric, text in texts.items() if metric in wanted}


def _joined(by_text: Mapping[str, Sequence[Place]]) -> str:
    """One name may mean several things. Then each is said with where it holds."""
    first, *others = by_text
    if not others:
        return first
    for kind in by_text[first][0]:
        names = [list(dict.fromkeys(p[kind] for p in places)) for places in by_text.values()]
        if sum(map(len, names)) == len(set().union(*names)):
            pairs = zip(names, by_text, strict=True)
            return " ".join(f"In the {kind} {listed(own)}: {text}" for own, text in pairs)
    return "It depends on the cell. " + " Or: ".join(by_text)
