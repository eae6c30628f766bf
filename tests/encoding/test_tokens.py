"""Padding, special tokens, decoding and caches."""

import copy

import pytest
import torch
from tokenizers.processors import TemplateProcessing
from torch import nn

import probekit as pk
import tiny

SITE = "blocks.1.hook_resid_pre"
TEMPLATE = "<s> {% for m in messages %}{{ 'big' if m.role == 'system' else 'a' }} "
TEMPLATE += "{{ m.content }} {% endfor %}then"
GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}


def words(ids):
    return " ".join(tiny.VOCABULARY[token] for token in ids)


def by_full_passes(module, text, steps, change=None):
    """Greedy decoding with no cache and no padding. `change` edits block 1's input in place."""
    ids = tiny.ids(text)
    length = ids.shape[1]

    def hook(_, args):
        change and change(args[0][0], length)

    with torch.no_grad(), module.transformer.h[1].register_forward_pre_hook(hook):
        for _ in range(steps):
            ids = torch.cat([ids, module(ids).logits[:, -1:].argmax(-1)], 1)
    return ids[0, length:].tolist()


def new_ids(model, texts, steps, **settings):
    return [each.ids for each in model.generate_ids(texts, steps, stop_at_eos=False, **settings)]


@pytest.mark.parametrize("pad", ["<pad>", "</s>", None])
def test_left_padding_on_gpt2_equals_each_text_alone_whatever_the_pad_token(pad):
    model = pk.wrap(tiny.module(), tiny.tokenizer(padding_side="left", pad_token=pad))
    texts = ["a </s> dog", "the cat sat on the mat"]
    logits = model.logits(texts)
    assert torch.allclose(logits[0, -3:], model.module(tiny.ids(texts[0])).logits[0], atol=1e-5)


def test_pooling_selects_real_tokens_so_nan_in_the_padding_does_no_harm():
    model, site = tiny.model(), "blocks.2.hook_resid_post"
    poison = pk.intervention(lambda x, c: x.where(c.mask[..., None], torch.nan), site=site)
    with model.capture(site) as alone:
        model(tiny.TEXTS[1])
    for pool, expected in ("mean", alone[site][0].mean(0)), ("last", alone[site][0, -1]):
        with model.intervene(poison):
            found = model.activations(tiny.TEXTS, site, pool=pool)[site]
        assert torch.allclose(found[1], expected, atol=1e-5)


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("text", ["a dog", "<s> a dog"])
def test_there_is_one_bos_or_none_and_the_tokenizer_is_left_alone(adds_bos, text):
    tokenizer = tiny.tokenizer(pad_token=None)
    if adds_bos:
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<s> $A", None, [("<s>", 2)]
        )
    before = tokenizer.backend_tokenizer.to_str(), tokenizer.pad_token, tokenizer.padding_side
    for bos, wanted in (True, True), (False, False), (None, adds_bos or "<s>" in text):
        made = pk.wrap(tiny.module(), tokenizer, bos=bos).generate_ids([text, "the big cat"], 1)
        assert words(made[0].input_ids) == "<s> " * wanted + "a dog"
    assert before == (tokenizer.backend_tokenizer.to_str(), None, tokenizer.padding_side)


def test_a_chat_goes_through_the_template_with_one_bos():
    tokenizer = tiny.tokenizer(chat_template=TEMPLATE)
    model = pk.wrap(tiny.module(), tokenizer, bos=True, system="tree")
    assert words(model.encode(["dog ran"])[0]) == "<s> big tree a dog ran then"
    chat = [{"role": "user", "content": "cat"}]
    assert torch.equal(model.logits(chat), model.module(tiny.ids("<s> big tree a cat then")).logits)
    with pytest.raises(pk.InputError, match="no chat template"):
        pk.wrap(tiny.module(), tiny.tokenizer(), chat=True)("dog")


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(
    ("positions", "part"),
    [
        (0, lambda n: slice(0, 1)),
        (-1, lambda n: slice(n - 1, n)),
        (7, lambda n: slice(7, 8)),
        ("prompt", lambda n: slice(0, n)),
        ("generated", lambda n: slice(n, None)),
        ("all", lambda n: slice(None)),
    ],
)
def test_positions_while_decoding_equal_whole_passes_edited_by_hand(positions, part, cache):
    model = tiny.model()
    expected = [
        by_full_passes(model.module, text, 6, lambda x, n: x[part(n)].mul_(-6))
        for text in tiny.TEXTS
    ]
    assert expected != [by_full_passes(model.module, text, 6) for text in tiny.TEXTS]
    left = tiny.tokenizer(padding_side="left")(tiny.TEXTS, padding=True, return_tensors="pt")
    with model.intervene(pk.intervention("scale", site=SITE, factor=-6, positions=positions)):
        assert new_ids(model, tiny.TEXTS, 6, cache=cache) == expected
        if cache:  # the model's own loop
            own = model.module.generate(**left, max_new_tokens=6, **GREEDY)
            assert own[:, -6:].tolist() == expected


def test_a_capture_joins_the_steps_of_decoding():
    model = tiny.model()
    with model.capture(SITE) as steps, model.capture(SITE, positions="generated") as new:
        made = new_ids(model, tiny.TEXTS[:1], 4)[0]
    with model.capture(SITE) as whole:
        model(f"{tiny.TEXTS[0]} {words(made[:3])}")
    assert torch.allclose(steps[SITE], whole[SITE], atol=1e-5)
    assert torch.allclose(new[SITE], whole[SITE][:, 6:], atol=1e-5)


def test_a_capture_keeps_only_the_positions_and_heads_asked_for():
    model, site = tiny.model("llama"), "blocks.1.attn.hook_z"
    with model.capture(site) as whole, model.capture(site, positions=-1, heads=[3, 0]) as part:
        model(tiny.TEXTS)
    assert torch.equal(part[site][1, 0], whole[site][1, 2, [3, 0]]) and not part[site].requires_grad
    assert part[site].untyped_storage().nbytes() == 3 * 1 * 2 * 8 * 4


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "t5", "opt"])
def test_greedy_decoding_equals_the_librarys_and_ignores_the_models_own_config(family):
    model = tiny.model(family)
    expected = [
        model.module.generate(tiny.ids(text), max_new_tokens=5, **GREEDY)[0, -5:].tolist()
        for text in tiny.TEXTS
    ]
    model.module.generation_config.update(do_sample=True, repetition_penalty=9.0, num_beams=3)
    assert new_ids(model, tiny.TEXTS, 5) == expected


def test_decoding_stops_at_eos_and_leaves_it_out():
    model = tiny.model()
    free = new_ids(model, tiny.TEXTS[:1], 8, temperature=2)[0]
    model.module.generation_config.eos_token_id = free[3]
    made = model.generate_ids(tiny.TEXTS, 8, temperature=2)[0]
    assert made.eos and made.ids == free[: free.index(free[3])]


def test_a_sample_follows_its_own_seed_and_not_its_batch_mates():
    model, state = tiny.model(), torch.get_rng_state()
    together = model.generate(tiny.TEXTS, 8, temperature=2, seed=[5, 6, 7])
    assert model.generate(tiny.TEXTS[1], 8, temperature=2, seed=[6]) == together[1:2]
    assert model.generate(tiny.TEXTS[1], 8, temperature=2, seed=[7]) != together[1:2]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"temperature": 1, "top_k": 2}, [0, 0.5, 0, 0.25]),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.5, 0.15, 0.25]),
    ],
)
def test_samples_follow_the_distribution(settings, weights):
    table = nn.Embedding.from_pretrained(torch.tensor([[0.1, 0.5, 0.15, 0.25]] * 4).log())
    drawn = torch.tensor(new_ids(pk.wrap(table), [[0]] * 200, 20, **settings)).flatten()
    shares, weights = drawn.bincount(minlength=4) / len(drawn), torch.tensor(weights)
    assert torch.allclose(shares, weights / weights.sum(), atol=0.025)
    assert not shares[weights == 0].any()


def test_runs_from_one_cached_prefix_do_not_see_each_other():
    model = tiny.model("llama")
    with torch.no_grad():
        filled = model.module(tiny.ids("the big cat"), use_cache=True).past_key_values
    layers = [(layer.keys, layer.values) for layer in copy.deepcopy(filled).layers]

    class Prefixed(pk.Intervention):
        def attach(self, hooks):
            hooks.prepend(pk.Prefix(3, cache=lambda: layers))

    with model.intervene(Prefixed()):
        first, _, again = (model.logits(text) for text in ("sat on", "ran home then", "sat on"))
    assert torch.equal(first, again)
    assert torch.allclose(first, model.logits("the big cat sat on")[:, 3:], atol=1e-5)


def test_padding_is_refused_for_a_model_that_looks_ahead_and_takes_no_mask():
    class Mixer(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids).flip(1).cumsum(1).flip(1)

    with pytest.raises(pk.InputError, match="padding changes"):
        pk.wrap(Mixer(30, 4), tiny.tokenizer())(tiny.TEXTS)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model: model(["the " * 65]), "65 tokens, and the model reads at most 64"),
        (lambda model: model(["a", ""]), "Input 1 is empty"),
        (lambda model: model([]), "no inputs"),
        (lambda model: model([[1, 99]]), "token 99"),
        (lambda model: model.generate("a dog", 64), "context of 64"),
        (lambda model: model.generate("a dog", temprature=1), 'Did you mean "temperature"'),
        (lambda model: model.generate("a dog", 0), "max_new_tokens"),
        (lambda model: model.activations(tiny.TEXTS, SITE, positions=3), "outside an input of 3"),
        (lambda model: model.activations(tiny.TEXTS, SITE, positions="last"), "is not a position"),
        (lambda model: tiny.model("bert").generate("a dog"), "does not predict"),
        (lambda model: pk.wrap(model.module, device="cuda:99"), "CUDA"),
    ],
)
def test_bad_input_names_its_cause(action, message):
    with pytest.raises(pk.InputError, match=message):
        action(tiny.model())


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [("cpu", "bf16", 0.2), ("cuda", "float32", 1e-3), ("cuda", "bf16", 0.2)],
)
def test_other_devices_and_dtypes_agree_with_float32_on_the_cpu(device, dtype, tolerance):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")
    items = [
        pk.intervention("add", site=SITE, toward=["a cat"], away=["a dog"], random=0),
        pk.intervention("patch", site="blocks.1.attn.hook_z", source=tiny.PAIRED, heads=1),
        pk.intervention("ablate", site="blocks.2.hook_mlp_out", method="mean", positions=-1),
    ]
    found = []
    for model in (
        tiny.model(),
        pk.wrap(tiny.module(), tiny.tokenizer(), device=device, dtype=dtype),
    ):
        with model.intervene(*items, data=tiny.TEXTS):
            found.append(model.activations(tiny.TEXTS, "lm_head")["lm_head"])
            assert len(model.generate(tiny.TEXTS, 3, temperature=1)) == 3
    assert found[1].dtype == torch.float32 and torch.allclose(*found, atol=tolerance)


def test_activations_read_ids_whole_as_they_read_texts():
    model, ids = tiny.model(), tiny.ids(tiny.TEXTS[0])
    expected = model.activations(tiny.TEXTS[0], SITE)[SITE]
    for given in (ids, ids.tolist(), [{"text": tiny.TEXTS[0]}]):
        assert torch.equal(model.activations(given, SITE)[SITE], expected)
