"""The closing summary of a run. Users' text is never markup, and never a control sequence."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from probekit.claims import wording
from probekit.ground.words import counted, duration, first_few, number, printable
from probekit.report import findings

_COLOURS = {"supported": "green", "refuted": "red", "inconclusive": "yellow"}


def show(result: findings.Reportable, tracebacks: bool = False) -> None:
    console, run = Console(), result.run

    def say(text: object, style: str = "") -> None:
        console.print(Text(printable(text), style), soft_wrap=True)

    if run["question"]:
        say(run["question"], "bold")
    headings = "Verdict", "Claim", "Difference [95%]", "Over"
    table = Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)
    table.columns[0].no_wrap = table.columns[2].no_wrap = True
    for claim in run["claims"]:
        remarks = "".join(f"\n{line}" for line in (wording.choice(claim), claim["reason"]) if line)
        says = Text.assemble(printable(claim["says"]), (printable(remarks), "dim"))
        verdict = Text(claim["verdict"], _COLOURS[claim["verdict"]])
        gap = Text.assemble(wording.estimate(claim), (f"\n{wording.sides(claim)}".rstrip(), "dim"))
        table.add_row(verdict, says, gap, Text(printable(wording.basis(claim))))
    if run["claims"]:
        console.print(table)
    if remark := wording.older_method(run):
        say(remark, "yellow")
    if remark := wording.multiplicity(run):
        say(remark, "dim")
    for finding in result.findings:
        if finding["kind"] == "verdict":
            say(f"{finding['title']}: {finding['verdict']}")
    failed = [cell for cell in run["cells"] if cell["status"] == "failed"]
    told = {c["id"]: result.failures.get(c["id"], (c["error"], c["traceback"])) for c in failed}
    for error, _ in Counter(error for error, _ in told.values()).most_common(5):
        cells = [cell for cell in told if told[cell][0] == error]
        say(f"Failed: {first_few(cells, 1)}: {error}", "red")
        if tracebacks:
            say(told[cells[0]][1])
    for note in run["notes"]:
        say(f"Note: {note}", "yellow")
    for problem in run["problems"]:
        say(f"Error: {problem}", "red")
    reused = sum(cell["reused"] for cell in run["cells"])
    counts = f"{counted(len(run['cells']), 'cell')}, {reused} reused, {len(failed)} failed"
    say(f"{counts}, in {duration(run['seconds'])}.")
    if result.folder:
        say(f"Report: {result.folder / 'report.html'}", "bold")


def show_tables(tables: Sequence[findings.Table], most: int = 20) -> None:
    console = Console()
    for shown in tables:
        title, caption = printable(shown.title), printable(shown.caption)
        console.print(Text.assemble((title, "bold"), f": {caption}"))
        if rows := findings.as_data(replace(shown, frame=shown.frame.head(most)))["rows"]:
            columns = (Column(Text(printable(name)), overflow="fold") for name in shown.frame)
            table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False)
            for row in rows:
                table.add_row(*(Text(printable(number(value))) for value in row))
            console.print(table)
        if len(shown.frame) > most:
            console.print(f"And {len(shown.frame) - most:,} more.", style="dim")
