"""Analyses that put the texts themselves before the reader."""

from collections.abc import Iterable
from typing import Annotated

import pandas as pd
from pydantic import Field

import probekit as pk
from probekit_basics.decoding import sweep


class Outputs(pk.Analysis):
    """The viewer of generated texts: each example down a knob, marked against its native output."""

    knob: str | None = None
    """The axis to read down, or `arm`. The reader can choose another."""
    native: dict[str, sweep.Value] = {}
    """The values of axes, or of `arm`, at which the model is unedited: `{scale: 1}`."""
    title: str = "The outputs"
    """The heading in the report."""

    def analyse(self, result: pk.Result) -> Iterable[pk.Finding]:
        sweep.generated(result)
        sweep.require_axis(result, self.knob or "arm")
        sweep.require_values(result, self.native)
        yield pk.OutputView(self.title, self.knob, self.native)


class ChangedOutputs(sweep.Sweep):
    """How many outputs differ from their baseline, which has the `native` values and all else equal."""

    native: Annotated[dict[str, sweep.Value], Field(min_length=1)]
    """The values of axes, or of `arm`, that the baseline has: `{kup: native}`."""
    knob: str | None = None
    """A numeric axis along which to tabulate the counts."""

    def analyse(self, result: pk.Result) -> Iterable[pk.Finding]:
        outputs = self.outputs(result)
        edited = ~(outputs[list(self.native)] == pd.Series(self.native)).all(axis=1)
        outputs = outputs.assign(changed=sweep.changed(outputs, self.natives(result, outputs)))
        pairs = outputs[edited].dropna(subset="changed")
        others = pairs[list(self.native)].drop_duplicates().dropna()
        change = sweep.describe(others.iloc[0].to_dict()) if len(others) == 1 else "the edits"
        title = f"Outputs changed by {change}"
        baseline = f"The baseline is {sweep.describe(self.native)}, all else being equal."
        detail = f"{baseline} An output has changed if its tokens differ."
        counted = {**self.native, "stage": self.stage} if self.stage else self.native
        yield pk.Verdict(title, _count(pairs["changed"]), detail, counted)
        if self.knob and len(pairs):
            counts = {
                line.name: line.outputs.groupby(self.knob)["changed"].agg(_count)
                for line in self.lines(result, pairs, self.knob)
                if len(line.outputs)
            }
            table = pd.DataFrame(counts).sort_index().rename(index=sweep.label).T.fillna("")
            yield pk.Table(f"{title}, at each {self.knob}", table.reset_index(names="cells"))


def _count(changed: pd.Series) -> str:
    return f"{int(changed.sum())} of {len(changed)}"
