import copy
import re
from contextlib import ExitStack, contextmanager

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

import probekit as pk
import probekit_weights
import tiny

IDS = torch.randint(5, 25, (2, 7), generator=torch.Generator().manual_seed(0))
LLAMA = r"(embed_tokens|o_proj|down_proj)$"
EXPERTS = r"(embed_tokens|o_proj|mlp)$"
SQUARE = tiny.CONFIGS["llama"] | {"intermediate_size": tiny.WIDTH, "num_experts_per_tok": 2}
slow = pytest.mark.slow


def made(family, **config):
    """No bias is zero."""
    if family in tiny.CONFIGS:
        net = tiny.module(family, **config)
    else:
        config = transformers.AutoConfig.for_model(family, vocab_size=25, pad_token_id=0, **config)
        net = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in net.parameters():
        parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return net


def directions(width=tiny.WIDTH, count=1):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(1))


@contextmanager
def by_hand(net, writers, rows):
    basis = torch.linalg.qr(rows.T).Q

    def project(module, args, x):
        if isinstance(x, tuple):
            return project(module, args, x[0]), *x[1:]
        return x - x @ basis @ basis.T

    with ExitStack() as stack:
        for path, module in net.named_modules():
            if re.search(writers, path):
                stack.push(module.register_forward_hook(project))
        yield


def orthogonalise(rows, **options):
    return pk.intervention("orthogonalise", direction=rows, **options)


@pytest.mark.parametrize(
    ("family", "config", "writers"),
    [
        ("gpt2", {}, r"(wte|wpe|c_proj)$"),
        ("mixtral", {"intermediate_size": tiny.WIDTH}, EXPERTS),
        pytest.param("llama", {"attention_bias": True, "mlp_bias": True}, LLAMA, marks=slow),
        pytest.param("gemma", {}, LLAMA, marks=slow),
        pytest.param(
            "gpt_neox", {"use_parallel_residual": True}, r"(embed_in|dense|4h_to_h)$", marks=slow
        ),
        pytest.param(
            "opt", {"word_embed_proj_dim": 16}, r"(project_in|positions|out_proj|fc2)$", marks=slow
        ),
        pytest.param("gpt_oss", SQUARE | {"num_local_experts": 4}, EXPERTS, marks=slow),
        pytest.param(
            "qwen2_moe",
            SQUARE
            | {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8},
            EXPERTS,
            marks=slow,
        ),
    ],
)
@torch.no_grad()
def test_it_and_its_weights_equal_projecting_each_writer_by_hooks(
    family, config, writers, tmp_path
):
    net = made(family, **config)
    model, before, rows = pk.wrap(net), net(IDS).logits, directions(net.config.hidden_size, 2)
    with by_hand(net, writers, rows):
        expected = net(IDS).logits
    with model.intervene(orthogonalise(rows)):
        assert_close(net(IDS).logits, expected, atol=1e-4, rtol=0)
        probekit_weights.export(model, tmp_path / "out")
        net.save_pretrained(tmp_path / "saved")
    for folder in ("out", "saved"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        assert_close(loaded(IDS).logits, expected, atol=1e-4, rtol=0)
    assert (expected - before).abs().max() > 0.1 and torch.equal(net(IDS).logits, before)


@pytest.mark.parametrize("order", ["first", "last", "of peft"])
@torch.no_grad()
def test_a_lora_cannot_write_the_direction_back(order, tmp_path):
    net, rows, items = made("llama", num_hidden_layers=1), directions(), []
    if order == "of peft":
        net = get_peft_model(net, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    else:
        items = [pk.intervention("lora")]
    model = pk.wrap(net)
    with model.intervene(*items):
        for parameter in model.added.parameters():
            parameter.normal_(std=0.3)
        with by_hand(net, LLAMA, rows):
            expected = net(IDS).logits
    items.insert(order == "last", orthogonalise(rows))
    with model.intervene(*items):
        assert_close(net(IDS).logits, expected, atol=1e-4, rtol=0)
        probekit_weights.export(model, tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("place", [0, pytest.param(1, marks=slow), pytest.param(2, marks=slow)])
@torch.no_grad()
def test_two_act_in_their_order_on_a_layer_and_its_lora(place, tmp_path):
    net, (one, two) = made("llama", num_hidden_layers=1), directions(count=2).split(1)
    model, lora = pk.wrap(net), pk.intervention("lora")
    with model.intervene(lora):
        for parameter in model.added.parameters():
            parameter.normal_(std=0.3)
        with by_hand(net, LLAMA, one), by_hand(net, LLAMA, one + two):
            expected = net(IDS).logits
    items = [orthogonalise(one), orthogonalise(one + two)]
    items.insert(place, lora)
    with model.intervene(*items):
        assert_close(net(IDS).logits, expected, atol=1e-4, rtol=0)
        probekit_weights.export(model, tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_close(loaded(IDS).logits, expected, atol=1e-4, rtol=0)


def test_an_adapter_that_would_lack_it_is_not_saved(tmp_path):
    net = get_peft_model(made("llama", num_hidden_layers=1), LoraConfig(target_modules=["o_proj"]))
    with pk.wrap(net).intervene(orthogonalise(directions()), step=1) as model:
        for save in (lambda: net.save_pretrained(tmp_path), model.state_dict):
            with pytest.raises(pk.InputError, match="only its adapter"):
                save()
    assert not list(tmp_path.iterdir())


def test_training_under_it_equals_training_under_hooks():
    net, rows = made("llama", num_hidden_layers=1, tie_word_embeddings=True), directions()
    fit = {"use": "train", "steps": 2, "optimizers": [{"use": "sgd", "lr": 0.3}]}
    data = [{"ids": ids} for ids in IDS.tolist()]
    recipe = {"model": net, "data": {"train": data, "test": data}, "analyses": []}
    recipe["stages"] = {"fit": fit, "read": {"probes": ["loss"]}}
    item = {"use": "orthogonalise", "direction": rows, "during": "fit"}
    found = pk.run(recipe | {"interventions": [item]}).rows("loss")["value"].mean()
    twin = copy.deepcopy(net)
    with by_hand(twin, LLAMA, rows):
        for _ in range(2):
            twin.zero_grad()
            twin(IDS, labels=IDS).loss.backward()
            torch.optim.SGD(twin.parameters(), 0.3).step()
    assert found == pytest.approx(twin(IDS, labels=IDS).loss.item(), abs=1e-4)


def test_a_random_control_removes_as_many_other_dimensions():
    model, site = tiny.model(n_layer=1), "blocks.0.hook_resid_post"
    ids, removed = torch.arange(60).view(2, 30) % 25, []
    for random in (None, 0, 1):
        with (
            model.intervene(orthogonalise(directions(count=2), random=random)),
            model.capture(site) as seen,
        ):
            model(ids)
        _, sizes, basis = torch.linalg.svd(seen[site].flatten(0, 1))
        assert (sizes < 1e-4).sum() == 2
        removed.append(basis[-2:])
    assert torch.linalg.matrix_rank(torch.cat(removed), atol=1e-2) == 6


@slow
def test_it_works_in_bfloat16_and_passes_the_checks():
    model, item = tiny.model(), orthogonalise(directions())
    pk.testing.check_invariance(model, tiny.TEXTS, item)
    pk.testing.check_restoration(model, tiny.TEXTS, item)
    with model.intervene(item):
        expected = model.logits(IDS)
    with model.bfloat16().intervene(item):
        assert_close(model.logits(IDS).float(), expected, atol=0.15, rtol=0)
    with (
        pytest.raises(pk.InputError, match="no equal form"),
        tiny.model("gemma2").bfloat16().intervene(item),
    ):
        pass


@pytest.mark.parametrize(
    ("family", "config", "words"),
    [
        ("gemma2", {}, r'RMSNorm "model.layers.0.post_attention_layernorm" writes.*`project`'),
        ("bert", {}, r'LayerNorm "bert.embeddings.LayerNorm" writes'),
        pytest.param("opt", {"do_layer_norm_before": False}, "no equal form", marks=slow),
        ("t5", {}, "needs one stream"),
    ],
)
def test_a_model_without_an_equal_form_is_refused(family, config, words):
    model = pk.wrap(made(family, **config))
    with pytest.raises(pk.InputError, match=words), model.intervene(orthogonalise(directions())):
        pass


@pytest.mark.parametrize(
    ("direction", "words"),
    [
        ([1.0, 2.0], "the stream is 24 wide"),
        ([0.0] * 24, "is zero"),
        (pk.Artifact("found", dict.fromkeys("ab", directions())), "Name one in `tensor`"),
    ],
)
def test_a_direction_that_cannot_serve_is_refused(direction, words):
    with (
        pytest.raises(pk.InputError, match=words),
        tiny.model(n_layer=1).intervene(orthogonalise(direction)),
    ):
        pass
