"""Past the lengths that a short trial reaches, a row still gets what it gets alone and without a cache."""

from contextlib import nullcontext

import pytest
import torch
import transformers

import probekit as pk
import tiny

SITE = "blocks.1.hook_resid_pre"
slow = pytest.mark.slow


def built(family, **options):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(family, **sizes | heads | tokens | options)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def llama4(**options):
    experts = {"intermediate_size_mlp": 48, "num_local_experts": 2, "no_rope_layers": [1, 0]}
    return built("llama4_text", head_dim=8, attn_scale=2.0, **experts | options)


def long_rope():
    short = {"original_max_position_embeddings": 24}
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    return built("phi3", rope_parameters=rope | short | {"rope_theta": 1e4}, **short)


def prompts(*lengths):
    draws = torch.Generator().manual_seed(0)
    return [torch.randint(6, 20, (length,), generator=draws).tolist() for length in lengths]


@torch.no_grad()
def plain(module, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(module(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
    return ids[len(prompt) :]


@slow
@pytest.mark.parametrize("kind", ["stated", "unstated", "chunks"])
@pytest.mark.parametrize("cache", [True, False])
def test_a_model_that_counts_slots_far_into_a_sequence_gets_no_padding_there(kind, cache):
    module = llama4(attention_chunk_size=12, floor_scale=8192 if kind == "chunks" else 20)
    if kind == "unstated":
        module.config.floor_scale = 8192  # its layers have their own copy
    given = prompts(8, 8, 7, 40)
    found = pk.wrap(module).generate_ids(given, 8, cache=cache)
    assert found == [plain(module, prompt, 8) for prompt in given]


@slow
def test_a_model_that_counts_slots_only_further_on_still_shares_batches(monkeypatch):
    model, sizes = pk.wrap(llama4(floor_scale=200)), []
    model.generate_ids(prompts(8, 40), 4)
    forward = torch.nn.Embedding.forward
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda m, ids: sizes.append(len(ids)) or forward(m, ids)
    )
    model.generate_ids(prompts(8, 40), 4)
    assert sizes[-3:] == [2, 2, 2]


@slow
def test_padding_on_the_left_is_refused_where_slots_count():
    model = pk.wrap(llama4(floor_scale=20), tiny.tokenizer(padding_side="left"))
    with pytest.raises(pk.InputError, match="in spite of its mask"):
        model(["the cat", "the cat " * 15])


@slow
def test_long_rope_reads_a_sequence_anew_when_it_outgrows_the_short_frequencies():
    module, given = long_rope(), prompts(21, 21, 24, 25, 8)
    assert pk.wrap(module).generate_ids(given, 10) == [plain(module, p, 10) for p in given]


@slow
@pytest.mark.parametrize("how", ["leaves", "stays", "captured"])
def test_a_row_may_end_before_its_mate_outgrows_the_short_frequencies(how):
    module, given = long_rope(), prompts(21, 21)
    early, late = (plain(module, prompt, 8) for prompt in given)
    assert early[1] not in (early[0], *late)
    module.generation_config.eos_token_id = early[1]
    model = pk.wrap(module)
    if how == "stays":
        module.model.norm.register_forward_hook(lambda *_: None)
    if how != "captured":
        assert model.generate_ids(given, 8) == [early[:1], late]
        return
    with model.capture(SITE) as acts:
        assert model.generate_ids(given, 8) == [early[:1], late]
    for found, ids in zip(acts[SITE], [given[0] + early[:1], given[1] + late[:7]], strict=True):
        expected = module(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0]
        assert torch.allclose(found[: len(ids)], expected, atol=1e-3)


@pytest.mark.parametrize("cache", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("tokens", [None, 24])
def test_in_a_whole_capture_every_prompt_ends_in_the_same_column(tokens, cache):
    module, given = built("llama"), prompts(5, 20, 6)
    model, expected = pk.wrap(module), torch.zeros(3, 23, 32)
    with model.capture(SITE) as acts:
        outputs = model.generate_ids(given, 4, batch_tokens=tokens, cache=cache)
    for row, prompt, output in zip(expected, given, outputs, strict=True):
        whole = module(torch.tensor([prompt + output[:3]]), output_hidden_states=True)
        row[20 - len(prompt) :] = whole.hidden_states[1][0].detach()
    torch.testing.assert_close(acts[SITE], expected, atol=1e-3, rtol=0)


@slow
@pytest.mark.parametrize("positions", [None, ["2:", 0]])
@pytest.mark.parametrize("new", [1, 5])
@pytest.mark.parametrize("kind", ["ending", "prefix", "encoder", "decoder"])
def test_a_capture_does_not_depend_on_batch_tokens(kind, new, positions):
    model = pk.wrap(tiny.module("t5" if kind.endswith("coder") else "llama"))
    model.module.generation_config.eos_token_id = list(range(1, len(tiny.VOCABULARY), 3))
    site = {"encoder": "encoder.block.1", "decoder": "decoder.block.1"}.get(kind, SITE)
    soft = torch.randn(2, model.module.config.hidden_size)

    class Soft(pk.Intervention):
        def attach(self, hooks):
            hooks.prepend(pk.Prefix(2, lambda: soft))

    def captured(tokens):
        with (
            model.intervene(Soft()) if kind == "prefix" else nullcontext(),
            model.capture(site, positions=positions) as acts,
        ):
            model.generate_ids(prompts(5, 20, 6), new, temperature=3, batch_tokens=tokens)
        return acts[site]

    torch.testing.assert_close(captured(24), captured(None), atol=1e-3, rtol=1e-3)


@slow
@pytest.mark.filterwarnings("error:Casting complex")
def test_discovery_keeps_both_parts_of_a_complex_number():
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    try:
        assert "blocks.0.hook_resid_post" in pk.wrap(llama4()).traits.site_names()
    finally:
        torch.set_warn_always(before)
