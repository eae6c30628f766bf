"""The logit probes, against the model called by hand on one example at a time."""

import pytest
import torch

import probekit as pk
import tiny

ANSWERS = ["then slept", "home", "and sat on"]
DATA = [
    {"text": text, "answer": "cat", "distractor": other, "rest": rest}
    for text, other, rest in zip(tiny.TEXTS, ["dog", "mat", "big"], ANSWERS, strict=True)
]
HALVE = {"use": "scale", "site": "transformer.h.1.mlp", "factor": 0.5}


def measure(model, probe, metric, data=DATA, interventions=(), **where):
    stages = {"read": {"use": "forward", "probes": [probe]}}
    recipe = {"version": 1, "model": model, "data": data, "stages": stages}
    result = pk.run(recipe | {"interventions": list(interventions)})
    return result.rows(metric, **where)["value"].tolist()


def near(values):
    return pytest.approx([float(value.detach()) for value in values], abs=1e-4)


def difference(logits, example):
    answer, distractor = logits[tiny.ids(f"{example['answer']} {example['distractor']}")[0]]
    return answer - distractor


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "opt", "t5"])
def test_logit_diff_is_read_at_each_prompts_last_token(family):
    model = tiny.model(family, **({"final_logit_softcapping": 1.0} if family == "gemma2" else {}))
    start = {"decoder_input_ids": tiny.ids("<pad>")} if family == "t5" else {}
    logits = [model.module(tiny.ids(text), **start).logits[0, -1] for text in tiny.TEXTS]
    assert measure(model, "logit_diff", "logit_diff") == near(map(difference, logits, DATA))


@pytest.mark.parametrize("bridged", [False, True])
def test_a_masked_language_model_is_read_at_its_mask(bridged, tmp_path):
    model = tiny.lens(tmp_path, "bert") if bridged else tiny.model("bert")
    example = DATA[0] | {"text": "the <mask> sat on"}
    expected = difference(tiny.module("bert")(tiny.ids(example["text"])).logits[0, 1], example)
    assert measure(model, "logit_diff", "logit_diff", [example]) == near([expected])


def test_a_classifier_is_read_by_class_number():
    model, images = tiny.convnet(), tiny.images()
    data = [{"input": image, "answer": 4, "distractor": "1"} for image in images]
    logits = model.module(images)
    assert measure(model, "logit_diff", "logit_diff", data) == near(logits[:, 4] - logits[:, 1])


def test_an_answer_that_the_tokenizer_cannot_spell_is_refused_before_the_run():
    with pytest.raises(pk.InputError, match="not in the model's vocabulary"):
        measure(tiny.model(), "logit_diff", "logit_diff", [DATA[0], DATA[1] | {"answer": "zebra"}])


def test_loss_is_the_librarys_for_each_example():
    model = tiny.model()
    expected = [model.module(ids, labels=ids).loss for ids in map(tiny.ids, tiny.TEXTS)]
    assert measure(model, "loss", "loss") == near(expected)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_an_answer_of_several_tokens_is_scored_whole(family):
    model, expected = tiny.model(family), []
    for text, answer in zip(tiny.TEXTS, ANSWERS, strict=True):
        ids, labels = tiny.ids(text), tiny.ids(answer)
        if family == "gpt2":
            ids, labels = torch.cat([ids, labels], 1), torch.cat([ids * 0 - 100, labels], 1)
        expected.append(-model.module(ids, labels=labels).loss * len(answer.split()))
    assert measure(model, {"use": "loss", "target": "rest"}, "log_prob") == near(expected)


@pytest.mark.parametrize("positions", [-1, "all"])
def test_kl_is_from_the_unedited_model_to_the_cell(positions):
    model, expected = tiny.model(), []
    for ids in map(tiny.ids, tiny.TEXTS):
        before = torch.distributions.Categorical(logits=model.module(ids).logits[0])
        with model.module.transformer.h[1].mlp.register_forward_hook(lambda _, args, out: out / 2):
            after = torch.distributions.Categorical(logits=model.module(ids).logits[0])
        each = torch.distributions.kl_divergence(before, after)
        expected.append(each[-1] if positions == -1 else each.mean())
    found = measure(model, {"use": "kl", "positions": positions}, "kl", interventions=[HALVE])
    assert found == near(expected) and min(found) > 1e-3


def test_the_logit_lens_norms_each_layer_once():
    model, probe, cat = (
        tiny.model(),
        {"use": "logit_lens", "answer": "answer"},
        tiny.ids("cat")[0, 0],
    )
    module = model.module
    outputs = [module(tiny.ids(text), output_hidden_states=True) for text in tiny.TEXTS]
    first = [module.lm_head(module.transformer.ln_f(o.hidden_states[1][0, -1])) for o in outputs]
    last = [output.logits[0, -1] for output in outputs]
    for layer, logits in (0, first), (2, last):
        expected = [each.log_softmax(0)[cat] for each in logits]
        assert measure(model, probe, "lens_log_prob", lens_layer=layer) == near(expected)
    ranks = [each.argsort(descending=True).tolist().index(cat) + 1 for each in first]
    assert measure(model, probe, "lens_rank", lens_layer=0) == ranks
    assert measure(model, probe, "lens_kl", lens_layer=2) == pytest.approx([0, 0, 0], abs=1e-5)


def test_a_causal_classifier_is_read_by_label_at_each_rows_last_token():
    from transformers import GPT2ForSequenceClassification

    config = tiny.module(pad_token_id=1, id2label={0: "no", 1: "yes"}).config
    module = GPT2ForSequenceClassification(config).eval()
    data = [{"text": text, "answer": "yes", "distractor": "no"} for text in tiny.TEXTS]
    expected = [module(tiny.ids(text)).logits[0].diff()[0] for text in tiny.TEXTS]
    assert measure(pk.wrap(module, tiny.tokenizer()), "logit_diff", "logit_diff", data) == near(
        expected
    )
    labelled = [{"text": text, "label": "Yes"} for text in tiny.TEXTS]
    right = measure(pk.wrap(module, tiny.tokenizer()), "classification", "class_correct", labelled)
    assert right == [float(each > 0) for each in expected]


def test_an_edit_of_a_module_around_the_head_gets_all_of_the_logits():
    model, example = tiny.model("bert"), DATA[0] | {"text": "the <mask> sat on"}
    reverse = {"use": lambda x, context: x.flip(1, 2), "site": "cls"}
    logits = model.module(tiny.ids(example["text"])).logits.flip(1, 2)[0, 1]
    found = measure(model, "logit_diff", "logit_diff", [example], [reverse])
    assert found == near([difference(logits, example)])


def test_kl_of_a_masked_language_model_is_read_at_its_mask():
    model, text = tiny.model("bert"), "the <mask> sat on"
    site = "bert.encoder.layer.1.output.dense"
    before = model.module(tiny.ids(text)).logits[0, 1].log_softmax(0)
    with model.module.get_submodule(site).register_forward_hook(lambda _, __, x: x * 30):
        after = model.module(tiny.ids(text)).logits[0, 1].log_softmax(0)
    expected = (before.exp() * (before - after)).sum().item()
    found = measure(model, "kl", "kl", [text], [{"use": "scale", "site": site, "factor": 30}])
    assert found == pytest.approx([expected], rel=1e-3)


def test_a_readout_that_passes_over_the_mask_is_refused():
    class Last(pk.Readout):
        def read(self, reading):
            yield {"metric": "first", "value": reading.logits[:, 0, 0]}

    with pytest.raises(pk.InputError, match="last token, and not at <mask>"):
        pk.Metric(use=Last())(tiny.model("bert"), ["the <mask> sat on"])
