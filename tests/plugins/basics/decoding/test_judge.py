import math

import pytest
import torch
import transformers

import probekit as pk
import tiny


def judged(judge, **options):
    stage = {"use": "generate", "max_new_tokens": 4, "probes": [{"use": "judge", **judge}]}
    recipe = {"model": tiny.model(), "data": tiny.TEXTS, "stages": {"write": stage}}
    return pk.run(recipe | {"analyses": []}, **options).outputs


def save(module, folder):
    module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def classifier():
    config = tiny.module("bert").config
    config.update({"id2label": {0: "sad", 1: "glad"}, "label2id": {"sad": 0, "glad": 1}})
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(config).eval()


def test_a_classifier_gives_its_probability_of_the_label(classifier, tmp_path):
    outputs = judged({"classifier": save(classifier, tmp_path), "label": "glad"})
    expected = [
        classifier(tiny.ids(text)).logits.softmax(1)[0, 1].item() for text in outputs.output
    ]
    assert outputs["judge"].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_label_that_the_classifier_lacks_is_refused_before_the_run(classifier, tmp_path):
    with pytest.raises(pk.InputError, match="glad"):
        judged({"classifier": save(classifier, tmp_path), "label": "gald"})


def test_perplexity_is_that_of_the_output_after_its_prompt(tmp_path):
    second = tiny.module("llama")
    for row in judged({"perplexity": save(second, tmp_path)}).itertuples():
        ids = tiny.ids(f"{row.input} {row.output}")
        labels = ids.clone()
        labels[:, : len(row.input.split())] = -100
        assert row.perplexity == pytest.approx(math.exp(second(ids, labels=labels).loss), rel=1e-4)


def test_a_function_in_a_file_runs_only_when_trusted(tmp_path):
    (tmp_path / "scoring.py").write_text("def letters(text):\n    return len(text)\n")
    judge = {"function": f"{tmp_path}/scoring.py:letters", "metric": "letters"}
    with pytest.raises(pk.InputError, match="trust"):
        judged(judge)
    outputs = judged(judge, trust_code=True)
    assert outputs["letters"].tolist() == outputs["output"].str.len().tolist()


def silent(judge):
    """A run in which every output is empty."""
    model = tiny.model()
    model.module.generation_config.eos_token_id = list(range(len(tiny.VOCABULARY)))
    stage = {"use": "generate", "probes": [{"use": "judge", **judge}]}
    return pk.run({"model": model, "data": tiny.TEXTS, "stages": {"write": stage}, "analyses": []})


def test_an_empty_output_is_scored_as_the_end_token(classifier, tmp_path):
    second = tiny.module("llama")
    found = silent({"perplexity": save(second, tmp_path / "a")}).rows("perplexity").value
    ends = [second(tiny.ids(text)).logits[0, -1].softmax(0)[1].item() for text in tiny.TEXTS]
    assert found.tolist() == pytest.approx([1 / p for p in ends], rel=1e-4)
    found = silent({"classifier": save(classifier, tmp_path / "b"), "label": "glad"}).rows("judge")
    glad = classifier(tiny.ids("</s>")).logits.softmax(1)[0, 1].item()
    assert found.value.tolist() == pytest.approx([glad] * 3, abs=1e-5)


def test_a_function_that_gives_no_score_fails_the_cell():
    with pytest.warns(UserWarning, match="gives no score to the output"):
        result = silent({"function": lambda text: None})
    assert result.cells.status.tolist() == ["failed"]


def test_a_numeral_is_a_name_where_the_classes_have_numerals(classifier, tmp_path):
    classifier.config.update({"id2label": {0: "1", 1: "2"}, "label2id": {"1": 0, "2": 1}})
    with pytest.raises(pk.InputError, match='no class "0"') as error:
        judged({"classifier": save(classifier, tmp_path), "label": "0"})
    assert "labels:" not in str(error.value)
