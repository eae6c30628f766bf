"""A tiny loop of writing, scoring and filtering, for the tests of outputs as data."""

import probekit as pk
import small
import stoppable

SITE = "blocks.1.hook_resid_post"
WHERE = "(late > 0.4) == (persona == 'big') and len(output_ids) > 0"


class Late(pk.Probe):
    """The share of an output's tokens that come late in the vocabulary."""

    metrics = ("late",)
    start: int = 14

    def measure(self, cell):
        small.note("scored")
        for output in cell.outputs:
            ids = output["output_ids"]
            value = sum(token >= self.start for token in ids) / max(len(ids), 1)
            yield {"metric": "late", "value": value, "example": output["example"]}


def table(count=12, **options):
    rows = [{"question": row["text"]} for row in stoppable.examples(count)]
    derive = {"persona": {"each": ["big", "small"]}, "text": "{persona} {question}"}
    return {"use": "table", "rows": rows, "derive": derive, "test": count // 3} | options


def write(**options):
    stage = {"use": "generate", "split": "train", "samples": 3, "temperature": 1}
    return stage | {"max_new_tokens": 5, "probes": [Late()]} | options


def outputs(source="write", **options):
    return {"use": "outputs", "from": source} | options


def read(*probes, **data):
    return {"use": "forward", "data": outputs(**data), "probes": list(probes or ["loss"])}


def find(**data):
    sides = {"toward": {"persona": "big"}, "away": {"persona": "small"}}
    probe = {"use": "direction", "site": SITE, "positions": "generated", "pool": "mean"} | sides
    return read(probe, **{"where": WHERE} | data)


def recipe(stages, *interventions, **more):
    parts = {"model": stoppable.Tiny(), "data": table(), "stages": {"write": write()} | stages}
    return parts | {"interventions": list(interventions), "analyses": [], "threads": 1} | more


def written(result, stage="write", **chosen):
    rows = result.outputs.to_dict("records")
    chosen["stage"] = stage
    return [row for row in rows if all(row[name] == value for name, value in chosen.items())]


def student(**options):
    data = outputs(where="len(output_ids) > 0")
    return {"use": "train", "data": data, "steps": 2, "mode": "eval"} | options
