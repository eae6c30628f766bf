"""What an earlier stage has generated, as the data of a later one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

from pydantic import model_validator

import probekit as pk
from probekit import kit
from probekit_basics.data.derivations import Derivation, How, names_read
from probekit_basics.data.expressions import Expression, conditions
from probekit_basics.data.shaping import Shaped
from probekit_basics.data.sheet import Sheet, Written

Rows = Sequence[Mapping[str, Any]]
_INPUTS = ("text", "ids", "image", "audio")


class Outputs(Shaped, kit.FromOutputs):
    """A row for each output of an earlier `generate` stage, in the split that it was written for.

    It has its example's columns and group, `output`, and each metric of that output. Unless `text`
    says otherwise, the model is fed the very tokens of the prompt and the output.
    """

    @model_validator(mode="after")
    def _keeps_its_groups(self) -> Self:
        for name in ("id", "group"):
            if getattr(self, name) or name in self.derive:
                raise ValueError(
                    f"an output has the `{name}` of its example. Give that to the data of the stage "
                    f'"{self.stage}"'
                )
        return self

    def unused_options(self) -> dict[str, str]:
        return {} if self.few_shot else {"seed": "outputs stay in the split of their examples"}

    @property
    def feeds_as_written(self) -> bool:
        return not {*self.model_fields_set, *self.derive} & {*_INPUTS}

    def examples(self, rows: Rows, split: str, metrics: Sequence[str], tokenizer: Any) -> pk.Split:
        sheet = self._sheet_of(rows)
        read = set(self.expected)
        for metric in metrics:
            if metric in read and f"{metric}_unscored" not in read:
                _keep_scored(sheet, metric)
        self.choose(sheet, tokenizer)
        self.complete(sheet, sheet if split in ("train", "all") else None, tokenizer)
        return pk.Examples(sheet.records, sheet.places)

    def foresee(
        self, rows: Rows, awaited: Collection[str], is_open: bool, tokenizer: Any
    ) -> tuple[pk.Split, set[str]]:
        sheet = self._sheet_of(rows)
        columns = _Columns(sheet, set(awaited), is_open)
        derive = {}
        for name, how in self.derive.items():
            if columns.add(name, how):
                derive[name] = how
        where: Any
        if isinstance(self.where, str):
            tests = [t for t in conditions(self.where) if columns.have(Derivation(expr=t))]
            where = " and ".join(f"({test})" for test in tests) or {}
        else:
            where = {name: value for name, value in self.where.items() if columns.have(name)}
        options = {"derive": derive, "where": where}
        if self.limit and (self.where != where or self.derive != derive):
            options["limit"] = None
        for role in (*_INPUTS, "label", "reference"):
            named = getattr(self, role) if role in self.model_fields_set else None
            if named and not columns.have(named):
                options[role] = None
                columns.awaited.add("input" if role in ("image", "audio") else role)
        stated = {name: getattr(self, name) for name in self.model_fields_set} | options
        early = _Early.model_construct(**{k: v for k, v in stated.items() if v is not None})
        early.choose(sheet, tokenizer)
        early.require_values([sheet], sheet.origin)
        early.complete(sheet, None, tokenizer)
        return pk.Examples(sheet.records, sheet.places), columns.awaited

    def _sheet_of(self, rows: Rows) -> Sheet:
        places = [f'the output of "{self.stage}" for {row["id"]}' for row in rows]
        origin = f'the {len(rows):,} outputs of "{self.stage}"'
        return self.sheet(origin, Written.of(rows, places))

    def _reads_text(self, sheet: Sheet) -> bool:
        return not self.feeds_as_written and super()._reads_text(sheet)


class _Early(Shaped):
    """The options that need no output."""

    def _reads_text(self, sheet: Sheet) -> bool:
        return bool(self.model_fields_set & {*_INPUTS}) and super()._reads_text(sheet)


class _Columns:
    """Which columns there will be, and which of them are there before any output is."""

    def __init__(self, sheet: Sheet, awaited: set[str], is_open: bool) -> None:
        self._origin, self._known, self._is_open = sheet.origin, set(sheet.columns), is_open
        self.awaited = awaited

    def have(self, how: How) -> bool:
        """Whether it can be computed yet. A column that will never be there is refused."""
        waits = isinstance(how, Derivation) and (
            how.shots is not None or bool(how.expr and Expression(how.expr).reads_any)
        )
        names = {*self._known, *self.awaited}
        for path in names_read(how):
            name = path if path in names else path.partition(".")[0]
            if name not in names and not self._is_open:
                shown = sorted(str(name) for name in names if not str(name).startswith("("))
                hint = kit.suggest(name, shown)
                raise pk.InputError(f'There is no column "{name}" in {self._origin}. {hint}')
            waits |= name not in self._known
        return not waits

    def add(self, name: str, how: How) -> bool:
        if self.have(how):
            self._known.add(name)
            self.awaited.discard(name)
            return True
        self._known.discard(name)
        self.awaited.add(name)
        return False


def _keep_scored(sheet: Sheet, metric: str) -> None:
    scored = [index for index, value in enumerate(sheet.columns[metric]) if value is not None]
    if not scored:
        raise pk.InputError(f"`where` keeps no row of {sheet.origin}: none has a {metric} score.")
    sheet.keep(scored)
