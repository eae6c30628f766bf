"""What a generation config says of the model holds in generating and in scoring."""

import pytest
import torch
import transformers
from tokenizers import processors

import probekit as pk
import tiny
from probekit.adapters.generation import require_understood

GERMAN, SOURCE, ANSWER = 20, [6, 7, 8, 1], [9, 10, 11]
SIZES = {"vocab_size": len(tiny.VOCABULARY), "d_model": 16, "init_std": 0.5}
SIZES |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    SIZES |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}


def translator(**fields):
    torch.manual_seed(0)
    net = transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(**SIZES)).eval()
    for name, value in fields.items():
        setattr(net.generation_config, name, value)
    return net


def measured(model, rows, probe, metric):
    stages = {"read": {"use": "forward", "probes": [probe]}}
    return pk.run({"model": model, "data": rows, "stages": stages}).rows(metric).value.item()


def logits_after(net, decoded, source=SOURCE):
    return net(torch.tensor([source]), decoder_input_ids=torch.tensor([decoded])).logits[0]


def test_every_field_of_the_library_is_known_or_one_that_is_meant_to_be_refused():
    refused = set()
    for name in transformers.GenerationConfig().to_dict():
        config = transformers.GenerationConfig()
        setattr(config, name, 7)
        try:
            require_understood(config)
        except pk.InputError as error:
            assert name in str(error)
            refused.add(name)
    assert refused == {"sequence_bias", "constraints", "force_words_ids"}


@pytest.mark.parametrize(
    ("name", "value"),
    [("new_idea", 3), ("bad_words_ids", [[5, 6]]), ("forced_decoder_ids", [[3, 5]])],
)
def test_what_cannot_be_applied_is_refused_by_name(name, value):
    with pytest.raises(pk.InputError, match=name):
        pk.wrap(translator(**{name: value})).generate_ids([SOURCE], 2)


def test_a_forced_language_is_the_decoders_prompt_in_generating_and_scoring():
    net = translator(forced_bos_token_id=GERMAN, suppress_tokens=[1])
    model, site = pk.wrap(net), "model.decoder.layers.0.fc2"
    with model.capture(site, positions="generated") as theirs:
        own = net.generate(torch.tensor([SOURCE]), max_new_tokens=5)[0].tolist()
    with model.capture(site, positions="generated") as ours:
        assert model.generate_ids([SOURCE], 4) == [own[2:]]
    torch.testing.assert_close(ours[site], theirs[site])

    scores = logits_after(net, [1, GERMAN, *ANSWER]).log_softmax(1)
    expected = scores[[1, 2, 3], ANSWER].sum().item()
    for labels in (ANSWER, [GERMAN, *ANSWER]):
        rows = [{"ids": SOURCE, "said": labels}]
        found = measured(model, rows, {"use": "loss", "target": "said"}, "log_prob")
        assert found == pytest.approx(expected, abs=1e-4)
    rows = [{"ids": SOURCE, "answer": 9, "distractor": 10}]
    found = measured(model, rows, "logit_diff", "logit_diff")
    assert found == pytest.approx((scores[1, 9] - scores[1, 10]).item(), abs=1e-4)


def test_a_tokenizers_target_language_counts_and_must_be_stated_once():
    words = ["<pad>", "</s>", "<s>", "<unk>", "▁", "a", "b"]
    tokenizer = transformers.NllbTokenizer(
        vocab={word: number for number, word in enumerate(words)},
        merges=[],
        extra_special_tokens=["eng_Latn", "deu_Latn"],
        src_lang="eng_Latn",
    )
    net, rows = translator(), [{"text": "a", "said": "b"}]
    model = pk.wrap(net, tokenizer)
    with pytest.raises(pk.InputError, match="no target language"):
        model.generate("a", 2)
    assert tokenizer.tgt_lang is None

    tokenizer.tgt_lang = "deu_Latn"
    batch = tokenizer("a", text_target="b", return_tensors="pt")
    scores = net(**batch).logits[0].log_softmax(1).gather(1, batch["labels"].T)
    found = measured(model, rows, {"use": "loss", "target": "said"}, "log_prob")
    assert found == pytest.approx(scores[1:].sum().item(), abs=1e-4)

    net.generation_config.forced_bos_token_id = tokenizer.convert_tokens_to_ids("eng_Latn")
    with pytest.raises(pk.InputError, match="tgt_lang"):
        model.generate("a", 2)


def test_a_choice_is_refused_where_the_decoder_may_or_may_not_write_a_bos_first():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 2), ("</s>", 1)]
    )
    net, rows = translator(), [{"text": "the cat", "answer": "sat", "distractor": "ran"}]
    with pytest.raises(pk.InputError, match="forced_bos_token_id"):
        measured(pk.wrap(net, tokenizer), rows, "logit_diff", "logit_diff")
    batch = tokenizer("the cat", text_target="sat", return_tensors="pt")
    found = measured(pk.wrap(net, tokenizer), rows, {"use": "loss", "target": "answer"}, "loss")
    assert found == pytest.approx(net(**batch).loss.item(), abs=1e-4)


@pytest.mark.parametrize("name", ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids"])
def test_banned_tokens_are_those_of_the_library(name):
    model, ids = tiny.model(), tiny.ids(tiny.TEXTS[0])
    [free] = model.generate_ids(ids.tolist(), 5)
    banned = [[free[0]]] if name == "bad_words_ids" else [free[0]]
    setattr(model.module.generation_config, name, banned)
    own = model.module.generate(ids, max_new_tokens=5)[0, ids.shape[1] :].tolist()
    assert model.generate_ids(ids.tolist(), 5) == [[t for t in own if t != 1]] != [free]


def test_the_configs_stop_strings_end_an_output():
    model = tiny.model()
    [free] = model.generate(tiny.TEXTS[0], 6, temperature=2, stop_at_eos=False)
    model.module.generation_config.stop_strings = [word := free.split()[3]]
    [cut] = model.generate(tiny.TEXTS[0], 6, temperature=2, stop_at_eos=False)
    assert cut == free[: free.index(word)]


@pytest.mark.parametrize(
    "fields",
    [
        {"language": "german"},
        {"language": "de", "task": "translate"},
        {"forced_decoder_ids": [[1, 21], [2, 22], [3, 24]]},
        {"forced_decoder_ids": [[1, None], [2, 23]]},
    ],
)
def test_whisper_starts_and_suppresses_as_the_library_does(fields):
    torch.manual_seed(0)
    sizes = SIZES | {"num_mel_bins": 4, "max_source_positions": 8, "decoder_start_token_id": 2}
    net = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes)).eval()
    net.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=2,
        eos_token_id=1,
        pad_token_id=0,
        lang_to_id={"<|en|>": 20, "<|de|>": 21},
        task_to_id={"translate": 22, "transcribe": 23},
        no_timestamps_token_id=24,
        suppress_tokens=[0, 1, 2, *range(12, 25)],
        **fields,
    )
    features, model = torch.randn(1, 4, 16), pk.wrap(net)
    if fields.get("forced_decoder_ids", [[1, 0]])[0][1] is None:
        with pytest.raises(pk.InputError, match="language"):
            model.generate_ids(list(features), 4)
        return
    own = net.generate(features, max_new_tokens=4, return_dict_in_generate=True).sequences[0]
    [made] = model.generate_ids(list(features), 4)
    assert made.input_ids + made == own.tolist()
