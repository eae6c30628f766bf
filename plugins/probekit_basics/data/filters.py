"""`where` over derived columns. A row that it drops need not have a value in the others."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import probekit as pk
from probekit_basics.data.derivations import Derivation, How, names_read
from probekit_basics.data.expressions import Expression, conditions
from probekit_basics.data.operations import truth
from probekit_basics.data.sheet import Sheet

Entries = Sequence[tuple[str, How]]
"""Of `derive`, in order."""
Make = Callable[[Sheet, str, How], None]


def starts_at(path: str, columns: Collection[str]) -> bool:
    return path in columns or path.partition(".")[0] in columns


@dataclass(frozen=True)
class Filter:
    """The values that a row must have, and the expressions that must hold."""

    values: Mapping[str, Any]
    tests: Sequence[str]
    tokenizer: Any

    def apply(self, sheet: Sheet) -> None:
        sheet.select(self.values)
        for test in self.tests:
            holds = Expression(test).values(sheet, "`where`", self.tokenizer, truth)
            if not any(holds):
                raise pk.InputError(f"`where` keeps no row of {sheet.origin}: none has `{test}`.")
            sheet.keep([index for index, kept in enumerate(holds) if kept])

    def derive(self, sheet: Sheet, entries: Entries, make: Make) -> None:
        """Add the columns. If one fails, the rows that are sure to be dropped go, and it is tried
        again. They go no sooner, since `each` numbers a row's copies as if there were no `where`."""
        for index, (name, how) in enumerate(entries):
            while True:
                try:
                    make(sheet, name, how)
                    break
                except pk.InputError:
                    before = len(sheet)
                    for part in self._parts():
                        part.drop_early(sheet, entries[index:], make)
                    if len(sheet) == before:
                        raise

    def drop_early(self, sheet: Sheet, pending: Entries, make: Make) -> None:
        """Drop the rows of which it will keep nothing, if that can be told without the first of
        the `pending` columns."""
        needed = self._needed(pending)
        if 0 in needed:
            return
        trial = sheet.part(range(len(sheet)))
        trial.marks["tried"], trial.present = range(len(sheet)), {}
        with suppress(
            pk.InputError
        ):  # it may rely on another condition, and is applied again later
            for index in needed:
                make(trial, *pending[index])
            self.apply(trial)
            sheet.keep(sorted(set(trial.marks["tried"])))

    def _parts(self) -> list["Filter"]:
        tests = [part for test in self.tests for part in conditions(test)]
        by_value = [Filter({k: v}, [], self.tokenizer) for k, v in self.values.items()]
        return by_value + [Filter({}, [test], self.tokenizer) for test in tests]

    def _needed(self, pending: Entries) -> list[int]:
        """The indices of the entries that it reads, itself or through others."""
        readers: list[How] = [*self.values, *(Derivation(expr=test) for test in self.tests)]
        needed: list[int] = []
        for index, (name, how) in reversed(list(enumerate(pending))):
            if any(_may_read(reader, name) for reader in readers):
                readers.append(how)
                needed.insert(0, index)
        return needed


def _may_read(how: How, column: str) -> bool:
    if isinstance(how, Derivation) and how.expr and Expression(how.expr).reads_any:
        return True
    return any(starts_at(path, [column]) for path in names_read(how))
