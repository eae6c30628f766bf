"""LoRA adapters, and weights that are quantized or offloaded, from Python and from a recipe."""

import warnings
from functools import partial

import peft
import pytest
import torch
import transformers

import probekit as pk
import tiny
from probekit_circuits import score_edges

slow = partial(pytest.param, marks=pytest.mark.slow)
DATA = [
    {"text": text, "other": other, "answer": " cat", "distractor": " dog"}
    for text, other in zip(tiny.TEXTS, tiny.PAIRED, strict=True)
]
WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


def lora(module, task="CAUSAL_LM"):
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type=task, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(module, config).eval()


def sweep(model, layers, heads, data=DATA):
    patch = {
        "use": "patch",
        "source": "other",
        "site": "blocks.$layer.attn.hook_z",
        "heads": "$head",
    }
    recipe = {"model": model, "data": data, "axes": {"layer": layers, "head": heads}}
    recipe["stages"] = {"read": {"use": "forward", "probes": ["logit_diff"]}}
    with warnings.catch_warnings(action="ignore"):
        result = pk.run(recipe | {"interventions": [patch], "analyses": []})
    assert result.cells["error"].isna().all(), result.run["cells"][0]["traceback"]
    return result


@torch.no_grad()
def by_hand(net, tokenizer, layers, heads, data=DATA):
    projections = [module for name, module in net.named_modules() if name.endswith(".o_proj")]
    width, found = net.config.head_dim, []

    def put(head, source, _, args):
        z, columns = args[0].clone(), slice(head * width, (head + 1) * width)
        z[..., columns] = source[0][..., columns]
        return (z,)

    for layer, head, row in ((a, b, row) for a in layers for b in heads for row in data):
        ids = {key: torch.tensor([tokenizer.encode(value)]) for key, value in row.items()}
        source = []
        with projections[layer].register_forward_pre_hook(lambda _, a, s=source: s.append(a[0])):
            net(ids["other"])
        with projections[layer].register_forward_pre_hook(partial(put, head, source)):
            logits = net(ids["text"]).logits[0, -1]
        found.append((logits[ids["answer"]] - logits[ids["distractor"]]).item())
    return found


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("saved")
    tiny.module("llama", **WIDE).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    base = str(tmp_path / "base")
    lora(transformers.AutoModelForCausalLM.from_pretrained(base)).save_pretrained(tmp_path / "lora")
    return base, str(tmp_path / "lora")


@pytest.mark.parametrize(
    "way", [slow("lora"), slow("4bit"), slow("8bit"), "offloaded", "4bit lora"]
)
def test_a_head_sweep_equals_hooks_from_python_and_from_a_recipe(saved, tmp_path, way):
    (base, adapter), options, loading = saved, {}, {}
    if "bit" in way:
        four = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
        config = transformers.BitsAndBytesConfig(**four if "4" in way else {"load_in_8bit": True})
        options, loading = (
            {"quantize": way[:4]},
            {"quantization_config": config, "device_map": "cpu"},
        )
    if way == "offloaded":
        places = dict.fromkeys(("model.embed_tokens", "model.layers.1", "lm_head"), "disk")
        rest = ("model.layers.0", "model.layers.2", "model.norm", "model.rotary_emb")
        options = loading = {"device_map": places | dict.fromkeys(rest, "cpu")}
        options["offload_folder"] = str(tmp_path / "offloaded")
    net = transformers.AutoModelForCausalLM.from_pretrained(base, **loading)
    if "lora" in way:
        net, options = peft.PeftModel.from_pretrained(net, adapter), options | {"adapter": adapter}
    expected = by_hand(net, tiny.tokenizer(), [0, 1], [0, 3])
    for model in (pk.wrap(net, tiny.tokenizer()), {"use": "hf", "name": base, **options}):
        result = sweep(model, [0, 1], [0, 3])
        assert result.metrics["value"].tolist() == pytest.approx(expected, abs=2e-4)
        assert bool(result.run["notes"]) == (way == "8bit")  # the others share their work
    model, ids = pk.wrap(net, tiny.tokenizer()), tiny.ids(tiny.TEXTS[0])
    own = net.generate(ids, max_new_tokens=3, eos_token_id=-1, do_sample=False)[0, -3:].tolist()
    assert model.generate_ids(tiny.TEXTS, 3, stop_at_eos=False)[0].ids == own
    assert len(model.find_sites(["blocks.*.attn.hook_result", "blocks.*.attn.hook_k"])) == 6
    trained = [p.requires_grad for p in model.parameters()]
    scores = score_edges(model, DATA[:1], source="other")["scores"]
    assert [p.requires_grad for p in model.parameters()] == trained
    with torch.no_grad():
        source = net.get_input_embeddings()(tiny.ids(tiny.PAIRED[0]))
    embedded = net.get_input_embeddings()(ids).detach().requires_grad_()
    logits = net(inputs_embeds=embedded).logits[0, -1]
    cat, dog = tiny.ids("cat dog")[0]
    [gradient] = torch.autograd.grad(logits[cat] - logits[dog], embedded)
    expected = ((source - embedded) * gradient).sum().item()
    assert scores[0].sum().item() == pytest.approx(expected, rel=0.02)


def test_an_adapters_folder_brings_its_base_and_only_it_is_trained(saved, tmp_path):
    fit = {"use": "train", "steps": 2, "save_weights": True}
    recipe = {"model": {"use": "hf", "name": saved[1]}, "data": DATA, "stages": {"fit": fit}}
    after = pk.run(recipe, tmp_path / "out").weights("main seed=0")
    before = pk.wrap(saved[1]).state_dict()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "lora_" in name} != set()


def test_a_lora_model_stops_at_any_of_its_eos_tokens():
    net = lora(tiny.module("llama"))
    [free] = pk.wrap(net, tiny.tokenizer()).generate_ids(["the cat"], 4, stop_at_eos=False)
    net.get_base_model().generation_config.eos_token_id = [1, free.ids[0]]
    assert pk.wrap(net, tiny.tokenizer()).generate_ids(["the cat"], 4)[0].ids == []


def test_positions_hold_in_a_lora_models_own_generate():
    model = pk.wrap(lora(tiny.module("llama")), tiny.tokenizer())
    edit = pk.intervention("scale", site="blocks.0.hook_resid_post", factor=-4, positions=[1, 7])
    with model.intervene(edit):
        ours = model.generate_ids(tiny.TEXTS[:1], 5)[0].ids
        own = model.module.generate(tiny.ids(tiny.TEXTS[0]), max_new_tokens=5, do_sample=False)
    assert own[0, 6 : 6 + len(ours)].tolist() == ours


@torch.no_grad()
def test_a_lora_classifier_reads_each_padded_rows_own_last_token():
    config = tiny.module("llama", pad_token_id=4).config
    net = lora(transformers.LlamaForSequenceClassification(config), "SEQ_CLS")
    alone = torch.cat([net(tiny.ids(text)).logits for text in tiny.TEXTS])
    torch.testing.assert_close(pk.wrap(net, tiny.tokenizer()).logits(tiny.TEXTS), alone)


def test_a_lora_t5_decodes_as_its_own_generate_does():
    net = lora(tiny.module("t5"), "SEQ_2_SEQ_LM")
    made = pk.wrap(net, tiny.tokenizer()).generate_ids(tiny.TEXTS, 3, stop_at_eos=False)
    own = [
        net.generate(input_ids=tiny.ids(t), max_new_tokens=3)[0, 1:].tolist() for t in tiny.TEXTS
    ]
    assert [each.ids[: len(ids)] for each, ids in zip(made, own, strict=True)] == own


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [False, True])
def test_on_smollm2_and_a_lora_copy_a_head_sweep_equals_hooks(adapted):
    model = pk.wrap("HuggingFaceTB/SmolLM2-135M-Instruct")
    if adapted:
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj", "o_proj"]
        )
        model = pk.wrap(peft.get_peft_model(model.module, config).eval(), model.tokenizer)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.05, generator=torch.Generator().manual_seed(0))
    story = "When John and Mary went out, {} gave the bag to"
    row = {"text": story.format("Mary"), "other": story.format("John")}
    data, cells = [row | {"answer": " Mary", "distractor": " John"}], ([3, 20, 29], [0, 4, 8])
    expected = by_hand(model.module, model.tokenizer, *cells, data)
    assert sweep(model, *cells, data).metrics["value"].tolist() == pytest.approx(expected, abs=1e-3)
    assert len({round(each, 3) for each in expected}) > 5


def test_gradients_pass_through_4_bit_layers_that_have_been_run(saved):
    """In training mode bitsandbytes never takes the kernel that has no backward pass."""
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")

    def gradient(training):
        net = transformers.AutoModelForCausalLM.from_pretrained(
            saved[0], quantization_config=config, device_map="cpu"
        ).train(training)
        with torch.no_grad():
            net(ids := tiny.ids(tiny.TEXTS[0]))
        if not training:
            pk.wrap(net)
        embeddings = net.get_input_embeddings()(ids).detach().requires_grad_()
        return torch.autograd.grad(net(inputs_embeds=embeddings).logits[0, -1, 7], embeddings)[0]

    found, expected = gradient(False), gradient(True)
    assert (found - expected).norm() < 0.1 * expected.norm()


def test_an_input_that_the_model_would_drop_is_refused():
    with pytest.raises(pk.InputError, match='Did you mean "output_attentions"'):
        tiny.model().generate(tiny.TEXTS, 1, inputs={"output_attention": True})
