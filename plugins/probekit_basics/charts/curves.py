"""Metrics along training."""

from collections.abc import Iterator
from typing import Any

import probekit as pk
from probekit_basics.charts.series import Contrasting, colours, coordinates, labelled

_MOST_TO_HOVER = 3000


class Curves(Contrasting):
    """Metrics against the training step, a line for each arm, with interventions marked."""

    metrics: pk.Many[str]
    """A panel for each."""
    where: dict[str, Any] = {}
    """Keep only the rows with these values; a list means any of its values."""
    title: str | None = None

    def analyse(self, result: pk.Result) -> Iterator[pk.Finding]:
        import altair as alt
        import pandas as pd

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
        events["text"] = events["intervention"] + events["event"].map(
            {"start": "", "stop": " ends"}
        )
        marks = (
            events.groupby("step")["text"]
            .agg(lambda texts: ", ".join(texts.unique()))
            .reset_index()
        )
        columns = 2 if len(self.metrics) == 4 else min(len(self.metrics), 3)
        x = alt.X(
            "step:Q",
            scale=alt.Scale(nice=False, zero=True),
            axis=alt.Axis(tickCount=6, tickMinStep=1),
        )
        panels, colour = [], colours(rows, result)
        for metric in self.metrics:
            base = alt.Chart(lines[lines["metric"] == metric]).encode(x, colour)
            y = {"title": None, "scale": alt.Scale(zero=False)}
            ruled = alt.Chart(marks).encode(x)
            layers = [
                base.mark_area(opacity=0.18).encode(alt.Y("min:Q", **y), alt.Y2("max")),
                base.mark_line(strokeWidth=1.8, point=rows["step"].nunique() < 8).encode(
                    alt.Y("mean:Q", **y)
                ),
                ruled.mark_rule(strokeDash=[4, 3], color="#5b6675"),
                ruled.mark_text(
                    angle=270, align="right", dy=-6, y=3, fontSize=10, color="#5b6675"
                ).encode(text="text:N"),
            ]
            if len(lines) <= _MOST_TO_HOVER:
                layers.append(base.mark_circle(size=60, opacity=0).encode(alt.Y("mean:Q", **y)))
            panels.append(
                alt.layer(
                    *layers, title=self.measured(metric), width=min(620, 780 // columns), height=250
                )
            )
        count = rows["seed"].nunique()
        caption = (
            f"Lines are means over {count} seeds, and bands span the seeds."
            if count > 1
            else "One seed."
        )
        caption += " A dashed line marks the step after which an intervention starts." * bool(
            len(marks)
        )
        title = self.title or f"{self.measured(', '.join(self.metrics))} during training"
        yield pk.Chart(
            title, alt.concat(*panels, columns=columns), caption, list(rows["cell"].unique())
        )
