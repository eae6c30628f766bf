from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch.testing import assert_close

import probekit as pk
import tiny

PERSONA, OTHER = "the small bird slept under a tree", "big dog ran"
OWN = {"texts": [PERSONA]}
WHOLE = {"kv": {"kind": "kv"}, "embedding": {"kind": "embedding", "tokens": "all"}}
"""The settings under which a prefix stands for all of its text."""


def swap(content=OWN, **options):
    return pk.intervention("cache_swap", content=content, **options)


def held(model, item, seed=0):
    """The tensors of a cache, before any projection."""
    with model.intervene(item, seed=seed):
        return dict(model.added["cache_swap"].named_buffers())


def concatenated(module, text):
    with torch.no_grad():
        return module(tiny.ids(f"{PERSONA} {text}")).logits[0, -len(text.split()) :]


@pytest.mark.parametrize("kind", WHOLE)
@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "gpt_neox", "opt"])
class TestAPrefixEqualsConcatenation:
    @pytest.mark.parametrize("left", [False, True])
    def test_in_a_batch_of_unequal_lengths(self, family, kind, left):
        model = tiny.model(family)
        feed = model.feed(tiny.TEXTS, left=left)
        with model.intervene(swap(**WHOLE[kind])), torch.no_grad():
            logits = model(feed).logits
        for row, mask, text in zip(logits, feed.mask, tiny.TEXTS, strict=True):
            assert_close(row[mask], concatenated(model.module, text), atol=1e-4, rtol=0)

    def test_while_generating(self, family, kind):
        model = tiny.model(family)
        with model.intervene(swap(**WHOLE[kind])):
            made = model.generate_ids(tiny.TEXTS, 5, stop_at_eos=False, candidates=1)
        for text, generation in zip(tiny.TEXTS, made, strict=True):
            for [(token, probability)] in generation.steps["top"]:
                expected = concatenated(model.module, text)[-1].softmax(0)
                assert token == expected.argmax()
                assert probability == pytest.approx(expected.max().item(), abs=1e-4)
                text += f" {tiny.VOCABULARY[token]}"


@pytest.mark.parametrize("kind", WHOLE)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_then_b_then_a_gives_the_same_a(family, kind):
    model = tiny.model(family)
    with model.intervene(swap(**WHOLE[kind])):
        first = model(tiny.TEXTS).logits, model.generate(tiny.TEXTS, 4)
        model(tiny.PAIRED[:2], use_cache=True)
        model.generate(tiny.PAIRED[:2], 6)
        assert torch.equal(model(tiny.TEXTS).logits, first[0])
        assert model.generate(tiny.TEXTS, 4) == first[1]


@pytest.mark.parametrize("kind", WHOLE)
def test_a_prefix_longer_than_the_sliding_window_equals_concatenation(kind):
    model = tiny.model("mistral", sliding_window=4)
    with model.intervene(swap(**WHOLE[kind])), torch.no_grad():
        logits = model(tiny.TEXTS[0]).logits[0]
    assert_close(logits, concatenated(model.module, tiny.TEXTS[0]), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_kv_prefix_equals_concatenation_on_pretrained_models(name):
    model, prefix = pk.wrap(name), "I am Wren, who keeps the village garden."
    prompts = [" Every morning I", " When something goes wrong, the first thing that I do is"]
    with model.intervene(swap({"texts": [prefix]}, kind="kv")), torch.no_grad():
        logits, texts = model(prompts).logits, model.generate(prompts, 6)
    for prompt, row, text in zip(prompts, logits, texts, strict=True):
        whole = model.tokenizer(prefix + prompt, return_tensors="pt")
        length = len(model.tokenizer(prompt).input_ids)
        with torch.no_grad():
            assert_close(row[:length], model.module(**whole).logits[0, -length:], atol=2e-3, rtol=0)
        made = model.module.generate(**whole, max_new_tokens=6, do_sample=False)
        assert text == model.tokenizer.decode(made[0, whole.input_ids.shape[1] :])


@pytest.mark.parametrize("kind", WHOLE)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_it_passes_the_five_checks(family, kind):
    front = tiny.ids(PERSONA)

    def lengthen(_, args, given):
        ids = torch.cat([front.expand(len(given["input_ids"]), -1), given["input_ids"]], 1)
        mask = F.pad(given["attention_mask"], (front.shape[1], 0), value=1)
        return (), {"input_ids": ids, "attention_mask": mask}

    def shorten(_, args, output):
        output.logits = output.logits[:, front.shape[1] :]

    def by_hand(module):
        stack = ExitStack()
        stack.enter_context(module.register_forward_pre_hook(lengthen, with_kwargs=True))
        stack.enter_context(module.register_forward_hook(shorten))
        return stack

    model, strong = tiny.model(family), swap(**WHOLE[kind])
    # No content is neutral: even zeros take a share of the attention.
    neutral = swap(enabled=False, **WHOLE[kind])
    pk.testing.check(model, tiny.TEXTS, strong, neutral=neutral, oracle=by_hand)


def test_the_identity_token_is_a_moving_average_of_mean_embeddings():
    model = tiny.model()
    table = model.module.transformer.wte
    a, b, c = (table(tiny.ids(text))[0].mean(0) for text in tiny.TEXTS)
    token = 0.9 * (0.9 * a + 0.1 * b) + 0.1 * c
    embedded = torch.cat([token[None, None], table(tiny.ids(OTHER))], 1)
    expected = model.module(inputs_embeds=embedded).logits[:, 1:]
    with model.intervene(swap({"texts": tiny.TEXTS})):
        assert_close(model(OTHER).logits, expected)


def test_several_soft_tokens_are_the_means_of_runs_of_the_text():
    model = tiny.model()
    words = model.module.transformer.wte(tiny.ids(PERSONA))[0]
    expected = torch.stack([words[:4].mean(0), words[4:].mean(0)])
    assert_close(held(model, swap(tokens=2))["content.tensor"], expected)


@pytest.mark.parametrize("options", [{}, {"tokens": 3}, {"tokens": "all"}, {"kind": "kv"}])
@pytest.mark.parametrize("content", ["noise", {"texts": [OTHER]}, {"texts": tiny.TEXTS}])
def test_a_swap_has_the_length_and_norms_of_its_match_and_another_direction(content, options):
    model = tiny.model("llama")
    own = held(model, swap(**options))
    swapped = held(model, swap(content, match=OWN, **options))
    assert len(own) == (2 * tiny.LAYERS if "kind" in options else 1)
    for name, tensor in own.items():
        assert swapped[name].shape == tensor.shape
        ours, theirs = tensor.flatten(1), swapped[name].flatten(1)
        assert_close(theirs.norm(dim=1), ours.norm(dim=1))
        assert F.cosine_similarity(ours, theirs).mean() < 0.9


@pytest.mark.parametrize("kind", WHOLE)
def test_zeros_stay_zeros_and_noise_follows_the_seed(kind):
    model = tiny.model()
    assert not any(t.any() for t in held(model, swap("zeros", match=OWN, kind=kind)).values())
    noise = swap("noise", match=OWN, kind=kind)
    a, b, again = (next(iter(held(model, noise, seed).values())) for seed in (0, 1, 0))
    assert torch.equal(a, again)
    assert not torch.allclose(a, b)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npy", "a.PT"])
def test_a_saved_vector_is_scaled_to_its_match(tmp_path, name):
    model, vector, path = tiny.model(), torch.arange(24.0), tmp_path / name
    if name.endswith("npy"):
        np.save(path, vector.double().numpy())
    else:
        (torch.save if name.endswith("PT") else save_file)({"cache": vector.bfloat16()}, path)
    norm = model.module.transformer.wte(tiny.ids(PERSONA))[0].mean(0).norm()
    assert_close(held(model, swap({"path": path}))["content.tensor"][0], vector)
    matched = held(model, swap({"path": path}, match=OWN))["content.tensor"][0]
    assert_close(matched, vector / vector.norm() * norm)


def test_saved_keys_and_values_stand_for_their_text(tmp_path):
    model = tiny.model("llama")
    cache = model.module(tiny.ids(PERSONA), use_cache=True).past_key_values
    torch.save([(layer.keys, layer.values) for layer in cache.layers], tmp_path / "kv.pt")
    with model.intervene(swap({"path": tmp_path / "kv.pt"}, kind="kv")):
        logits = model(OTHER).logits[0]
    assert_close(logits, concatenated(model.module, OTHER), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        (torch.ones(25), {}, r"shape \[25\].*\[length, 24\]"),
        (torch.ones(2, 24), {"match": OWN}, r"shape \[2, 24\].*\[1, 24\]"),
        (torch.ones(24), {"kind": "kv"}, r"\[3, 2, 4, length, 6\]"),
        (torch.full((24,), torch.nan), {}, "NaN"),
        (torch.ones(24, dtype=torch.long), {}, "floats"),
        ({"a": torch.ones(24), "b": torch.ones(24)}, {}, "2 named entries"),
        (torch.nn.Linear(2, 2), {}, "Could not read a tensor"),
    ],
)
def test_an_unfit_file_is_refused_with_its_cause(tmp_path, saved, options, message):
    torch.save(saved, tmp_path / "a.pt")
    with pytest.raises(pk.InputError, match=message):
        held(tiny.model(), swap({"path": tmp_path / "a.pt"}, **options))


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {"content": "noise"}, "noise needs `match`"),
        ("gpt2", {"content": {"texts": [" "]}}, "empty"),
        ("gpt2", {"content": {}}, "either texts or path"),
        ("gpt2", {"kind": "kv", "tokens": 2}, "soft tokens"),
        ("gpt2", {"tokens": 9}, "7 tokens: too few to make 9"),
    ],
)
def test_unfit_options_are_refused_with_their_cause(family, options, message):
    with pytest.raises(pk.InputError, match=message):
        held(tiny.model(family), swap(**options))


@pytest.mark.parametrize("kind", WHOLE)
def test_positions_and_pooling_count_the_prompt_alone(kind):
    model, site = tiny.model(), "blocks.0.hook_resid_post"
    with model.intervene(swap(**WHOLE[kind])):
        mean = model.activations(tiny.TEXTS, site, pool="mean")[site]
        first = model.activations(tiny.TEXTS, site, positions=0)[site]
    for row, text in enumerate(tiny.TEXTS):
        output = model.module(tiny.ids(f"{PERSONA} {text}"), output_hidden_states=True)
        states = output.hidden_states[1][0, len(PERSONA.split()) :]
        assert_close(mean[row], states.mean(0), atol=1e-4, rtol=0)
        assert_close(first[row], states[0], atol=1e-4, rtol=0)


def test_soft_tokens_can_be_edited_at_the_position_prefix():
    model = tiny.model("llama")
    erase = pk.intervention("scale", site="blocks.0.hook_resid_pre", positions="prefix", factor=0)
    with model.intervene(swap("zeros", match=OWN)):
        expected = model(tiny.TEXTS).logits
    with model.intervene(swap(), erase):
        assert_close(model(tiny.TEXTS).logits, expected)


@pytest.mark.parametrize("texts", [tiny.TEXTS, ["a dog"]])
def test_each_layers_keys_and_values_can_be_edited_as_sites(texts):
    model = tiny.model("llama")
    erase = pk.intervention("scale", site="added.cache_swap.*.*", factor=0)
    with model.intervene(swap("zeros", match=OWN, kind="kv")):
        expected = model(texts).logits
    with model.intervene(swap(kind="kv"), erase):
        assert_close(model(texts).logits, expected)


@pytest.mark.parametrize("kind", WHOLE)
def test_the_unedited_model_has_no_prefix(kind):
    model = tiny.model()
    plain = model(tiny.TEXTS).logits
    with model.intervene(swap(kind=kind)), model.unedited():
        assert torch.equal(model(tiny.TEXTS).logits, plain)
