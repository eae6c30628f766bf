"""Positions inside transformers' own `generate`, against a hook that is told where to act."""

from contextlib import contextmanager

import pytest
import torch
from transformers import GenerationConfig
from transformers.generation.utils import GENERATION_MODES_MAPPING

import probekit as pk
import tiny

SITE = "blocks.0.hook_resid_post"
VECTOR = 3 * torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(1))
ROWS = [[5, 6, 7, 8, 5, 6], [0, 0, 9, 10, 11, 9]]
STEPS = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
FOLLOWED = {
    "greedy_search": {},
    "sample": {"do_sample": True},
    "beam_search": {"num_beams": 3},
    "beam_sample": {"num_beams": 2, "do_sample": True},
}
REMOTE = {
    "dola_generation": {"dola_layers": "high"},
    "contrastive_search": {"penalty_alpha": 0.5, "top_k": 3},
    "group_beam_search": {"num_beams": 2, "num_beam_groups": 2},
    "constrained_beam_search": {"num_beams": 2, "force_words_ids": [[7]]},
}


def steer(positions, site=SITE):
    return pk.intervention("add", site=site, vector=VECTOR, positions=positions)


@contextmanager
def by_hand(block, positions, rows):
    """For decoding without a cache, where every step sees whole sequences."""

    def hook(_, args, output):
        states = (output[0] if isinstance(output, tuple) else output).clone()
        for index, row in enumerate(states):
            prompt = rows[index * len(rows) // len(states)]
            start, end = prompt.count(0), len(prompt)
            if positions == "generated":
                row[end:] += VECTOR
            elif (slot := end + positions if positions < 0 else start + positions) < len(row):
                row[slot] += VECTOR
        return (states, *output[1:]) if isinstance(output, tuple) else states

    with block.register_forward_hook(hook):
        yield


def generated(module, rows, embeds=False, **settings):
    ids = torch.tensor(rows)
    given = {"inputs_embeds": module.get_input_embeddings()(ids)} if embeds else {"input_ids": ids}
    torch.manual_seed(0)
    output = module.generate(**given, attention_mask=(ids != 0).long(), **STEPS | settings)
    return torch.stack(output.logits)


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama", eos_token_id=None)


def test_every_mode_that_transformers_lists_is_tested_here():
    modes = {mode.value for mode in GENERATION_MODES_MAPPING}
    assert modes == {*FOLLOWED, *REMOTE, "assisted_generation"}


@pytest.mark.parametrize("positions", [0, -1, 7, "generated"])
@pytest.mark.parametrize(
    "way",
    [
        {},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 4},
        {"embeds": True},
    ],
)
@pytest.mark.parametrize("mode", FOLLOWED)
def test_an_edit_reaches_the_same_tokens_in_every_mode(model, mode, way, positions):
    settings = FOLLOWED[mode] | ({"num_return_sequences": 2} if mode == "sample" else {})
    with by_hand(model.module.model.layers[0], positions, ROWS):
        expected = generated(model.module, ROWS, use_cache=False, **settings)
    with model.intervene(steer(positions)):
        found = generated(model.module, ROWS, **settings | way)
    assert torch.allclose(found, expected, atol=1e-3)
    assert not torch.allclose(generated(model.module, ROWS, **settings), expected, atol=1e-2)


@pytest.mark.parametrize("positions", [-1, 7, "generated"])
@pytest.mark.parametrize("helper", ["model", "lookup", "itself"])
def test_assisted_decoding_does_not_take_drafted_tokens_for_the_prompt(model, helper, positions):
    settings = {
        "model": {"assistant_model": tiny.module("llama", eos_token_id=None)},
        "lookup": {"prompt_lookup_num_tokens": 3, "eos_token_id": 99},
        "itself": {"assistant_early_exit": 1},
    }[helper]
    with by_hand(model.module.model.layers[0], positions, ROWS[:1]):
        expected = generated(model.module, ROWS[:1], use_cache=False)
    with model.intervene(steer(positions)):
        assert torch.allclose(generated(model.module, ROWS[:1], **settings), expected, atol=1e-3)


def test_an_edit_that_reads_the_history_follows_beams_as_they_are_reordered(model):
    def by_last_two(x, context):
        ids, _ = context.history
        return x + VECTOR * context.align((ids + ids.roll(1, 1)) % 3, 0)[..., None]

    item = pk.intervention(by_last_two, site=SITE, positions="generated")
    with model.intervene(item):
        cached, plain = (
            generated(model.module, ROWS, num_beams=3, use_cache=cache) for cache in (True, False)
        )
    assert torch.allclose(cached, plain, atol=1e-3)


def test_each_beam_of_an_encoder_and_decoder_gets_its_own_prompts_source():
    model, paired = tiny.model("t5", eos_token_id=None), [[9, 9, 8, 7], [6, 12, 13, 14]]
    rows = [[5, 6, 7, 8], [9, 10, 11, 12]]
    site = "decoder.block.0.layer.1.EncDecAttention.v"
    with model.intervene(pk.intervention("patch", site=site, source=paired, positions=1)):
        together = generated(model.module, rows, num_beams=2)
    for index in range(2):
        source = paired[index : index + 1]
        with model.intervene(pk.intervention("patch", site=site, source=source, positions=1)):
            alone = generated(model.module, rows[index : index + 1], num_beams=2)
        assert torch.allclose(together[:, 2 * index : 2 * index + 2], alone, atol=1e-3)


def test_a_model_whose_state_is_no_key_value_cache_is_edited_once_at_a_position():
    from transformers import MambaConfig, MambaForCausalLM

    torch.manual_seed(0)
    config = MambaConfig(
        vocab_size=32, hidden_size=tiny.WIDTH, num_hidden_layers=2, eos_token_id=None
    )
    module = MambaForCausalLM(config).eval()
    with by_hand(module.backbone.layers[0], 0, ROWS[:1]):
        expected = generated(module, ROWS[:1], use_cache=False)
    with pk.wrap(module).intervene(steer(0, "backbone.layers.0")):
        assert torch.allclose(generated(module, ROWS[:1]), expected, atol=1e-3)


def one_step(model, input_ids, **_):
    return model(input_ids)


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"guidance_scale": 2.0}, "guidance_scale"),
        ({"generation_config": GenerationConfig(guidance_scale=2.0)}, "guidance_scale"),
        ({"custom_generate": one_step}, "custom_generate"),
        *(
            (each | {"custom_generate": one_step}, mode.replace("_", " "))
            for mode, each in REMOTE.items()
        ),
    ],
)
def test_a_mode_that_cannot_be_followed_is_refused_by_name(model, settings, name):
    with pytest.raises(pk.InputError, match=name), model.intervene(steer(-1)):
        model.module.generate(torch.tensor(ROWS[:1]), max_new_tokens=2, **settings)


def test_an_edit_that_needs_no_tokens_holds_also_there(model):
    with model.module.model.layers[0].register_forward_hook(lambda _, args, out: out + VECTOR):
        expected = generated(model.module, ROWS[:1], guidance_scale=2.0)
    with model.intervene(steer("all")):
        assert torch.equal(generated(model.module, ROWS[:1], guidance_scale=2.0), expected)


def test_tokens_that_beam_search_may_take_back_are_not_captured(model):
    with pytest.raises(pk.InputError, match="beam search"), model.capture(SITE):
        generated(model.module, ROWS, num_beams=2)
    with model.capture(SITE, positions=-1) as last:
        generated(model.module, ROWS[:1], num_beams=2)
    assert torch.allclose(last[SITE][1], model.activations(ROWS[:1], SITE)[SITE], atol=1e-5)


def test_a_hand_made_mask_of_four_axes_shows_the_padding(model):
    ids = torch.tensor(ROWS)
    allowed = torch.ones(6, 6, dtype=torch.bool).tril() & (ids != 0)[:, None, None]
    with torch.no_grad(), model.intervene(steer(0)):
        flat = model(ids, attention_mask=(ids != 0).long()).logits
        square = model(ids, attention_mask=allowed).logits
    assert torch.allclose(flat[ids != 0], square[ids != 0], atol=1e-4)
