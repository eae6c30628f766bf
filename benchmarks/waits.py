"""How often the host waits for the device, counted on the pretend device of the tests.

    python benchmarks/waits.py [--where]

Each figure is what one more token, step or cell adds. `--where` lists the lines that wait.
"""

import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import pretend_device
import probekit as pk
import tiny

ROWS = [
    {"text": text, "other": other, "word": text.split()[-1], "answer": " cat", "distractor": " dog"}
    for text, other in zip(tiny.TEXTS, tiny.PAIRED, strict=True)
]


def greedy(model, count):
    model.generate(tiny.TEXTS, count, stop_at_eos=False)


def sampled(model, count):
    model.generate(tiny.TEXTS, count, stop_at_eos=False, temperature=0.8, top_k=9, top_p=0.9)


def steered(model, count):
    add = pk.intervention("add", site="blocks.1.hook_resid_pre", vector=[1.0] * 24, positions="1:")
    with model.intervene(add):
        greedy(model, count)


def training(model, count):
    fit = {"use": "train", "steps": count, "clip": 1, "every": "end"}
    pk.run({"model": model, "data": ROWS, "stages": {"fit": fit}, "analyses": []})


def patching(**where):
    def sweep(model, count):
        patch = {"use": "patch", "source": "other", "site": "blocks.1.attn.hook_z", **where}
        arms = {f"cell{n}": {"interventions": [patch | {"id": f"p{n}"}]} for n in range(count)}
        stages = {"read": {"use": "forward", "probes": ["logit_diff"]}}
        result = pk.run({"model": model, "data": ROWS, "stages": stages, "arms": arms})
        assert set(result.cells["status"]) == {"ok"}

    return sweep


WORK = {
    "a greedy token": greedy,
    "a sampled token": sampled,
    "a steered token": steered,
    "a training step": training,
    "a patching cell": patching(positions=-1),
    "one of a head": patching(heads=1),
    "one of a slice": patching(positions="1:3"),
}


def waits(model, work):
    counts = []
    for size in (8, 24):
        pretend_device.syncs.clear()
        work(model, size)
        counts.append(Counter(pretend_device.syncs))
    return {where: count / 16 for where, count in (counts[1] - counts[0]).items()}


if __name__ == "__main__":
    model = tiny.model().to(pretend_device.install())
    for name, work in WORK.items():
        found = waits(model, work)
        print(f"{name:18} {sum(found.values()):5.2f}")
        for (kind, line), count in found.items() if "--where" in sys.argv else ():
            print(f"    {count:5.2f} {kind} at {line}")
