"""Refusing to compare a trained model with itself, which would show that training changed nothing."""

from collections.abc import Sequence

from probekit.components.probes import Readout
from probekit.ground.errors import InputError
from probekit.ground.options import components_in
from probekit.recipe.cell_spec import CellSpec


def needing_an_edit(spec: CellSpec, stage: str) -> Readout | None:
    """A readout of that stage that makes sense only under an edit, since the cell has trained."""
    if not _training(spec, stage):
        return None
    readouts = (part for part in components_in(spec.stages[stage]) if isinstance(part, Readout))
    return next((readout for readout in readouts if readout.if_own_baseline()), None)


def own_baseline(readout: Readout, spec: CellSpec, stage: str) -> InputError:
    return InputError(
        f'{readout.use} would compare the trained model with itself: in the stage "{stage}" of the '
        f'arm "{spec.arm}", no edit sets it apart from its baseline. {readout.if_own_baseline()}'
    )


def require_baseline(spec: CellSpec, stage: str, cells: Sequence[CellSpec]) -> None:
    """Before any work. A cell without an edit is in order as the control of edits made after training."""
    if spec.acting(stage) or (readout := needing_an_edit(spec, stage)) is None:
        return
    if not any(_is_edited_after_training(cell, stage) for cell in cells if stage in cell.stages):
        raise own_baseline(readout, spec, stage)


def _is_edited_after_training(spec: CellSpec, stage: str) -> bool:
    training = _training(spec, stage)
    in_training = {name for earlier in training for name in spec.acting(earlier)}
    return bool(training and spec.acting(stage).keys() - in_training)


def _training(spec: CellSpec, stage: str) -> list[str]:
    return [name for name in (*spec.before(stage), stage) if spec.stages[name].changes_weights]
