"""Running many cases at once, in a recipe or from Python, and reading every number that they give."""

import re
import tempfile
import warnings
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import datasets
import pandas as pd
import torch

import probekit as pk
from matrix.cases import created, needed, written
from matrix.memory import passes_of_at_most
from matrix.subjects import NEW_TOKENS, Subject, ids
from probekit.components.registry import Registry
from probekit.ground.errors import cause
from probekit.model import runner_of
from probekit.report.findings import as_data

RATE = 0.3


def edit(subject, factor=-2):
    """What the probes are to notice."""
    return {"use": "scale", "site": subject.name("<branch>"), "factor": factor, "positions": "1:"}


@dataclass(frozen=True)
class Trial:
    """One way to ask. An outcome is a dict of numbers by (example, what), or an error's message."""

    subject: Subject
    data: object
    folder: Path
    share: bool = True
    cache: bool = True
    by_path: bool = False
    batch_tokens: int | None = None
    """Given to every stage. A larger pass fails its cell."""
    room: int | None = None
    """A larger pass runs out of memory."""
    factors: tuple = (-2,)
    """A probe is measured under `edit` with each of them, in cells that can share a batch.
    Only readouts do share one, so the others take no more than two."""

    def outcomes(self, kind, cases):
        groups = {}
        for case in cases:
            key = case.trains if kind == "interventions" else _company(case)
            groups.setdefault(key, []).append(case)
        found = {}
        for group in groups.values():
            found |= self._together(kind, group)
        return found

    def _together(self, kind, cases):
        """If the recipe fails as a whole, halve it until the case to blame is alone."""
        try:
            with warnings.catch_warnings(action="ignore"):
                return (
                    self._interventions(cases) if kind == "interventions" else self._probes(cases)
                )
        except Exception as error:
            if len(cases) == 1:
                return {cases[0].name: cause(error)}
        half = len(cases) // 2
        return self._together(kind, cases[:half]) | self._together(kind, cases[half:])

    def _run(self, stages, arms, out=None):
        given = {"inputs": self.subject.inputs}
        if self.batch_tokens:
            given["batch_tokens"] = self.batch_tokens
        recipe = {
            "model": self.subject.model,
            "data": self.data,
            "stages": {name: stage | given for name, stage in stages.items()},
            "arms": {name: {"interventions": items} for name, items in arms.items()},
            "analyses": [],
        }
        with ExitStack() as stack:
            if self.batch_tokens:
                stack.enter_context(passes_of_at_most(self.batch_tokens, AssertionError))
            if self.room:
                stack.enter_context(passes_of_at_most(self.room, torch.OutOfMemoryError))
            result = pk.run(recipe, out, share=self.share)
        for note in result.run["notes"]:
            assert "a shared batch failed" not in note, note
        return result

    def _new_folder(self):
        return Path(tempfile.mkdtemp(dir=self.folder))

    def _writing(self):
        options = {"max_new_tokens": NEW_TOKENS, "candidates": 1, "cache": self.cache}
        return {"use": "generate", **options}

    def _interventions(self, cases):
        stages = {}
        if cases[0].trains:
            stages["learn"] = {
                "use": "train",
                "steps": 1,
                "mode": "eval",
                "objective": {"use": "maximise", "metric": "logit_diff"},
                "optimizers": [{"use": "sgd", "lr": RATE}],
            }
        stages["read"] = {"use": "forward", "probes": ["logit_diff"]}
        if self.subject.generates:
            stages["read"]["probes"].append({"use": "loss", "target": "said"})
        if self.subject.generates and not cases[0].trains:
            stages["write"] = self._writing()
        arms = {case.name: self._items(case) for case in cases}
        result = self._run(stages, arms)
        errors = {cell["arm"]: cell["error"] for cell in result.run["cells"]}
        rows, outputs = _by(result.metrics, "arm"), _by(result.outputs, "arm")
        return {
            arm: errors[arm] or self._numbers(rows[arm]) | _generated(outputs.get(arm, ()))
            for arm in arms
        }

    def _items(self, case):
        """A case without `use` is a control, which has only what the others need."""
        needs = needed(case, self.subject)
        items = [*needs, written(case, self.subject, self.by_path)] if case.use else needs
        return [{"during": ["learn", "read"]} | item for item in items] if case.trains else items

    def _probes(self, cases):
        stages = {}
        for case in cases:
            stage = self._writing() if case.generates else {"use": "forward"}
            stages[case.name] = stage | {
                "split": "test",
                "probes": [written(case, self.subject, self.by_path)],
            }
        needs = needed(cases[0], self.subject)
        factors = self.factors if _is_readout(cases[0]) else self.factors[:2]
        arms = {f"by{factor}": [*needs, edit(self.subject, factor)] for factor in factors}
        result = self._run(stages, arms, self._new_folder() if _writes(cases[0]) else None)
        for cell in result.run["cells"]:
            if cell["error"]:
                raise pk.ProbekitError(cell["error"])
        rows = _by(result.metrics, "stage")
        found = {name: self._numbers(rows.get(name, ()), by_arm=True) for name in stages}
        for entry in result.run.get("artifacts", ()):
            for arm in (c["arm"] for c in result.run["cells"] if c["id"] in entry["cells"]):
                found[entry["stage"]] |= self._tensors(result.read_artifact(entry), arm)
        for name in (name for name in stages if not found[name]):
            for arm in arms:
                shown = [f for f in result.shown if f"Stage {name}, cell {arm}" in f["caption"]]
                found[name] |= _drawn(shown, arm)
        return found

    def _numbers(self, rows, by_arm=False):
        found = {}
        for row in rows:
            about = {
                column: self._named(value)
                for column, value in row.items()
                if column not in _NOT_ABOUT and not pd.isna(value)
            }
            if pd.isna(row.get("example")) and not pd.isna(row.get("group")):
                about["group"] = row["group"]
            example = None if pd.isna(row.get("example")) else row["example"]
            key = example, row["arm"] if by_arm else None, row["metric"], *sorted(about.items())
            assert key not in found, f"two rows for {key}"
            found[key] = float(row["value"])
        return found

    def _tensors(self, artifact, arm):
        if artifact.folder:
            return {
                (row["example"], arm, row["position"], self._named(name), index): value
                for row in datasets.load_from_disk(artifact.folder).to_list()
                for name, values in row.items()
                if name not in ("example", "position", "token")
                for index, value in enumerate(values if isinstance(values, list) else [values])
            }
        return {
            (None, arm, self._named(name), index): value
            for name, tensor in artifact.items()
            for index, value in enumerate(torch.as_tensor(tensor).flatten().tolist())
        }

    def _named(self, value):
        """A module path as its site's name, and 1.0 as 1, since a column's type follows its table."""
        if not isinstance(value, str):
            return f"{value:g}"
        for name, path in self.subject.places.values():
            value = re.sub(rf"^{re.escape(path)}(?=$|\[)", name, value)
        return value

    # From Python

    def from_python(self, kind, case):
        model = self.subject.in_python
        read = self._python_intervention if kind == "interventions" else self._python_probe
        fork = model.fork()
        try:
            with warnings.catch_warnings(action="ignore"), runner_of(model).added.temporary():
                return read(model, case)
        except Exception as error:
            return cause(error)
        finally:
            fork.restore()

    def _python_intervention(self, model, case):
        rows, items = self.data["test"], self._items(case)
        first, later = [], []
        for item in items:
            (first if "learn" in item.pop("during", ["learn"]) else later).append(item)
        with ExitStack() as stack:
            stack.enter_context(self._under(model, first))
            if case.trains:
                self._learn(model)
            stack.enter_context(self._under(model, later))
            with torch.no_grad():
                values = pk.Metric(use="logit_diff")(model, rows).tolist()
            found = {
                (row["id"], None, "logit_diff"): value
                for row, value in zip(rows, values, strict=True)
            }
            if self.subject.generates and not case.trains:
                found |= _generated(_outputs(model, rows))
        return found

    def _under(self, model, items):
        return model.intervene(*(created("interventions", i) for i in items), data=self.data)

    def _learn(self, model):
        optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
        (-pk.Metric(use="logit_diff")(model, self.data["train"]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

    def _python_probe(self, model, case):
        probe, arm = created("probes", written(case, self.subject)), f"by{self.factors[0]}"
        items = [*needed(case, self.subject), edit(self.subject)]
        rows, shown, found = [], [], {}
        with self._under(model, items), model.evaluating():
            outputs = _outputs(model, self.data["test"]) if case.generates else ()
            cell = pk.Cell(model, pk.Data(self.data), "test", stage=case.name)
            cell = replace(
                cell, outputs=outputs, generates=case.generates, files=self._new_folder()
            )
            probe.check(cell)
            measure = _read if isinstance(probe, pk.Readout) else type(probe).measure
            for made in measure(probe, cell):
                if isinstance(made, pk.Artifact):
                    found |= self._tensors(made, arm)
                elif isinstance(made, dict):
                    rows.append(made | {"arm": arm})
                else:
                    shown.append(as_data(made))
        return found | self._numbers(rows, by_arm=True) or _drawn(shown, arm)


_NOT_ABOUT = (
    "cell",
    "arm",
    "seed",
    "stage",
    "step",
    "epoch",
    "example",
    "group",
    "metric",
    "value",
)
_NOT_ABOUT += ("low", "high", "at_site")


def _read(probe, cell):
    """A readout's rows, by way of `pk.Metric`, which takes one of them at a time."""
    seen = []

    class Spy(type(probe)):
        def read(self, reading):
            seen[:] = super().read(reading)
            return seen[:1]

        def combine(self, model, examples, values):
            seen[:] = super().combine(model, examples, values)
            return seen[:1]

    options = {name: getattr(probe, name) for name in probe.model_fields_set}
    pk.Metric(use=Spy(**options))(cell.model, cell.examples)
    for row in seen:
        for index, value in enumerate(row["value"].tolist()):
            own = {name: x[index] for name, x in row.items() if isinstance(x, list)}
            yield row | own | {"example": cell.examples[index]["id"], "value": value}


def _company(case):
    """Equal for the probes that can be in one recipe."""
    return repr(case.needs), _writes(case), _is_readout(case)


def _is_readout(case):
    return issubclass(Registry().find("probes", case.use), pk.Readout)


def _writes(case):
    return Registry().find("probes", case.use).writes_files


def _by(table, column):
    groups = {}
    for row in table.to_dict("records"):
        groups.setdefault(row[column], []).append(row)
    return groups


def _outputs(model, rows):
    """As a `generate` stage gives them to its probes."""
    outputs = []
    for row, text in zip(rows, model.generate(rows, NEW_TOKENS), strict=True):
        output = {"example": row["id"], "input": row["text"], "output": text}
        outputs.append(output | {"output_ids": ids(text), "eos": len(ids(text)) < NEW_TOKENS})
    return outputs


def _generated(outputs):
    found = {}
    for output in outputs:
        example, tokens = output["example"], output["output_ids"]
        found[example, None, "length"] = len(tokens)
        found |= {(example, None, "token", step): token for step, token in enumerate(tokens)}
        entropies = output["steps"]["entropy"] if "steps" in output else ()
        found |= {(example, None, "entropy", step): x for step, x in enumerate(entropies)}
    return found


def _drawn(findings, arm):
    """For a probe that gives nothing but charts, the numbers in them."""
    return {(None, arm, "drawn", index): x for index, x in enumerate(_floats(findings))}


def _floats(value):
    if isinstance(value, float):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _floats(part)
