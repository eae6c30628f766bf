"""`{turn: ID, during: STAGE, KNOB: VALUE}`: other values for an intervention's knobs in some stages.

The intervention keeps what it has built, so cells that differ only there share its training.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from probekit.components.artifact_source import awaited
from probekit.components.interventions import Intervention
from probekit.ground.errors import InputError
from probekit.ground.options import OptionError, as_tuple, validate
from probekit.recipe.tree import Map
from probekit.runner.building import knobs_of


def is_turn(entry: Any) -> bool:
    return isinstance(entry, Map) and "turn" in entry and "use" not in entry


def turned(
    name: str,
    item: Intervention,
    written: Mapping[str, Any],
    stages: Sequence[str],
    context: Mapping[str, Any],
) -> tuple[Intervention, tuple[str, ...]]:
    """The intervention with the values that are written, and the stages in which it has them."""
    values = {key: value for key, value in written.items() if key not in ("turn", "during")}
    for option in values:
        if option not in knobs_of(item):
            knobs = ", ".join(knobs_of(item)) or "none"
            raise OptionError(
                f"`{option}` is not a knob of {name}, so it cannot be turned. Its knobs: {knobs}.",
                (option,),
            )
    acts_in, during = item.during or stages, as_tuple(written.get("during"))
    if not during or any(stage not in acts_in for stage in during):
        raise OptionError(
            f"`turn` needs `during`, with some of the stages in which {name} acts: "
            f"{', '.join(acts_in)}.",
            ("during",),
        )
    fields = type(item).model_fields
    stated = {fields[key].alias or key: getattr(item, key) for key in item.model_fields_set}
    named = {**context, "names": {type(item): item.use}}
    made: Intervention = validate(type(item), name, stated | values, named)
    if awaited(made).keys() & set(knobs_of(item)):
        raise InputError(f"{name} cannot be turned, since one of its knobs has a `from`.")
    return made, during
