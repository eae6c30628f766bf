"""Results of decode sweeps, written by hand."""

from types import SimpleNamespace

import pandas as pd


def result(axes, cells, measures=()):
    """`cells` are (axis values, outputs) pairs; None for outputs is a failed cell. An output is a
    mapping with at least its `output`, whose words are its tokens."""
    table, outputs, vocabulary = [], [], {}
    for number, (values, written) in enumerate(cells):
        cell = {"cell": f"c{number}", "arm": "main", "seed": 0} | dict.fromkeys(axes) | values
        table.append(cell | {"error": "It broke." if written is None else None})
        for example, output in enumerate(written or ()):
            tokens = output["output"].split()
            ids = [vocabulary.setdefault(token, len(vocabulary)) for token in tokens]
            row = {"stage": "decode", "example": str(example), "input": f"input {example}"}
            outputs.append(cell | row | {"tokens": tokens, "output_ids": ids, "eos": True} | output)
    return SimpleNamespace(
        run={"shown_columns": list(pd.DataFrame(outputs))},
        axes=list(axes),
        cells=pd.DataFrame(table),
        outputs=pd.DataFrame(outputs),
        metrics=pd.DataFrame({"metric": list(measures), "stage": "decode"}),
    )
