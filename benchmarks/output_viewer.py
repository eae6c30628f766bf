"""How the viewer of generated texts scales from 1,080 outputs to ten times as many, in Chromium.

python benchmarks/output_viewer.py runs/fold_microscope
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
from playwright.sync_api import sync_playwright

import probekit as pk
from probekit.report.viewer.outputs import render_outputs

# Reading a height makes the browser lay the page out before the clock stops.
REFILTER = """() => {
  const menu = document.querySelector('select[aria-label="Show"]'), start = performance.now();
  for (let i = 1; i <= 10; i++) { menu.selectedIndex = i % 2; menu.onchange(); document.body.offsetHeight; }
  return (performance.now() - start) / 10;
}"""


def enlarged(result, copies):
    """Each copy has examples and texts of its own, so that the page cannot hold them once."""
    outputs = result.outputs
    parts = [
        outputs.assign(example=outputs["example"] + f" {n}", output=outputs["output"] + f" {n}")
        for n in range(copies)
    ]
    kept = {name: getattr(result, name) for name in ("run", "axes", "cells", "metrics")}
    return SimpleNamespace(outputs=pd.concat(parts, ignore_index=True), **kept)


def main(folder):
    result, rows = pk.load(folder), {}
    view = pk.OutputView("Outputs", "scale", {"scale": 0.5**0.5, "kup": "native"})
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for copies in (1, 10):
            file = Path(scratch, f"{copies}.html")
            viewer = render_outputs(view, enlarged(result, copies))
            file.write_text(f'<!doctype html><meta charset="utf-8">{viewer}', encoding="utf-8")
            start = time.perf_counter()
            page.goto(file.as_uri())
            rows[f"{copies * len(result.outputs):,} outputs"] = {
                "open (ms)": 1000 * (time.perf_counter() - start),
                "filter (ms)": page.evaluate(REFILTER),
                "size (MB)": file.stat().st_size / 1e6,
            }
    table = pd.DataFrame(rows)
    print(table.assign(ratio=table.iloc[:, 1] / table.iloc[:, 0]).round(1))


if __name__ == "__main__":
    main(sys.argv[1])
