"""Reading a report's charts as a reader does. `tab` is a `browsers.Tab`, and `figure` a selector."""

import io

import pandas as pd

_SHOWN = """() => [...document.querySelectorAll("#tooltip > div")].flatMap((kind) => {
  const pairs = [...kind.querySelectorAll("dt")].map((dt) => [dt.textContent, dt.nextSibling.textContent]);
  const rows = [...kind.querySelectorAll("tbody tr")].map((row) => {
    const names = row.closest("table").rows[0].cells;
    return [...row.cells].map((cell, column) => [names[column].textContent, cell.textContent]);
  });
  const filled = (row) => Object.fromEntries([...pairs, ...row].filter(([, text]) => text));
  return (rows.length ? rows : [[]]).map(filled);
})"""

_PLACE = """([figure, number]) => {
  const mark = document.querySelectorAll(`${figure} [data-rows]`)[number];
  mark.scrollIntoView({ block: "nearest", inline: "nearest" });
  if (mark.getAttribute("aria-roledescription") === "line mark") {
    const { x, y } = mark.getPointAtLength(mark.getTotalLength() / 2).matrixTransform(mark.getScreenCTM());
    return [x, y];
  }
  const box = mark.getBoundingClientRect();
  return [box.x + box.width / 2, box.y + box.height / 2];
}"""


def figure_titled(tab, title):
    """The selector of the chart that is shown under this heading."""
    return tab.evaluate(
        """(title) => "#" + [...document.querySelectorAll("figure")].find((figure) =>
          figure.offsetParent && figure.closest("section").querySelector("h2").lastChild.data.trim() === title
        ).id""",
        title,
    )


def _read(text):
    try:
        return float(text)
    except ValueError:
        return text


def shown(tab):
    """The rows in the tooltip, as dicts. What reads as a number is one."""
    return [{name: _read(text) for name, text in row.items()} for row in tab.evaluate(_SHOWN)]


def at_each_mark(tab, figure):
    """For each mark, and each x of a line chart, the rows that the mouse brings up there."""
    count = tab.evaluate(
        "(figure) => document.querySelectorAll(`${figure} [data-rows]`).length", figure
    )
    found = []
    for number in range(count):
        tab.move(*tab.evaluate(_PLACE, [figure, number]))
        found.append(shown(tab))
    tab.move(0, 0)
    return found


def at_each_key(tab, figure):
    """The same for each press of the right arrow."""
    tab.evaluate("(figure) => document.querySelector(figure).focus()", figure)
    tab.press("Home")
    found = []
    while (rows := shown(tab)) not in found[-1:]:
        found.append(rows)
        tab.press("ArrowRight")
    return found


def distinct(found):
    """All the rows of `at_each_mark` or `at_each_key`, each once."""
    return list({str(sorted(row.items())): row for rows in found for row in rows}.values())


def saved(tab, title):
    """What the button CSV downloads, of the chart or table with this heading."""
    content = tab.saved(f'.save button[aria-label="Save {title} as CSV"]')
    return pd.read_csv(io.BytesIO(content), keep_default_na=False, na_values=[""])
