"""What running costs beside the model's own work, and what a second worker saves.

    python benchmarks/execution.py [bookkeeping] [writing] [training] [measuring]

Without a name it runs all four. The last two need two idle cores.
"""

import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import probekit as pk
from probekit.execution.workspace import Workspace

TRAINING = {
    "model": {"use": "ngram_gpt", "rows": 2**14},
    "data": {"use": "python_stdlib", "train_tokens": 131072},
    "seeds": [0, 1, 2, 3],
    "stages": {"fit": {"use": "train", "passes": 8, "every": "end", "probes": ["gap"]}},
    "analyses": [],
}
CONSTANT = """
import random

import probekit as pk

DRAW = random.Random(0)

class Constant(pk.Probe):
    def measure(self, cell):
        yield {"metric": "one", "value": 1}

class Scattered(pk.Probe):
    def measure(self, cell):
        for example in range(8):
            yield {"metric": "draw", "value": DRAW.gauss(0, 1), "example": example}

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


def bookkeeping(folder: Path) -> None:
    (plugins := folder / "constant.py").write_text(CONSTANT)
    seconds(sweep(10, plugins), folder / "warm")  # imports, and the tokenizer
    each = {n: seconds(sweep(n, plugins), folder / str(n)) / n * 1e3 for n in (1_000, 10_000)}
    for cells, ms in each.items():
        print(f"bookkeeping, {cells:>6,} cells: {ms:.2f} ms a cell (target: under 2)")
    print(f"10,000 cells take {10 * each[10_000] / each[1_000]:.1f} times as long as 1,000")


@contextmanager
def timing_the_result() -> Iterator[list[float]]:
    """The seconds of each run's analyses, tables, figures and report."""
    keep, taken = Workspace.keep, []

    def timed(*arguments: object) -> None:
        began = time.perf_counter()
        keep(*arguments)
        taken.append(time.perf_counter() - began)

    Workspace.keep = timed
    try:
        yield taken
    finally:
        Workspace.keep = keep


def writing(folder: Path) -> None:
    """With the default report, for a metric of the whole split and for one of each example."""
    (plugins := folder / "constant.py").write_text(CONSTANT)
    for probe in ("constant", "scattered"):
        recipe = sweep(10_000, plugins) | {"analyses": ["overview"]}
        recipe["stages"] = {"read": {"use": "forward", "probes": [probe]}}
        with timing_the_result() as taken:
            whole = seconds(recipe, folder / probe)
        print(
            f"10,000 cells of {probe}: writing takes {taken[0]:.1f} s of {whole:.1f} (target: 10)"
        )


def two_workers(title: str, recipe: dict, folder: Path, target: float) -> None:
    one, two = (seconds(recipe, folder / f"{title} {n}", workers=n, fresh=True) for n in (1, 2))
    print(
        f"{title}: 1 worker {one:.1f} s, 2 workers {two:.1f} s, {one / two:.2f} times (target: {target})"
    )


def training(folder: Path) -> None:
    two_workers("4 training cells", TRAINING, folder, 1.7)


def texts(count: int) -> list[str]:
    draw, words = random.Random(0), "the a cat dog saw ran to big small house and was".split()  # noqa: SIM905
    return [" ".join(draw.choices(words, k=draw.randrange(24, 40))) for _ in range(count)]


def measuring(folder: Path) -> None:
    """One large stage, which takes one thread about two minutes."""
    common = {"model": {"use": "hf", "name": "distilbert/distilgpt2"}, "threads": 1, "analyses": []}
    read = common | {"stages": {"read": {"use": "forward", "probes": ["loss"]}}}
    write = common | {"stages": {"write": {"use": "generate", "max_new_tokens": 32}}}
    scale = {"use": "scale", "site": "blocks.$layer.hook_mlp_out", "factor": {"sweep": [0, 0.5, 2]}}
    swept = {"axes": {"layer": {"range": [0, 6]}}, "interventions": [scale]}
    seconds(read | {"data": texts(2)}, folder / "warm")  # the download, and imports
    two_workers("forward in 1 cell", read | {"data": texts(1600)}, folder, 1.6)
    two_workers("forward in 18 cells", read | swept | {"data": texts(120)}, folder, 1.6)
    two_workers("generate in 1 cell", write | {"data": texts(1000)}, folder, 1.6)


BENCHMARKS = {run.__name__: run for run in (bookkeeping, writing, training, measuring)}

if __name__ == "__main__":
    for name in sys.argv[1:] or BENCHMARKS:
        with tempfile.TemporaryDirectory() as temporary:
            os.environ["PROBEKIT_CACHE"] = str(Path(temporary, "cache"))
            BENCHMARKS[name](Path(temporary))
