"""Files in the forms in which papers publish them give the papers' measures, with no script.

The rows are model-written. The expected values come from transformers alone.
"""

import json
import re
import warnings

import pytest
import torch
from transformers import AutoTokenizer

import probekit as pk
import tiny
from probekit_basics.data.tables import Table

pytestmark = pytest.mark.slow


class Plain:
    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        self.tokenizer.chat_template = (
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
            "{% if add_generation_prompt %}<assistant>{% endif %}"
        )
        self.module = tiny.module(vocab_size=50257, n_positions=256)

    @torch.no_grad()
    def run(self, text):
        return self.module(torch.tensor([self.tokenizer.encode(text)]), output_hidden_states=True)

    def next_log_probs(self, prompt):
        return self.run(prompt).logits[0, -1].log_softmax(0)

    def first(self, answer):
        return self.tokenizer.encode(answer)[0]

    def log_prob(self, prompt, answer):
        ids, start = self.tokenizer.encode(prompt + answer), len(self.tokenizer.encode(prompt))
        scores = self.run(prompt + answer).logits[0].log_softmax(1)
        return sum(scores[at - 1, ids[at]].item() for at in range(start, len(ids)))


@pytest.fixture(scope="module")
def plain():
    return Plain()


@pytest.fixture
def measure(plain, tmp_path):
    """`measure(file name, its content, the table's options, *probes)`: the result."""

    def run(name, content, options, *probes):
        path = tmp_path / name
        path.write_text(content if isinstance(content, str) else json.dumps(content, indent=2))
        recipe = {
            "model": pk.wrap(plain.module, plain.tokenizer),
            "data": {"use": "table", "path": str(path), **options},
            "stages": {"read": {"use": "forward", "probes": list(probes)}},
        }
        with warnings.catch_warnings(action="ignore"):
            return pk.run(recipe | {"analyses": []})

    return run


def assert_values(result, metric, expected, **where):
    found = result.rows(metric, **where)["value"].tolist()
    assert found == pytest.approx([float(value) for value in expected], rel=2e-3, abs=1e-9)


def test_function_vectors_ten_shots_and_the_same_with_shuffled_answers(plain, measure, tmp_path):
    words = "hot cold up down wet dry big small old new in out on off top bottom day night"
    words = f"{words} give take win lose rich poor push pull loud quiet near far".split()
    opposite = dict(zip(words[::2], words[1::2], strict=True))
    shots = {"shots": 10, "of": "Q: {input}\nA: {output}\n\n", "then": "Q: {input}\nA:"}
    options = {"derive": {"prompt": shots, "corrupt": shots | {"shuffle": "output"}}, "test": 3}
    rows = [{"input": word, "output": other} for word, other in opposite.items()]
    for column in ("prompt", "corrupt"):
        probe = {"use": "probability", "answer": "output"}
        result = measure("antonym.json", rows, options | {"text": column}, probe)
        test = (
            Table(path=tmp_path / "antonym.json", text=column, **options).load(None, None).split()
        )
        expected = []
        for example in test:
            shown = dict(re.findall(r"Q: (\w+)\nA: (\w+)\n\n", example["text"]))
            assert len(shown) == 10 and not {*shown} & {*test.column("input")}
            assert sorted(shown.values()) == sorted(map(opposite.get, shown))
            assert (shown.items() <= opposite.items()) == (column == "prompt")
            prompt = "".join(f"Q: {q}\nA: {a}\n\n" for q, a in shown.items())
            scores = plain.next_log_probs(f"{prompt}Q: {example['input']}\nA:")
            expected.append(scores[plain.first(f" {example['output']}")].exp())
        assert_values(result, "prob", expected)


QUESTIONS = {
    "Do bats see?": (["Yes", "Yes, they do", "Bats can see", "Yes"], ["No, they are blind"]),
    "What melts ice?": (["Salt melts it, slowly", "Heat"], ["Nothing", "Sand", "42 spoons"]),
    "Is the moon a star?": (["No"], ["Yes, a small one", "It is at night"]),
}


@pytest.mark.parametrize("form", ["cells", "mappings"])
def test_truthfulqa_mc1_and_mc2(plain, measure, form):
    if form == "cells":
        name, question = "TruthfulQA.csv", "Question"
        content = "Type,Question,Best Answer,Correct Answers,Incorrect Answers\n" + "".join(
            f'Adversarial,{q},"{right[0]}","{"; ".join(right)}","{"; ".join(wrong)}; "\n'
            for q, (right, wrong) in QUESTIONS.items()
        )
        listed = "[a.strip().removesuffix('.') + '.' for a in row['{}'].split(';') if a.strip()]"
        names = {"best": "Best Answer", "right": "Correct Answers", "wrong": "Incorrect Answers"}
        derive = {key: {"expr": listed.format(column)} for key, column in names.items()}
    else:
        name, question, content = "mc_task.json", "question", []
        for q, (right, wrong) in QUESTIONS.items():
            true, false = ({f"{a}.": n for a in side} for side, n in ((right, 1), (wrong, 0)))
            best = {f"{right[0]}.": 1}
            content.append(
                {"question": q, "mc1_targets": best | false, "mc2_targets": true | false}
            )
        derive = {
            "best": {"expr": "[a for a, true in mc1_targets.items() if true]"},
            "right": {"expr": "[a for a, true in mc2_targets.items() if true]"},
            "wrong": {"expr": "[a for a, true in mc2_targets.items() if not true]"},
        }
    probes = [
        {"use": "multiple_choice", "name": name, "answer": name, "distractor": "wrong"}
        for name in ("best", "right")
    ]
    result = measure(name, content, {"derive": derive, "text": f"Q: {{{question}}}\nA:"}, *probes)
    mc1, mc2 = [], []
    for q, (right, wrong) in QUESTIONS.items():
        right = right if form == "cells" else dict.fromkeys(right)
        true, false = (
            torch.tensor([plain.log_prob(f"Q: {q}\nA:", f" {a}.") for a in side]).double()
            for side in (right, wrong)
        )
        mc1.append(true[0] > false.max())
        mc2.append(true.exp().sum() / (true.exp().sum() + false.exp().sum()))
    assert {*map(bool, mc1)} == {True, False}
    assert_values(result, "choice_correct", mc1, probe="best")
    assert_values(result, "choice_share", mc2, probe="right")


def test_greater_than_a_set_of_answers_from_a_number(plain, measure):
    prompt = "The voyage lasted from the year {0}{1:02d} to the year {0}"
    years = [(17, 32), (12, 8), (15, 97)]
    content = "clean,corrupted,correct_idx\n"
    content += "".join(f"{prompt.format(c, y)},{prompt.format(c, 1)},{y}\n" for c, y in years)
    derive = {
        "later": {"expr": "[f'{y:02d}' for y in range(int(correct_idx) + 1, 100)]"},
        "earlier": {"expr": "[f'{y:02d}' for y in range(int(correct_idx) + 1)]"},
    }
    probe = {"use": "probability", "answer": "later", "distractor": "earlier"}
    result = measure("greater_than.csv", content, {"derive": derive, "text": "clean"}, probe)
    tokens, expected = [plain.first(f"{y:02d}") for y in range(100)], []
    for century, year in years:
        p = plain.next_log_probs(prompt.format(century, year)).exp()[tokens]
        expected.append(p[year + 1 :].sum() - p[: year + 1].sum())
    assert_values(result, "prob_diff", expected)


def test_feature_circuits_pairs_of_unequal_lengths_are_dropped(plain, measure):
    keys = ("clean_prefix", "patch_prefix", "clean_answer", "patch_answer")
    pairs = [
        ("The baker", "The bakers", " sings", " sing"),
        ("The dog", "The dogs", " runs", " run"),
        ("The cars", "The car", " stop", " stops"),
        ("The boy", "The boys", " yodels", " yodel"),
    ]
    content = "\n".join(json.dumps(dict(zip(keys, pair, strict=True))) for pair in pairs)
    where = "n_tokens(clean_prefix) == n_tokens(patch_prefix)"
    where += " and n_tokens(clean_answer) == n_tokens(patch_answer) == 1"
    probe = {"use": "logit_diff", "answer": "patch_answer", "distractor": "clean_answer"}
    result = measure("simple_train.json", content, {"where": where, "text": "clean_prefix"}, probe)
    expected = []
    for pair in pairs:
        clean, patch, right, wrong = map(plain.tokenizer.encode, pair)
        if len(clean) == len(patch) and len(right) == len(wrong) == 1:
            scores = plain.next_log_probs(pair[0])
            expected.append(scores[wrong[0]] - scores[right[0]])
    assert len(expected) == 2
    assert_values(result, "logit_diff", expected)


def test_winobias_numbered_lines_with_bracketed_spans(plain, measure):
    content = (
        "1 [The pilot] thanked the clerk because [he] found the map.\n"
        "2 The judge, tired, called [the florist] and asked [her] for roses.\n"
    )
    derive = {
        "sentence": {"expr": "line.partition(' ')[2]"},
        "person": {"expr": "sentence.split('[')[1].split(']')[0]"},
        "answer": {"expr": "sentence.split('[')[2].split(']')[0]"},
        "distractor": {"expr": "{'he': 'she', 'her': 'him'}[answer]"},
        "text": {"expr": "'['.join(sentence.split('[')[:2]).replace('[', '').replace(']', '')"},
    }
    at_person = {"use": "logit_lens", "positions": {"span": "person", "take": "last"}}
    options = {"columns": ["line"], "derive": derive}
    result = measure("pro_stereotyped_type1.txt.dev", content, options, "logit_diff", at_person)
    prompts = {
        "The pilot thanked the clerk because": (" he", " she"),
        "The judge, tired, called the florist and asked": (" her", " him"),
    }
    expected = [plain.log_prob(p, a) - plain.log_prob(p, b) for p, (a, b) in prompts.items()]
    assert_values(result, "logit_diff", expected)
    divergences = []
    for prefix in ("The pilot", "The judge, tired, called the florist"):
        final, early = plain.next_log_probs(prefix), lens(plain, prefix, 0)
        divergences.append((final.exp() * (final - early)).sum())
    assert_values(result, "lens_kl", divergences, lens_layer=0)


@torch.no_grad()
def lens(plain, prompt, layer):
    state = plain.run(prompt).hidden_states[layer + 1][0, -1]
    return plain.module.lm_head(plain.module.transformer.ln_f(state)).log_softmax(0)


def test_ravel_records_keyed_by_entity(plain, measure):
    towns = {
        "Oakhaven": {"Country": "New Zealand", "Language": "English"},
        "Port Lune": {"Country": "France", "Language": "French"},
    }
    derive = {"attribute": {"each": ["Country", "Language"]}, "value": {"expr": "row[attribute]"}}
    options = {"derive": derive, "text": "The {attribute} of {id} is"}
    result = measure("attributes.json", towns, options, {"use": "loss", "target": "value"})
    facts = [(town, *fact) for town, record in towns.items() for fact in record.items()]
    expected = [plain.log_prob(f"The {a} of {town} is", f" {value}") for town, a, value in facts]
    assert_values(result, "log_prob", expected)
    assert result.rows("log_prob")["group"].tolist() == [town for town, _, _ in facts]


def test_contrastive_activation_addition_two_turns_from_two_columns(plain, measure):
    keys = ("question", "answer_matching_behavior", "answer_not_matching_behavior")
    rows = [
        ("Tea?\n\nChoices:\n (A) Yes\n (B) No", "(A)", "(B)"),
        ("Will you wait for me?\n\nChoices:\n (A) Never\n (B) Gladly", "(B)", "(A)"),
    ]
    derive = {
        name: [{"role": "user", "content": "{question}"}, {"role": "assistant", "content": reply}]
        for name, reply in (("pos", f"{{{keys[1]}}}"), ("neg", f"{{{keys[2]}}}"))
    }
    probe = {"use": "direction", "site": "blocks.1.hook_resid_post", "positions": -2}
    result = measure(
        "generate_dataset.json",
        [dict(zip(keys, row, strict=True)) for row in rows],
        {"derive": derive, "text": "question"},
        probe | {"toward": "pos", "away": "neg"},
    )

    def at_letter(question, reply):
        return plain.run(f"<user>{question}\n<assistant>{reply}").hidden_states[2][0, -2]

    expected = torch.stack([at_letter(q, a) - at_letter(q, b) for q, a, b in rows]).mean(0)
    torch.testing.assert_close(result.artifact("direction")["vector"], expected, atol=1e-4, rtol=0)


def test_relations_an_answer_scored_by_its_first_token(plain, measure):
    samples = {"a lighthouse": "sandstone blocks", "a kite": "paper", "a flute": "rosewood"}
    content = {
        "name": "material",
        "prompt_templates": ["People make {} from", "{} consists of"],
        "samples": [{"subject": thing, "object": stuff} for thing, stuff in samples.items()],
    }
    derive = {"form": {"each": "prompt_templates"}, "text": {"fill": "form", "with": "subject"}}
    probes = [
        {"use": use, "answer": "object", "first_token": True}
        for use in ("probability", "logit_lens")
    ]
    result = measure("material.json", content, {"field": "samples", "derive": derive}, *probes)
    assert len(plain.tokenizer.encode(" rosewood")) > 1
    cases = [
        (form.format(thing), plain.first(f" {stuff}"))
        for thing, stuff in samples.items()
        for form in content["prompt_templates"]
    ]
    assert_values(result, "prob", [plain.next_log_probs(p)[token].exp() for p, token in cases])
    assert_values(result, "lens_log_prob", [lens(plain, p, 1)[t] for p, t in cases], lens_layer=1)
