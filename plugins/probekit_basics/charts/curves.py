"""Metrics along training."""

from collections.abc import Iterator

import pandas as pd

import probekit as pk
from probekit_basics.charts.series import Contrasting, colours, coordinates, labelled

_MOST_TO_HOVER = 3000


class Curves(Contrasting):
    """Metrics against the training step, a line for each arm, with interventions marked."""

    metrics: pk.Many[str]
    """The metrics to draw, each in a panel of its own."""

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        import altair as alt

        rows = pd.concat(result.rows(metric, last=False, **self.where) for metric in self.metrics)
        rows = rows.dropna(subset="step")
        if rows.empty:
            raise pk.InputError(f"{self.metrics[0]} was not measured in a `train` stage.")
        rows = self.less_control(result, rows, last=False)
        rows = labelled(rows, coordinates(rows, but=["step"]))
        keys = ["metric", "series", "step"]
        seeds = rows.groupby([*keys, "seed"], sort=False)["value"].mean()
        lines = seeds.groupby(keys, sort=False).agg(["mean", "min", "max"]).reset_index()
        events = result.events.merge(rows[["cell", "stage"]].drop_duplicates())
        ending = events["event"].map({"start": "", "stop": " ends"})
        texts = (events["intervention"] + ending).rename("text").groupby(events["step"])
        marks = texts.agg(lambda at_step: ", ".join(at_step.unique())).reset_index()
        columns = 2 if len(self.metrics) == 4 else min(len(self.metrics), 3)
        ticks = alt.Axis(tickCount=6, tickMinStep=1)
        x = alt.X("step:Q", scale=alt.Scale(nice=False, zero=True), axis=ticks)
        y = {"title": None, "scale": alt.Scale(zero=False)}
        mean, ruled = alt.Y("mean:Q", **y), alt.Chart(marks).encode(x)
        panels, colour = [], colours(rows, result)
        for metric in self.metrics:
            base = alt.Chart(lines[lines["metric"] == metric]).encode(x, colour)
            layers = [
                base.mark_area(opacity=0.18).encode(alt.Y("min:Q", **y), alt.Y2("max")),
                base.mark_line(strokeWidth=1.8, point=rows["step"].nunique() < 8).encode(mean),
                ruled.mark_rule(strokeDash=[4, 3], color="#5b6675"),
                ruled.mark_text(
                    angle=270, align="right", dy=-6, y=3, fontSize=10, color="#5b6675"
                ).encode(text="text:N"),
            ]
            if len(lines) <= _MOST_TO_HOVER:
                layers.append(base.mark_circle(size=60, opacity=0).encode(mean))
            width = min(620, 780 // columns)
            panels.append(alt.layer(*layers, title=self.measured(metric), width=width, height=250))
        caption = "One seed."
        if (count := rows["seed"].nunique()) > 1:
            caption = f"Lines are means over {count} seeds, and bands span the seeds."
        if len(marks):
            caption += " A dashed line marks the step after which an intervention starts."
        title = self.title or f"{self.measured(', '.join(self.metrics))} during training"
        chart = alt.concat(*panels, columns=columns)
        yield pk.Chart(title, chart, caption, list(rows["cell"].unique()))
