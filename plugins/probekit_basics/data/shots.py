"""Few-shot prompts: which rows are shown before each row, and the text that they make."""

import random
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import probekit as pk
from probekit_basics.data.derivations import Derivation, filled
from probekit_basics.data.sheet import Sheet


def questions(sheet: Sheet, how: Derivation) -> list[Any]:
    """Each row's own part of its prompt."""
    assert how.then is not None
    return [filled(how.then, *pair) for pair in zip(sheet.records, sheet.places, strict=True)]


def draw(sheet: Sheet, train: Sheet, count: int, seed: int) -> None:
    """Mark each row with the numbers of its `shots` in `train`. Both sheets have the marks `group`
    and `question`. No shot shares either with its row, and no two come from one row of the file."""
    places, groups, asked = list(train.places), train.marks["group"], train.marks["question"]
    copies = sheet.marks.get("copy", [0] * len(sheet))
    seeds = [f"{seed} {n} {copy}" for n, copy in zip(sheet.marks["number"], copies, strict=True)]
    drawn = []
    for row, place in enumerate(sheet.places):
        group, question = sheet.marks["group"][row], sheet.marks["question"][row]
        shots: dict[str, int] = {}
        for other in _shuffled(len(places), seeds[row]):
            if len(shots) == count:
                break
            related = places[other] == place or (group is not None and groups[other] == group)
            if not related and asked[other] != question:
                shots.setdefault(places[other], other)
        if len(shots) < count:
            raise pk.InputError(
                f"{place} needs {count} shots, and only {len(shots)} rows to train on are outside "
                "its group and ask something else. Give fewer `shots`, hold out less, or raise "
                "`limit`."
            )
        drawn.append(list(shots.values()))
    sheet.marks |= {"shots": drawn, "seed": seeds}


def prompts(sheet: Sheet, train: Sheet, how: Derivation) -> list[Any]:
    """Of rows whose shots are drawn. A prompt with fewer shots has the first of them."""
    of, then = how.of, how.then
    assert of is not None and then is not None
    rows = train.records
    answers = train.column(how.shuffle) if how.shuffle else ()

    @cache
    def shot(number: int, answer_of: int) -> Any:
        swapped = {how.shuffle: answers[answer_of]} if how.shuffle else {}
        return filled(of, rows[number] | swapped, train.places[number])

    made = []
    for index, row in enumerate(sheet.records):
        numbers = sheet.marks["shots"][index][: how.shots]
        givers = _mixed(numbers, answers, sheet.marks["seed"][index]) if how.shuffle else numbers
        parts = [*map(shot, numbers, givers), filled(then, row, sheet.places[index])]
        made.append("".join(parts) if isinstance(of, str) else [t for part in parts for t in part])
    return made


def _mixed(numbers: list[int], answers: Sequence[Any], seed: str) -> list[int]:
    """A random order, but none that leaves every shot its own answer, unless all do."""
    given = [answers[number] for number in numbers]
    order, attempt = numbers, 0
    while any(answer != given[0] for answer in given) and [answers[n] for n in order] == given:
        order = [numbers[n] for n in _shuffled(len(numbers), f"{seed} shuffle {attempt}")]
        attempt += 1
    return order


def _shuffled(count: int, seed: str) -> Iterator[int]:
    """A Fisher-Yates shuffle that costs only as much as is read. Of Python's generator it uses
    `random` alone, whose draws no later version will change."""
    uniform, moved = random.Random(seed).random, dict[int, int]()
    for start in range(count):
        chosen = start + int(uniform() * (count - start))
        yield moved.get(chosen, chosen)
        moved[chosen] = moved.get(start, start)
