"""Choices of one token or several, and answers that are cut to their first."""

import pytest
import torch

import probekit as pk
import tiny
from probekit import kit


def measured(rows, probe, model=None):
    stages = {"read": {"use": "forward", "probes": [probe]}}
    return pk.run({"model": model or tiny.model(), "data": rows, "stages": stages, "analyses": []})


def probability(prompt, answer):
    ids, start = tiny.ids(prompt + answer), len(prompt.split())
    p = tiny.module()(ids).logits[0, start - 1 : -1].softmax(1)
    return p.gather(1, ids[0, start:, None]).prod().item()


@pytest.mark.parametrize(("more", "first_token"), [("", False), (" home", False), (" home", True)])
def test_multiple_choice_ranks_sets_of_unequal_sizes(more, first_token):
    rows = [
        {"text": "the cat", "answer": [" sat", f" ran{more}", " sat"], "distractor": [" flew"]},
        {"text": "the cat", "answer": [" flew"], "distractor": [" sat", f" ran{more}"]},
    ]
    result = measured(rows, {"use": "multiple_choice", "first_token": first_token})
    for n, row in enumerate(rows):
        right, wrong = (
            [
                probability(row["text"], a.removesuffix(more) if first_token else a)
                for a in row[side]
            ]
            for side in ("answer", "distractor")
        )
        assert result.rows("choice_correct")["value"].iloc[n] == (max(right) > max(wrong))
        share = sum(right) / sum(right + wrong)
        assert result.rows("choice_share")["value"].iloc[n] == pytest.approx(share, rel=1e-4)


def test_a_decoders_first_token_is_scored_without_the_end_token():
    row, probe = {"text": "the cat", "answer": "sat on"}, {"use": "loss", "target": "answer"}
    found = measured([row], probe | {"first_token": True}, tiny.model("t5")).rows("loss")["value"]
    expected = tiny.module("t5")(tiny.ids("the cat"), labels=tiny.ids("sat")).loss
    torch.testing.assert_close(found.item(), expected.item(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_first_token_that_tells_nothing_is_refused():
    row = {"text": "the cat", "answer": " sat on", "distractor": " sat under"}
    with pytest.raises(pk.InputError, match="same first token"):
        measured([row], {"use": "logit_diff", "first_token": True})
    tokenizer = kit.Pretrained("distilbert/distilgpt2").tokenizer()
    model = pk.wrap(tiny.module(vocab_size=50257), tokenizer)
    with pytest.raises(pk.InputError, match="only a space"):
        model.find_answers([{"text": "A:", "a": "  yes"}], kit.Answers("a", first_token=True))
