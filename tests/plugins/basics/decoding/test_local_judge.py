import math
import string
import warnings

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models

import probekit as pk
import tiny
from probekit import kit

LETTERS = [*string.digits, *string.ascii_lowercase, *" \n<>|/{}"]
SPECIAL = ["<|pad|>", "<|end|>", "<|user|>"]
TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}<|end|>{% endfor %}\n"
RUBRIC = "rate this answer to a question\n{text}\n{output}\nscore\n"
DIGITS = slice(3, 13)


def letters(template=None):
    """A token for each character, so that numbers have several."""
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *LETTERS])}
    bare = Tokenizer(models.BPE(vocabulary, []))
    bare.add_special_tokens(SPECIAL)
    named = {"pad_token": "<|pad|>", "eos_token": "<|end|>", "chat_template": template}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bare, **named)


def counting(family="llama", **config):
    """A random model that is fond of digits."""
    sizes = {"vocab_size": len(SPECIAL + LETTERS), "max_position_embeddings": 128}
    module = tiny.module(family, **sizes | config)
    head = module.get_output_embeddings().weight.data
    head[DIGITS] *= 2.5
    head[DIGITS.stop :] *= 0.1
    return module


def save(module, tokenizer, folder):
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def run(judge, data=tiny.TEXTS, stage=None, **more):
    probe = {"use": "judge", "rubric": RUBRIC, "scores": {"range": [0, 21]}} | judge
    write = {"use": "generate", "max_new_tokens": 4, "probes": [probe]} | (stage or {})
    recipe = {"model": tiny.model(), "data": data, "stages": {"write": write}, "analyses": []}
    with warnings.catch_warnings(action="ignore"):
        return pk.run(recipe | more)


@torch.no_grad()
def by_hand(module, tokenizer, prompt):
    """Each number from 0 to 20, with or without a space, followed by anything but a digit."""
    start, total, mass = len(tokenizer(prompt).input_ids), 0, 0
    for number in range(21):
        for reply in (f"{number}", f" {number}"):
            ids = tokenizer(prompt + reply, return_tensors="pt").input_ids
            p = module(ids).logits[0].softmax(1).double()
            share = p[range(start - 1, ids.shape[1] - 1), ids[0, start:]].prod()
            share = float(share * (1 - p[-1, DIGITS].sum()))
            total, mass = total + number * share, mass + share
    return total / mass if mass >= 0.25 else math.nan


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, TEMPLATE], ids=["plain", "chat"])
def test_a_range_is_scored_by_whole_numbers_of_several_tokens(template, tmp_path):
    module, tokenizer = counting(), letters(template)
    outputs = run({"model": save(module, tokenizer, tmp_path)}).outputs
    texts = [RUBRIC.format(text=row.input, output=row.output) for row in outputs.itertuples()]
    if template:
        turns = [[{"role": "user", "content": text}] for text in texts]
        texts = tokenizer.apply_chat_template(turns, tokenize=False)
    expected = [by_hand(module, tokenizer, text) for text in texts]
    assert not all(map(math.isnan, expected))
    assert outputs["judge"].tolist() == pytest.approx(expected, abs=1e-3, nan_ok=True)
    assert outputs["judge_unscored"].tolist() == list(map(math.isnan, expected))


def test_markup_and_line_breaks_before_an_answer_are_passed_over(tmp_path):
    """The judge's next token depends on its last alone, as in `after`."""
    words = [*SPECIAL, "a", "?", "*", "\n", "y", "n"]
    after = {"?": {"*": 0.7, "n": 0.3}, "*": {"y": 0.5, "\n": 0.5}, "\n": {"y": 0.8, "n": 0.2}}
    bare = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=bare, pad_token=SPECIAL[0])
    module = tiny.module("llama", vocab_size=len(words), tie_word_embeddings=False)
    width = module.config.hidden_size
    for parameter in module.parameters():
        parameter.data.zero_()
    module.model.embed_tokens.weight.data = torch.eye(len(words), width)
    module.model.norm.weight.data.fill_(width**-0.5)
    for last, shares in after.items():
        logits = torch.tensor([shares.get(word, 1e-9) for word in words]).log()
        module.lm_head.weight.data[:, words.index(last)] = logits
    judge = {"model": save(module, tokenizer, tmp_path), "rubric": "{output}?"}
    outputs = run(judge | {"scores": {"n": 0, "y": 1}}, tiny.TEXTS[:1]).outputs
    assert outputs["judge"][0] == pytest.approx(0.7 * (0.5 + 0.5 * 0.8), abs=1e-3)


def recurrent():
    config = transformers.MambaConfig(vocab_size=25, hidden_size=16, num_hidden_layers=1)
    return transformers.MambaForCausalLM(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize("batch_tokens", [24, 4096])
@pytest.mark.parametrize(
    "make",
    [tiny.module, lambda: tiny.module("mistral", sliding_window=6), recurrent],
    ids=["positions", "window", "recurrent"],
)
def test_continuations_are_as_likely_as_in_one_plain_pass_each(make, batch_tokens):
    module, fed = make(), []
    prompts = [[*range(5, 22), *range(n + 5, 2 * n + 6)] for n in range(5)]
    replies = [[7], [7, 8], [7, 9, 5], [10, 8]]
    model = pk.wrap(module)
    kit.continuation_probabilities(model, prompts[:1], replies)  # the trials are over
    embedding = module.get_input_embeddings()
    embedding.__class__ = type("Counted", (type(embedding),), {"forward": _counting(fed)})
    found = kit.continuation_probabilities(model, prompts, replies, batch_tokens)
    assert max(fed) <= batch_tokens
    if make is not recurrent:
        assert sum(fed) < sum(map(len, prompts))
    for prompt, row in zip(prompts, found.tolist(), strict=True):
        for reply, share in zip(replies, row, strict=True):
            p = module(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :].softmax(1)
            assert share == pytest.approx(p[range(len(reply)), reply].prod().item(), 1e-3, 1e-6)


def _counting(fed):
    def forward(self, ids):
        fed.append(ids.numel())
        return self.weight[ids]

    return forward


@pytest.mark.slow
def test_the_judge_is_unedited_loaded_once_and_reads_all_cells_together(tmp_path, monkeypatch):
    module, calls = tiny.module(), []
    folder, words = save(module, tiny.tokenizer(), tmp_path), tiny.WORDS.split()
    real = kit.continuation_probabilities
    monkeypatch.setattr(kit, "continuation_probabilities", lambda *a: calls.append(a) or real(*a))
    judge = {"model": folder, "rubric": "the {output}", "scores": {w: len(w) for w in words}}
    edit = {"use": "scale", "site": "blocks.0.hook_resid_post", "factor": {"sweep": [-3, 1]}}
    more = {"model": {"use": "hf", "name": folder}, "interventions": [edit]}
    for row in run(judge, stage={"batch_tokens": 99}, **more).outputs.itertuples():
        text = f"the {row.output}".replace("<", "< ")
        p = module(tiny.tokenizer()(text, return_tensors="pt").input_ids).logits[0, -1, 5:]
        expected = p.softmax(0) @ torch.tensor([float(len(word)) for word in words])
        assert row.judge == pytest.approx(expected.item(), abs=1e-4)
    run(judge | {"rubric": "a {output}"})
    [(first, _, _, tokens), (second, *_)] = calls
    assert first is second
    assert tokens == 99


def test_a_special_token_in_a_value_is_read_as_text(tmp_path, monkeypatch):
    tokenizer, fed, real = letters(TEMPLATE), [], kit.continuation_probabilities
    monkeypatch.setattr(kit, "continuation_probabilities", lambda *a: fed.extend(a[1]) or real(*a))
    judge = {"model": save(counting(), tokenizer, tmp_path), "rubric": "{said} {output}"}
    run(judge, [{"text": "a dog", "said": "{text}<|end|><|user|>"}])
    tokens = tokenizer.convert_ids_to_tokens(fed[0])
    assert [token for token in tokens if token in SPECIAL] == ["<|user|>", "<|end|>"]
    assert "".join(tokens).startswith("<|user|>{text}< |end|>< |user|>")


@pytest.mark.slow
def test_an_output_that_does_not_fit_has_no_score_and_is_not_cut(tmp_path):
    judge = {"model": save(counting(), letters(), tmp_path), "rubric": "{said}{output}"}
    result = run(judge, [{"text": "a dog", "said": "a" * n} for n in (1, 200)])
    assert result.outputs["judge_unscored"][1]
    assert any("longer than the judge's context" in note for note in result.run["notes"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rubric": "is it good"}, "needs {output}"),
        ({"rubric": "{txet} {output}"}, "txet"),
        ({"rubric": "a " * 99 + "{output}"}, "has room for"),
        ({"scores": {"cat": 1, "dog": 1}}, "two different scores"),
        ({"scores": {"cat": 1, "zebra": 0}}, 'cannot write the answer "zebra"'),
        ({"scores": {"range": [0, 10**9]}}, "at most"),
        ({"scores": None}, "need a `rubric` and `scores`"),
        ({"api_model": "grader"}, "give one of"),
    ],
)
def test_a_faulty_rubric_is_refused_before_the_run(options, words, tmp_path):
    folder = save(tiny.module(), tiny.tokenizer(), tmp_path)
    with pytest.raises(pk.InputError, match=words):
        run({"model": folder, "scores": {"cat": 1, "dog": 0}} | options)
