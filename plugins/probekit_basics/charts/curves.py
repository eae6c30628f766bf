"""Metrics along training."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

import probekit as pk
from probekit_basics.charts.series import Contrasting, colours, coordinates, labelled


class Curves(Contrasting):
    """Metrics against the training step, a line for each arm, with interventions marked."""

    metrics: pk.Many[str]
    """The metrics to draw, each in a panel of its own."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        rows = pd.concat(result.rows(metric, last=False, **self.where) for metric in self.metrics)
        rows = rows.dropna(subset="step")
        if rows.empty:
            raise pk.InputError(f"{self.metrics[0]} was not measured in a `train` stage.")
        rows = self.less_control(result, rows, last=False)
        rows = labelled(rows, coordinates(rows, but=["step"]))
        keys = ["metric", "series", "step"]
        seeds = rows.groupby([*keys, "seed"], sort=False)["value"].mean()
        summaries = {"mean": "mean", "min": "min", "max": "max", "seeds": "size"}
        lines = seeds.groupby(keys, sort=False).agg(**summaries).reset_index()
        lines["metric"] = lines["metric"].map(self.measured)
        events = result.events.merge(rows[["cell", "stage"]].drop_duplicates())
        ending = events["event"].map({"start": "", "stop": " ends"})
        texts = (events["intervention"] + ending).rename("text").groupby(events["step"])
        marks = texts.agg(lambda at_step: ", ".join(at_step.unique())).reset_index()
        counts = sorted(lines["seeds"].unique())
        fields = {"metric": "metric", "step": "step", "series": "series", "mean": "value"}
        caption = "One seed."
        if counts[-1] > 1:
            fields |= {"mean": "mean", "min": "lowest seed", "max": "highest seed"}
            fields["seeds"] = "seeds"
            count = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
            caption = (
                f"Lines are means over {count} seeds. Bands run from the lowest to the highest."
            )
        if len(marks):
            caption += " A dashed line marks the step after which an intervention starts or ends."
        title = self.title or f"{self.measured(', '.join(self.metrics))} during training"
        chart = self._panels(lines, marks, colours(rows, result))
        yield pk.Chart(title, chart, caption, list(rows["cell"].unique()), fields)

    def _panels(self, lines: pd.DataFrame, marks: pd.DataFrame, colour: Any) -> Any:
        import altair as alt

        columns = 2 if len(self.metrics) == 4 else min(len(self.metrics), 3)
        width = min(620, 800 // columns - 60)
        ticks = alt.Axis(tickCount=6, tickMinStep=1)
        x = alt.X("step:Q", scale=alt.Scale(nice=False, zero=True), axis=ticks)
        y = {"title": None, "scale": alt.Scale(zero=False)}
        ruled, panels = alt.Chart(marks).encode(x), []
        event = [
            alt.Tooltip("text:N", title="intervention"),
            alt.Tooltip("step:Q", title="after step"),
        ]
        for metric in map(self.measured, self.metrics):
            base = alt.Chart(lines[lines["metric"] == metric]).encode(x, colour)
            line = base.mark_line(strokeWidth=1.8, point=lines["step"].nunique() < 8)
            written = ruled.mark_text(
                angle=270, align="right", dy=-6, y=3, limit=244, color="#5b6675"
            )
            layers = [
                base.mark_area(opacity=0.18).encode(alt.Y("min:Q", **y), alt.Y2("max")),
                line.encode(alt.Y("mean:Q", **y)),
                ruled.mark_rule(strokeDash=[4, 3], color="#5b6675").encode(tooltip=event),
                written.encode(text="text:N"),
            ]
            panels.append(alt.layer(*layers, title=metric, width=width, height=250))
        return alt.concat(*panels, columns=columns)
