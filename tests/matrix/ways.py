"""The ways of asking one question. Each turns the plain trial into one that must answer the same."""

import json
from dataclasses import replace

import datasets
import pandas as pd

from matrix.memory import FEW
from matrix.subjects import OPENING, ids

JOINED = "{% for message in messages %}{{ message.content }} {% endfor %}"
"""A chat template under which a chat has the tokens of its turns, and no others."""
PROMPTS, ANSWERS = ("text", "other", "sentence"), ("answer", "distractor", "said", "likeliest")


def alone(trial):
    return _with_test(trial, trial.data["test"][:1])


def reordered(trial):
    """The first row stays, since some probes show only that."""
    first, *others = trial.data["test"]
    return _with_test(trial, [first, *reversed(others)])


def unshared(trial):
    return replace(trial, share=False)


def uncached(trial):
    return replace(trial, cache=False)


def few_tokens(trial):
    return replace(trial, batch_tokens=FEW)


def out_of_memory(trial):
    return replace(trial, room=FEW)


def by_path(trial):
    return replace(trial, by_path=True)


def as_ids(trial):
    def change(row):
        row = row | {name: ids(row[name]) for name in (*PROMPTS, *ANSWERS)}
        row["ids"] = row.pop("text")
        return row

    return replace(trial, data=_changed(trial.data, change))


def as_chats(trial):
    """Its template asks for the date, as those of Llama 3.2 and gpt-oss do."""
    subject = trial.subject.reading("{% set today = strftime_now('%d') %}" + JOINED)
    system = {"role": "system", "content": OPENING}
    return _prompted(trial, subject, lambda rest: [system, {"role": "user", "content": rest}])


def as_chats_under_system(trial):
    subject = trial.subject.reading(JOINED, system=OPENING)
    return _prompted(trial, subject, lambda rest: [{"role": "user", "content": rest}])


def under_template_options(trial):
    subject = trial.subject.reading("{{ opening }} " + JOINED, chat={"opening": OPENING})
    return _prompted(trial, subject, lambda rest: rest)


def from_csv(trial):
    return _from_table(trial, table(_flat(trial.data), "csv", trial.folder))


def _nested(source):
    """Other sources can hold lists, so there the answers are members of one."""

    def way(trial):
        rows = _flat(trial.data)
        for row in rows:
            row["choices"] = [row.pop("answer"), row.pop("distractor")]
        derived = {"derive": {"answer": "choices.0", "distractor": "choices.1"}}
        return _from_table(trial, table(rows, source, trial.folder) | derived)

    return way


def table(rows, source, folder):
    """A recipe's `data`."""
    path = folder / f"rows.{'parquet' if source == 'frame' else source}"
    if source == "dataset":
        return {"use": "table", "rows": datasets.Dataset.from_list(rows)}
    if source == "csv":
        pd.DataFrame(rows).to_csv(path, index=False)
    elif source == "jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        pd.DataFrame(rows).to_parquet(path)
    if source == "frame":
        return {"use": "table", "rows": pd.read_parquet(path)}
    return {"use": "table", "path": path}


SOURCES = ("csv", "jsonl", "parquet", "frame", "dataset")
WAYS = {
    way.__name__: way
    for way in (
        *(alone, reordered, unshared, uncached, few_tokens, out_of_memory, by_path),
        *(as_ids, as_chats, as_chats_under_system, under_template_options, from_csv),
    )
} | {f"from_{source}": _nested(source) for source in SOURCES[1:]}


def _with_test(trial, rows):
    return replace(trial, data=trial.data | {"test": rows})


def _changed(data, change):
    return {split: [*map(change, rows)] for split, rows in data.items()}


def _prompted(trial, subject, prompt):
    def change(row):
        return row | {name: prompt(row[name].removeprefix(f"{OPENING} ")) for name in PROMPTS}

    return replace(trial, subject=subject, data=_changed(trial.data, change))


def _flat(data):
    return [row | {"part": split} for split, rows in data.items() for row in rows]


def _from_table(trial, source):
    return replace(trial, data=source | {"split": "part"})
