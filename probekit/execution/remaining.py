"""Which jobs a plan still needs, given the work that is stored."""

from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from pathlib import Path

from probekit.execution.jobs import Alone, Job, Measurement, Training
from probekit.execution.plan import Plan, Segment
from probekit.recipe.cell_spec import CellSpec

_CELLS_A_JOB = 512


@dataclass
class Places:
    """Where checkpoints go."""

    final: Callable[[str], Path]
    scratch: Path
    periodic: bool


def remaining_jobs(
    plan: Plan, done: Container[str], stored: Callable[[Path], object], places: Places, workers: int
) -> list[Job]:
    """`done` holds the keys that have a record, and `stored` says if a checkpoint is whole."""
    if not plan.share:
        return list(_alone(plan, done, stored, places))
    trainings: dict[Segment, Job] = {}

    def path(segment: Segment) -> Path:
        if segment.last:
            return places.final(segment.key)
        return places.scratch / f"{segment.key}.safetensors"

    def need(segment: Segment) -> Path:
        if segment not in trainings and not stored(path(segment)):
            train(segment)
        return path(segment)

    def earlier(spec: CellSpec, stage: str) -> dict[str, Path]:
        keys = plan.record_keys[spec]
        return {name: need(plan.ends[keys[name]]) for name in spec.trained_before(stage)}

    def train(segment: Segment) -> None:
        needs = earlier(segment.spec, segment.stage)
        if segment.parent:
            needs[segment.stage] = need(segment.parent)
        trainings[segment] = Training(
            stage=segment.stage,
            cells=[segment.spec],
            record_keys=[segment.key] if segment.last else [],
            cost=segment.stop - segment.start,
            stop=segment.stop,
            uses=plan.artifacts_for([segment.spec], segment.stage),
            needs=needs,
            makes={segment.stage: path(segment)} if segment.key in kept or not segment.last else {},
            partial=places.scratch / f"{segment.key}.partial" if places.periodic else None,
        )

    saved = {plan.record_keys[spec][name] for spec, name in plan.saved()}
    kept = saved | {key for keys in plan.record_keys.values() for key in list(keys.values())[:-1]}
    for key, segment in plan.ends.items():
        if key in saved:
            need(segment)
        if key not in done and segment not in trainings:
            train(segment)
    measurements: list[Job] = []
    for group in plan.groups.values():
        left = [key for key in group if key not in done]
        size = min(_CELLS_A_JOB, -(-len(left) * len(plan.groups) // workers)) or 1
        for keys in (left[start : start + size] for start in range(0, len(left), size)):
            (spec, stage), cells = group[keys[0]], [group[key][0] for key in keys]
            needs = earlier(spec, stage)
            uses = plan.artifacts_for(cells, stage)
            job = Measurement(
                stage=stage, cells=cells, record_keys=keys, cost=len(keys), needs=needs, uses=uses
            )
            measurements.append(job)
    seeds = {seed: index for index, seed in enumerate(plan.recipe.header.seeds)}
    return sorted([*trainings.values(), *measurements], key=lambda job: seeds[job.cells[0].seed])


def _alone(
    plan: Plan, done: Container[str], stored: Callable[[Path], object], places: Places
) -> Iterator[Job]:
    saved: dict[CellSpec, dict[str, Path]] = {spec: {} for spec in plan.record_keys}
    for spec, name in plan.saved():
        saved[spec][name] = places.final(plan.record_keys[spec][name])
    for spec, keys in plan.record_keys.items():
        wanted, weights = list(keys.values()), saved[spec]
        if not all(key in done for key in wanted) or not all(map(stored, weights.values())):
            yield Alone(stage="cells", cells=[spec], record_keys=wanted, cost=1, makes=weights)
