"""Two workers against one on independent training cells, and the bookkeeping for each cell."""

import os
import tempfile
import time
from pathlib import Path

import probekit as pk

TRAINING = {
    "model": {"use": "ngram_gpt", "rows": 2**14},
    "data": {"use": "python_stdlib", "train_tokens": 131072},
    "seeds": [0, 1, 2, 3],
    "stages": {"fit": {"use": "train", "passes": 8, "every": "end", "probes": ["gap"]}},
    "analyses": [],
}
CONSTANT = """
import probekit as pk

class Constant(pk.Probe):
    def measure(self, cell):
        yield {"metric": "one", "value": 1}

class Nothing(pk.Edit):
    size: int

    def edit(self, x, context):
        return x
"""


def seconds(recipe: dict, out: Path, **options: object) -> float:
    began = time.perf_counter()
    result = pk.run(recipe, out, trust_code=True, **options)
    assert set(result.cells["status"]) == {"ok"}
    return time.perf_counter() - began


def sweep(cells: int, plugins: Path) -> dict:
    """Cells that do no work, so that all their time is probekit's: from recipe to report."""
    edit = {"use": "nothing", "site": "blocks.0", "size": {"sweep": {"range": [0, cells]}}}
    return TRAINING | {
        "plugins": [str(plugins)],
        "seeds": [0],
        "stages": {"read": {"use": "forward", "probes": ["constant"]}},
        "interventions": [edit],
    }


def main(folder: Path) -> None:
    os.environ["PROBEKIT_CACHE"] = str(folder / "cache")
    plugins = folder / "constant.py"
    plugins.write_text(CONSTANT)
    seconds(sweep(10, plugins), folder / "warm")  # imports, and the tokenizer
    each = {n: seconds(sweep(n, plugins), folder / str(n)) / n * 1e3 for n in (1_000, 10_000)}
    for cells, ms in each.items():
        print(f"bookkeeping, {cells:>6,} cells: {ms:.2f} ms a cell (target: under 2)")
    print(f"10,000 cells take {10 * each[10_000] / each[1_000]:.1f} times as long as 1,000")
    one, two = (seconds(TRAINING, folder / f"workers{n}", workers=n) for n in (1, 2))
    print(
        f"4 training cells: 1 worker {one:.1f} s, 2 workers {two:.1f} s, {one / two:.2f} times (target: 1.7)"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
