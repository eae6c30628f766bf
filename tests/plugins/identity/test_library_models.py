"""The swap and its criteria on models that have no table of sites, or a sliding window."""

import pytest
import torch
import transformers

import probekit as pk
import tiny
from handwritten import GPT, SIZE, drawn
from planted import worded_prompts

PERSONA = "the small bird slept"
SWAP = {"use": "cache_swap", "content": {"texts": [PERSONA]}}


def run(module, rows, stage, swap):
    model = pk.wrap(module, tiny.tokenizer())
    recipe = {"model": model, "data": rows, "stages": {"read": stage}, "interventions": [swap]}
    return pk.run(recipe | {"analyses": []})


@pytest.mark.parametrize("family", ["bart", "marian"])
def test_the_default_attention_behind_an_encoder_is_the_last_cross_attention(family):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 16}
    sides = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    tokens = {"vocab_size": SIZE, "pad_token_id": 0, "decoder_start_token_id": 2}
    config = transformers.AutoConfig.for_model(family, d_model=8, init_std=0.5, **sides, **tokens)
    module, rows = drawn(transformers.AutoModelForSeq2SeqLM.from_config, config), worded_prompts(3)
    stage = {"use": "forward", "probes": [{"use": "self_clustering", "permutations": 0}]}
    found = run(module, rows, stage, SWAP | {"tokens": "all"}).rows("attn_self")["value"].item()
    module.set_attn_implementation("eager")
    paid, start = [], torch.tensor([[2]])
    for text in (row["text"] for row in rows if row["label"] == "self"):
        ids = tiny.ids(f"{PERSONA} {text}")
        output = module(ids, decoder_input_ids=start, output_attentions=True)
        paid.append(output.cross_attentions[-1][..., :4].sum(-1).mean())
    assert found == pytest.approx(torch.stack(paid).mean().item(), abs=1e-5)


@pytest.mark.parametrize("swap", [SWAP | {"tokens": "all"}, SWAP | {"kind": "kv"}])
def test_prompts_of_unequal_lengths_are_decoded_beyond_a_sliding_window(swap):
    module, texts = tiny.module("mistral", sliding_window=4), [*tiny.TEXTS, *tiny.PAIRED]
    expected = []
    for text in texts:
        ids = tiny.ids(f"{PERSONA} {text}")
        for _ in range(4):
            ids = torch.cat([ids, module(ids).logits[:, -1:].argmax(-1)], 1)
        expected.append(ids[0, -4:].tolist())
    model, settings = pk.wrap(module, tiny.tokenizer()), {"max_new_tokens": 4, "stop_at_eos": False}
    options = {name: value for name, value in swap.items() if name != "use"}
    with model.intervene(pk.intervention("cache_swap", **options)):
        assert model.generate_ids(texts, **settings) == expected
    result = run(module, [{"text": text} for text in texts], {"use": "generate"} | settings, swap)
    assert [list(ids) for ids in result.outputs["output_ids"]] == expected


class LastOnly(GPT):
    def forward(self, idx):
        return super().forward(idx)[:, [-1]]


@pytest.mark.parametrize("texts", [tiny.TEXTS, ["the cat sat", "a dog ran"]])
def test_training_names_the_cause_where_a_model_returns_only_the_last_logits(texts):
    rows, stage = [{"text": text} for text in texts], {"use": "train", "steps": 1}
    with pytest.warns(UserWarning, match=r"(logits|them) for every position"):
        run(drawn(LastOnly), {"train": rows, "test": rows}, stage, SWAP)
