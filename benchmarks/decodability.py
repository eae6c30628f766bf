"""Time `decodability` against one plain batched forward pass plus scikit-learn's fits.

    python benchmarks/decodability.py TABLE.csv --text statement --group city

The plain way takes the last token of every layer from `output_hidden_states`, and fits a pipeline on
the same folds. It is timed with the fits that give one score a layer, and then with all of those
that the probe's results need: the choice of a layer inside each fold, and the two controls.
Times are CPU seconds on one thread.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import probekit as pk
from probekit_basics.decodability.probe import Decodability

SECONDS: dict[str, float] = {}


@contextmanager
def timed(name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    SECONDS[name] = time.process_time() - start
    print(f"{name:<40}{SECONDS[name]:7.1f} s", flush=True)


def plain_forward(model: pk.Model, texts: list[str]) -> np.ndarray:
    """`[layer, example, width]`. The last layer's is after the final norm."""
    tokenizer, parts = model.tokenizer, []
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
    for start in range(0, len(texts), 64):
        batch = tokenizer(texts[start : start + 64], padding=True, return_tensors="pt")
        states = model.module(**batch, output_hidden_states=True).hidden_states[1:]
        last = batch.attention_mask.sum(1) - 1
        parts.append(torch.stack(states)[:, torch.arange(len(last)), last])
    return torch.cat(parts, 1).numpy()


def pipeline(first: Any = None) -> Any:
    return make_pipeline(first or StandardScaler(), LogisticRegression(max_iter=1000))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table")
    parser.add_argument("--text", default="text")
    parser.add_argument("--group", default="group")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    given = parser.parse_args()
    table = pd.read_csv(given.table).rename(columns={given.text: "text", given.group: "group"})
    texts, labels = list(table["text"]), table["label"].to_numpy()
    model, probe = pk.wrap(given.model), Decodability()
    torch.set_num_threads(1)
    with torch.no_grad(), threadpool_limits(1):
        model(texts[:8])  # so that neither side pays for paging in the weights
        with timed("decodability"):
            rows = pd.DataFrame(probe.measure(pk.Cell(model, pk.Data.of(table))))
        folds = rows[rows["metric"] == "correct"]["fold"].to_numpy(int)
        split = PredefinedSplit(folds)
        with timed("plain forward pass"):
            layers = plain_forward(model, texts)
        with timed("fits: each layer"):
            plain = [cross_val_predict(pipeline(), x, labels, cv=split) == labels for x in layers]
        with timed("fits: choice of layer, and controls"):
            for pair in combinations(np.unique(folds), 2):
                held = np.isin(folds, pair)
                for x in layers:
                    pipeline().fit(x[~held], labels[~held]).predict(x[held])
            best = layers[np.mean(plain, 1).argmax()]
            for random in map(np.random.default_rng, range(probe.shuffles)):
                shuffled = table.groupby("group")["label"].transform(random.permutation)
                cross_val_predict(pipeline(), best, shuffled, cv=split)
            words = CountVectorizer(binary=True, analyzer=model.tokenizer.tokenize)
            cross_val_predict(pipeline(words), texts, labels, cv=split)
    ours, forward, each, rest = SECONDS.values()
    print(f"ratio to the pass and the same fits:       {ours / (forward + each + rest):.2f}")
    print(f"ratio to the pass and each layer's alone:  {ours / (forward + each):.2f}")
    print("accuracy by layer:", rows[rows["metric"] == "site_accuracy"]["value"].round(4).tolist())
    print("the plain way's:  ", np.mean(plain, 1).round(4).tolist())
    print(rows.groupby("metric")["value"].mean().filter(regex="accuracy$").round(4).to_string())


if __name__ == "__main__":
    main()
