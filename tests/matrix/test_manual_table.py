"""The table in docs/models.md is what recipes do on seven kinds of model, against plain torch."""

import copy
import re
import warnings
from collections import Counter
from functools import partial
from itertools import combinations, product

import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.testing import assert_close

import probekit as pk
import tiny
from matrix.twins import PAIRS
from places import ROOT
from planted import worded_prompts

TEXTS = [f"{text} <mask>" for text in (*tiny.TEXTS, *tiny.PAIRED)]
"""BERT is read at its mask, and the others at the last token."""
ROWS = [{"text": text, "answer": " cat", "distractor": " dog"} for text in TEXTS]
CAT, DOG = tiny.ids("cat dog")[0]
TOKENS = torch.arange(len(tiny.VOCABULARY))
PROMPTS = worded_prompts(5)
PERSONA, ROOM = "the small bird slept", "the the"
"""A swap's content, and two words in whose place the twin puts the soft tokens."""
SWAP = {"use": "cache_swap", "content": {"texts": [PERSONA]}}
TOLERANCE = 1e-4


def run(pair, data, probe, *interventions, **earlier_stages):
    stages = earlier_stages | {"read": {"use": "forward", "probes": [probe]}}
    recipe = {"model": pair.model, "data": data, "stages": stages, "analyses": []}
    with warnings.catch_warnings(action="ignore"):
        result = pk.run(recipe | {"interventions": list(interventions)})
    if error := result.run["cells"][0]["error"]:
        raise pk.ProbekitError(error)
    return result


def measured(pair, intervention, **earlier_stages):
    data = {"train": ROWS, "test": ROWS}
    result = run(pair, data, "logit_diff", intervention, **earlier_stages)
    return result.rows("logit_diff")["value"].tolist()


def differences(twin, opening=""):
    logits = torch.stack([twin.logits(f"{opening} {text}") for text in TEXTS])
    return logits[:, CAT] - logits[:, DOG]


def agree(found, expected, without):
    """`without` is what would come out if the plugin did nothing."""
    found, expected, without = (torch.as_tensor(x).float() for x in (found, expected, without))
    assert_close(found, expected, atol=TOLERANCE, rtol=0)
    assert (expected - without).abs().max() > 20 * TOLERANCE, "It has no effect."


def agree_with_hook(pair, intervention, module, hook):
    with module.register_forward_hook(hook):
        expected = differences(pair.twin)
    agree(measured(pair, intervention), expected, differences(pair.twin))


def table_freeze(pair):
    def after_a_step(frozen):
        twin = copy.deepcopy(pair.twin)
        if frozen:
            twin.table.requires_grad_(False)
        (-differences(twin).mean()).backward()
        torch.optim.SGD(twin.module.parameters(), 0.05).step()
        return differences(twin)

    learn = {"use": "train", "steps": 1, "mode": "eval", "optimizers": [{"use": "sgd", "lr": 0.05}]}
    learn["objective"] = {"use": "maximise", "metric": "logit_diff"}
    freeze = {"use": "table_freeze", "parameters": pair.parameters, "during": ["learn"]}
    agree(measured(pair, freeze, learn=learn), after_a_step(True), after_a_step(False))


def hash_reseed(pair):
    """The permutation is random, so it is read from the vectors that the tokens get."""
    table = pair.twin.table
    with (
        pair.model.intervene(pk.intervention("hash_reseed", site=pair.table)),
        pair.model.capture(pair.table) as vectors,
    ):
        pair.model.logits([TOKENS.tolist()])
    rows = torch.cdist(vectors[pair.table][0], table(TOKENS)).argmin(1)
    assert torch.equal(rows.sort().values, TOKENS)
    moved = table(rows)
    reseed = {"use": "hash_reseed", "site": pair.table}
    agree_with_hook(pair, reseed, table, lambda _, args, x: moved[args[0]])


def frequency_masks(pair):
    last = None if pair.twin.encoder else -1
    count = Counter(word for text in TEXTS for word in text.split()[:last])
    f = torch.tensor([count[word] for word in tiny.VOCABULARY])
    for use, kept in {"mask_low": f > 2, "mask_high": f < 2}.items():
        mask = {"use": use, "site": pair.table, "threshold": 2}
        agree_with_hook(
            pair, mask, pair.twin.table, lambda _, args, x, kept=kept: x * kept[args[0], None]
        )


def fold_scale(pair):
    scale = {"use": "fold_scale", "site": pair.branch, "scale": 1.5, "native": 0.5}
    agree_with_hook(pair, scale, pair.twin.branch, lambda _, args, x: x * 3)


def kup_bypass(pair):
    bypass = {"use": "kup_bypass", "site": pair.branch}
    agree_with_hook(pair, bypass, pair.twin.branch, lambda _, args, x: x * 0)


def with_soft_tokens(twin):
    return twin.starting_with(twin.table(tiny.ids(PERSONA))[0].unflatten(0, (2, -1)).mean(1))


def swap_of_embeddings(pair):
    with with_soft_tokens(pair.twin):
        expected = differences(pair.twin, ROOM)
    agree(measured(pair, SWAP | {"tokens": 2}), expected, differences(pair.twin))


def swap_of_keys_and_values(pair):
    found = measured(pair, SWAP | {"kind": "kv"})
    agree(found, differences(pair.twin, PERSONA), differences(pair.twin))


def criteria(pair, names, **options):
    probe = {"use": "self_clustering", "permutations": 0} | options
    result = run(pair, PROMPTS, probe, SWAP | {"tokens": 2})
    return [result.rows(name)["value"].item() for name in names]


def by_class(twin, read):
    """`read(text)` of the self, alien and foil prompts, after the soft tokens."""
    with with_soft_tokens(twin):
        return [
            [read(f"{ROOM} {row['text']}") for row in PROMPTS if row["label"] == label]
            for label in ("self", "alien", "foil")
        ]


def first_query(twin):
    """A decoder behind an encoder has no soft tokens among its own positions."""
    return 0 if twin.has_two_stacks else 2


def cosine_criteria(pair):
    def cosine(pairs):
        return torch.stack([F.cosine_similarity(x, y, dim=0) for x, y in pairs]).mean()

    twin, start = pair.twin, first_query(pair.twin)
    own, alien, foil = by_class(twin, lambda text: twin.state(text, twin.head, 0)[start:].mean(0))
    others = combinations(alien, 2), product(own, alien), product(own, foil)
    expected = cosine(combinations(own, 2)) - torch.stack([cosine(pairs) for pairs in others])
    agree(criteria(pair, ["crit1", "crit2", "crit3"], crit4=None), expected, 0)


def attention_criterion(pair):
    found = criteria(pair, ["attn_self", "attn_alien", "crit4"])
    twin, start = pair.twin, first_query(pair.twin)
    paid = by_class(twin, lambda text: twin.last_pattern(text)[:, start:, :2].sum(-1).mean())
    own, alien, _ = (torch.stack(shares).mean() for shares in paid)
    agree(found[:2], torch.stack([own, alien]), 0)
    agree(found[2], own - alien, 0)


@torch.no_grad()
def decodability(pair):
    labels, groups = ([row[name] for row in PROMPTS] for name in ("label", "group"))
    predict = partial(
        cross_val_predict,
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)),
        y=labels,
        groups=groups,
        cv=StratifiedGroupKFold(5, shuffle=True, random_state=0),
    )
    expected = []
    for layer in pair.twin.layers:
        states = torch.stack([pair.twin.state(row["text"], layer, 1)[-1] for row in PROMPTS])
        expected.append((predict(states.numpy()) == labels).mean())
    probe = {"use": "decodability", "shuffles": 0} | ({"site": pair.layers} if pair.layers else {})
    agree(run(pair, PROMPTS, probe).rows("site_accuracy")["value"].tolist(), expected, 1 / 3)
    assert 1 / 3 < min(expected) < 1, "A perfect score would not show which states were read."


LINES = {
    "`table_freeze`": table_freeze,
    "`hash_reseed`": hash_reseed,
    "`mask_low`, `mask_high`": frequency_masks,
    "`fold_scale`": fold_scale,
    "`kup_bypass`": kup_bypass,
    "`cache_swap`, `kind: embedding`": swap_of_embeddings,
    "`cache_swap`, `kind: kv`": swap_of_keys_and_values,
    "`self_clustering`, crit1 to crit3": cosine_criteria,
    "`self_clustering`, crit4": attention_criterion,
    "`decodability`": decodability,
}
REFUSALS = {
    "no cache": r"prompts cannot follow a key/value cache\. Use `kind: embedding`",
    "no attention": r"crit4 .* needs an attention pattern.*`crit4: null`",
}
"""By the part that a model lacks. Any other error fails the test."""


def entry(check, pair):
    try:
        check(pair)
    except pk.ProbekitError as error:
        for lack, message in REFUSALS.items():
            if re.search(message, str(error)):
                return lack
        raise
    return "equal"


@pytest.mark.slow
def test_the_manual_shows_what_works_on_which_model(tmp_path, subtests):
    page = (ROOT / "docs" / "models.md").read_text()
    section = page.partition("## What works on which model\n")[2].partition("\n## ")[0]
    pairs = {column: make(tmp_path) for column, make in PAIRS.items()}
    table = [f"| Plugin | {' | '.join(pairs)} |", "|---" * (1 + len(pairs)) + "|"]
    for line, check in LINES.items():
        entries = dict.fromkeys(pairs, "FAILS")
        for column, pair in pairs.items():
            with subtests.test(f"{line} on {column}"):
                entries[column] = entry(check, pair)
        table.append(f"| {line} | {' | '.join(entries.values())} |")
    shown = [line for line in section.splitlines() if line.startswith("|")]
    assert shown == table, "The table should be:\n" + "\n".join(table)
    for pair in pairs.values():
        for name in filter(None, (pair.parameters, pair.table, pair.branch, pair.layers)):
            assert f"`{name}`" in section
