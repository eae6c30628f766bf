"""Masks, reseed and freeze on the token embeddings of seven kinds of model, against plain torch."""

from collections import Counter

import pytest
import torch
from torch import nn

import probekit as pk
import tiny

SIZE = len(tiny.VOCABULARY)
ROWS = [tiny.ids(text)[0].tolist() for text in (*tiny.TEXTS, *tiny.PAIRED)]
IDS = torch.randint(5, SIZE, (6, 6), generator=torch.Generator().manual_seed(0))
ANSWERS = IDS.flip(0)


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.position = nn.Embedding(SIZE, 8), nn.Embedding(8, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.head = nn.Linear(8, SIZE)

    def forward(self, ids):
        x = self.embed(ids) + self.position(torch.arange(ids.shape[1]))
        return self.head(
            self.block(x, nn.Transformer.generate_square_subsequent_mask(ids.shape[1]))
        )


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(SIZE, 8), nn.LSTM(8, 8), nn.Linear(8, SIZE)

    def forward(self, ids, hidden):
        return self.head(self.rnn(self.embed(ids), hidden)[0])


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"])
    module = get_peft_model(tiny.module("llama"), config).eval()
    return module.requires_grad_(True)


def logits(module):
    return module(IDS).logits


KINDS = {
    "gpt": (Gpt, "embed", lambda module: module(IDS)),
    "lstm": (Lstm, "embed", lambda module: module(IDS.T, None)),
    "decoder": (tiny.module, "transformer.wte", logits),
    "encoder": (lambda: tiny.module("bert"), "bert.embeddings.word_embeddings", logits),
    "encoder_decoder": (
        lambda: tiny.module("t5"),
        "encoder.embed_tokens",
        lambda module: module(IDS, decoder_input_ids=ANSWERS).logits,
    ),
    "peft": (lora, "base_model.model.model.embed_tokens", logits),
    "bridge": (None, "embed", lambda module: module(IDS)),
    "lens": (lambda: tiny.lens().module, "embed", lambda module: module(IDS)),
}


def zeroing(table, count, threshold):
    kept = torch.tensor([count[token] > threshold for token in range(SIZE)])
    return table.register_forward_hook(lambda _, args, out: out * kept[args[0], None])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_masks_reseed_and_freeze_equal_plain_torch(kind, tmp_path):
    make, site, run = KINDS[kind]
    module = make() if make else tiny.lens(tmp_path).module
    model, table, plain = pk.wrap(module), module.get_submodule(site), run(module)

    last = None if kind.startswith("encoder") else -1
    count = Counter(token for row in ROWS for token in row[:last])
    with zeroing(table, count, 1):
        expected = run(module)
    data = [{"input_ids": row} for row in ROWS]
    with model.intervene(pk.intervention("mask_low", site=site, threshold=1), data=data):
        assert torch.equal(run(module), expected) and not torch.equal(expected, plain)
    wrong = pk.intervention("mask_high", site=site, threshold=1, order=2)
    with pytest.raises(pk.InputError, match="Give `order: 1`"), model.intervene(wrong, data=data):
        pass

    with model.intervene(pk.intervention("hash_reseed", site=site)):
        got, moved = run(module), table(torch.arange(SIZE)[None])[0]
    rows = torch.cdist(moved, table(torch.arange(SIZE)[None])[0]).argmin(1)
    assert sorted(rows.tolist()) == list(range(SIZE)) and not torch.equal(got, plain)
    with table.register_forward_pre_hook(lambda _, args: rows[args[0]]):
        assert torch.equal(run(module), got)

    before = {weight: weight.detach().clone() for weight in module.parameters()}
    optimizer = torch.optim.AdamW(before, 0.01)
    with model.intervene(pk.intervention("table_freeze", parameters=site)):
        run(module).square().mean().backward()
        optimizer.step()
    same = {weight for weight, value in before.items() if torch.equal(weight, value)}
    assert same == set(table.parameters())


@pytest.mark.slow
def test_a_decoders_table_counts_the_answers():
    model, site = tiny.model("t5"), "decoder.embed_tokens"
    data = [{"text": a, "said": b} for a, b in zip(tiny.TEXTS, tiny.PAIRED, strict=True)]
    unsaid = pk.intervention("mask_low", site=site, threshold=1)
    with pytest.raises(pk.InputError, match="`target`"), model.intervene(unsaid, data=data):
        pass
    count = Counter(token for row in ROWS[3:] for token in [0, *row[:-1]])
    with zeroing(model.module.decoder.embed_tokens, count, 1):
        expected = (
            model.module(IDS, decoder_input_ids=ANSWERS).logits,
            model.generate(tiny.TEXTS, 4),
        )
    with model.intervene(unsaid.model_copy(update={"target": "said"}), data=data):
        assert torch.equal(model.module(IDS, decoder_input_ids=ANSWERS).logits, expected[0])
        assert model.generate(tiny.TEXTS, 4) == expected[1]
    shared = pk.intervention("hash_reseed", site="shared")
    with pytest.raises(pk.InputError, match=r"encoder\.embed_tokens"), model.intervene(shared):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("site", ["transformer.wte", "hook_embed"])
def test_a_mask_on_a_token_table_passes_the_five_checks(site):
    count = Counter(token for row in ROWS[:3] for token in row[:-1])
    pk.testing.check(
        tiny.model(),
        tiny.PAIRED,
        pk.intervention("mask_low", site=site, threshold=1),
        neutral=pk.intervention("mask_high", site=site, threshold=99),
        oracle=lambda module: zeroing(module.transformer.wte, count, 1),
        data=tiny.TEXTS,
    )


@pytest.mark.slow
def test_a_mask_follows_transformers_own_decoding_and_a_prefix():
    model, count = tiny.model(), Counter(token for row in ROWS[:3] for token in row[:-1])
    batch = model.tokenizer(tiny.PAIRED, padding=True, padding_side="left", return_tensors="pt")
    swap = pk.intervention("cache_swap", content={"texts": ["the cat sat"]}, tokens=2)

    def outputs():
        beams = model.module.generate(**batch, max_new_tokens=5, num_beams=2)
        with model.intervene(swap):
            return beams.tolist(), model.generate(tiny.PAIRED, 5)

    plain = outputs()
    with zeroing(model.module.transformer.wte, count, 1):
        expected = outputs()
    mask = pk.intervention("mask_low", site="transformer.wte", threshold=1)
    with model.intervene(mask, data=tiny.TEXTS):
        assert outputs() == expected != plain
