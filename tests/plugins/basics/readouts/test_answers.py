"""Answers are scored with the tokens that they have in the whole text, by three kinds of tokenizer."""

import warnings

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import probekit as pk
import tiny
from probekit import kit

CORPUS = ["Madrid is the capital of Spain", "Q: is it? A: yes", "the year 1732 to 1745", "no Peru"]
KINDS = {
    "byte-level": (
        models.BPE,
        trainers.BpeTrainer,
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    ),
    "sentencepiece": (
        models.BPE,
        trainers.BpeTrainer,
        pre_tokenizers.Metaspace(),
        decoders.Metaspace(),
    ),
    "wordpiece": (
        models.WordPiece,
        trainers.WordPieceTrainer,
        pre_tokenizers.BertPreTokenizer(),
        decoders.WordPiece(),
    ),
}


@pytest.fixture(scope="module", params=KINDS)
def model(request):
    kind, trainer, splitter, decoder = KINDS[request.param]
    bare = Tokenizer(kind(unk_token="<unk>"))
    bare.pre_tokenizer, bare.decoder = splitter, decoder
    bare.train_from_iterator(
        CORPUS, trainer(vocab_size=66, special_tokens=tiny.SPECIAL, show_progress=False)
    )
    named = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bare, **named)
    return pk.wrap(tiny.module(vocab_size=len(tokenizer)), tokenizer)


def log_prob(model, prompt, whole):
    """Of the tokens by which `whole` is longer than `prompt`."""
    ids, start = model.tokenizer.encode(whole), len(model.tokenizer.encode(prompt))
    scores = model.module(torch.tensor([ids])).logits[0].log_softmax(1)
    return sum(scores[at - 1, ids[at]].item() for at in range(start, len(ids)))


def measured(model, data, *probes):
    stages = {"read": {"use": "forward", "probes": list(probes)}}
    with warnings.catch_warnings(action="ignore"):
        return pk.run({"model": model, "data": data, "stages": stages, "analyses": []})


@pytest.mark.parametrize(("after", "before"), [("", " "), ("", ""), (" ", "")])
def test_the_space_may_be_stored_on_either_side_or_not_at_all(model, after, before):
    prompt = "Madrid is the capital of"
    row = {"text": prompt + after, "answer": before + "Spain", "distractor": before + "no Peru"}
    result = measured(model, [row], "logit_diff", {"use": "loss", "target": "answer"})
    right, wrong = (log_prob(model, prompt, f"{prompt} {each}") for each in ("Spain", "no Peru"))
    assert result.rows("logit_diff")["value"].item() == pytest.approx(right - wrong, abs=1e-4)
    assert result.rows("log_prob")["value"].item() == pytest.approx(right, abs=1e-4)
    assert bool(result.run["notes"]) == (after + before == "")


def test_sets_of_answers_give_the_difference_of_their_probabilities(model):
    prompt, sets = "Q: is it? A:", {"answer": [" yes", " is it"], "distractor": [" no", " Peru"]}
    probe = {"use": "probability", "distractor": "distractor"}
    found = measured(model, [{"text": prompt, **sets}], probe).rows("prob_diff")["value"].item()
    p = [
        torch.tensor([log_prob(model, prompt, prompt + a) for a in s]).exp() for s in sets.values()
    ]
    assert found == pytest.approx((p[0].sum() - p[1].sum()).item(), rel=1e-3)


def test_a_minimal_pair_compares_whole_sentences(model):
    row = {"text": "the year 1732", "bad": "the capital of Peru"}
    found = measured(model, [row], {"use": "minimal_pair", "bad": "bad"}).rows("log_prob_diff")
    first = model.tokenizer.decode(model.tokenizer.encode("the year")[:1])
    good, bad = (log_prob(model, first, text) for text in row.values())
    assert found["value"].item() == pytest.approx(good - bad, abs=1e-4)


@pytest.fixture(scope="module")
def with_gpt2s_tokens():
    tokenizer = kit.Pretrained("distilbert/distilgpt2").tokenizer()
    return pk.wrap(tiny.module(vocab_size=50257), tokenizer)


@pytest.mark.parametrize(
    ("prompt", "answer", "gap"),
    [
        ("the capital of", "Spain", " "),
        ("A:", "yes", " "),
        ("The ticket costs", "$5", " "),
        ("two minus seven is", "-5", " "),
        ("from 1732 to 17", "45", ""),
        ("x = np.", "array", ""),
        ("The capital is Par", "is", ""),
        ("法国的首都是", "巴黎", ""),
    ],
)
def test_a_space_is_put_in_only_between_two_words(with_gpt2s_tokens, prompt, answer, gap):
    model = with_gpt2s_tokens
    with warnings.catch_warnings(action="ignore"):
        feed = model.feed([{"text": prompt, "answer": answer}], target="answer")
    assert model.tokenizer.decode(feed.ids[0]) == prompt + gap + answer


def test_two_probes_of_one_metric_are_told_apart():
    row = {"text": "the cat", "a": " sat", "b": " ran"}
    probes = [{"use": "loss", "target": name, "name": name} for name in "ab"]
    result = measured(model := tiny.model(), [row], *probes)
    for name in "ab":
        expected = log_prob(model, "the cat", "the cat" + row[name])
        assert result.rows("log_prob", probe=name)["value"].item() == pytest.approx(
            expected, abs=1e-4
        )


def test_stop_ends_an_output_and_any_accepted_reference_counts():
    model = tiny.model()
    words = model.generate(["the cat"], 6, stop_at_eos=False)[0].split()
    cut = next(n for n, word in enumerate(words) if n and word not in words[:n])
    row = {"text": "the cat", "reference": ["zebra", " ".join(words[:cut])]}
    probe = {"use": "exact_match", "max_new_tokens": 6}
    assert measured(model, [row], probe | {"stop": words[cut]}).metrics["value"].item() == 1
    assert measured(model, [row], probe).metrics["value"].item() == 0


@pytest.mark.parametrize("method", ["mean", "resample"])
def test_reference_examples_lose_their_last_space_with_the_prompts(model, method):
    ablate = {"use": "ablate", "method": method, "site": "blocks.1.hook_resid_pre", "positions": -1}
    found = []
    for after, before in ((" ", ""), ("", " ")):
        data = [{"text": t + after, "answer": before + "Spain"} for t in ("the year", "no Peru is")]
        stages = {"read": {"use": "forward", "probes": [{"use": "loss", "target": "answer"}]}}
        recipe = {"model": model, "data": data, "stages": stages, "interventions": [ablate]}
        found.append(pk.run(recipe | {"analyses": []}).rows("log_prob")["value"].tolist())
    assert found[0] == pytest.approx(found[1], abs=1e-5)


def test_prompts_that_bring_their_space_do_not_keep_it_from_the_others():
    rows = [{"text": "the cat" + end, "answer": "sat"} for end in ("", " ", " ")]
    with pytest.warns(UserWarning, match="A space was put"):
        feed = tiny.model().feed(rows, target="answer")
    assert feed.ids.tolist() == tiny.ids("the cat sat").tolist() * 3
