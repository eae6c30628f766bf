import pytest
import torch
import transformers

import probekit as pk
import tiny
from probekit.encoding.spacing import fuses


@pytest.mark.parametrize(
    "text",
    [
        "2 + 3 =| 5",
        "x =| -5",
        "France ->| Paris",
        "A:| -5",
        'It is| "yes"',
        "by 5%| in",
        'of "hot"| is',
        "2+3=|5",
        "costs $|5",
        'He said "|yes',
        'say "hi|"',
        "<b>|bold",
        "x = -|5",
    ],
)
def test_a_space_is_missed_only_where_a_writer_would_put_one(text):
    prompt, answer = text.split("|")
    assert fuses(prompt, answer.strip()) == answer.startswith(" ")


def test_a_classifier_that_looks_for_its_padding_gets_texts_of_any_lengths():
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "hidden_size": 16, "n_layer": 1, "n_head": 2}
    config = transformers.BloomConfig(**sizes, initializer_range=0.5, pad_token_id=29)
    net = transformers.BloomForSequenceClassification(config).eval()
    logits = torch.cat([net(tiny.ids(text)).logits for text in tiny.TEXTS]).detach()
    model = pk.wrap(net, tiny.tokenizer())
    torch.testing.assert_close(model.logits(tiny.TEXTS), logits)
    data = [{"text": text, "label": 0} for text in tiny.TEXTS]
    result = pk.run({"model": model, "data": data, "stages": {"s": {"probes": ["classification"]}}})
    expected = -logits.log_softmax(1)[:, 0]
    assert result.rows("class_loss")["value"].tolist() == pytest.approx(expected.tolist(), abs=1e-5)
