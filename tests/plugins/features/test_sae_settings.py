"""Each field of an autoencoder's configuration is honoured or refused."""

import dataclasses
import json

import pytest
import sae_lens
import torch
from sae_lens.registry import SAE_CLASS_REGISTRY
from sae_lens.saes.sae import SAEMetadata

import probekit as pk
import tiny
from probekit_features.autoencoders import settings

pytestmark = pytest.mark.filterwarnings("ignore:\\nThis SAE has non-empty")
SITE, FEATURES, IDS = "blocks.1.hook_resid_post", "added.f.features", tiny.ids(tiny.TEXTS[2])
OUT = {"hook_name_out": "blocks.1.hook_mlp_out"}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def coder(kind="standard", config=(), **metadata):
    cls, configuration = SAE_CLASS_REGISTRY[kind]
    config = {"d_in": tiny.WIDTH, "d_sae": 40} | dict(config)
    if "transcoder" in kind:
        config |= {"d_out": tiny.WIDTH, "apply_b_dec_to_input": False}
    torch.manual_seed(0)
    sae = cls(configuration(**config, metadata=SAEMetadata(**metadata)))
    for parameter in sae.parameters():
        parameter.normal_(std=0.3)
    return sae.eval()


def shaken(family="gpt2"):
    """Norms start with no gain and layers with no bias, which would hide mistakes."""
    net, generator = tiny.module(family), torch.Generator().manual_seed(1)
    for parameter in net.parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn(parameter.shape, generator=generator)
    return net


def attach(sae, site=SITE, **options):
    return pk.intervention("sae", id="f", site=site, sae=sae, **options)


def run(net, *items, inputs=IDS):
    """The features and the logits."""
    model = pk.wrap(net, tiny.tokenizer())
    with model.intervene(*items), model.capture(FEATURES) as seen:
        logits = model.logits(inputs)
    return seen[FEATURES], logits


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def test_every_field_of_the_installed_configurations_is_accounted_for():
    for _, configuration in SAE_CLASS_REGISTRY.values():
        fields = {field.name for field in dataclasses.fields(configuration)} - {"metadata"}
        stated = dict.fromkeys(fields, "1") | {"architecture": configuration.architecture()}
        assert settings._checked(stated, {}, ()) == stated


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("gated", {}),
        ("jumprelu", {"apply_b_dec_to_input": False}),
        ("topk", {"k": 5, "rescale_acts_by_decoder_norm": True}),
        ("matching_pursuit", {"max_iterations": 3}),
        ("temporal", {"n_heads": 2, "bottleneck_factor": 4, "normalize_activations": "layer_norm"}),
    ],
)
def test_without_its_error_the_model_gets_the_autoencoders_own_output(kind, config):
    net, sae = tiny.module(), coder(kind, config)
    model = pk.wrap(net, tiny.tokenizer(padding_side="left"))
    with model.intervene(attach(sae, error=False)):
        found = model.logits(tiny.TEXTS)
    with net.transformer.h[1].register_forward_hook(lambda _, args, x: sae(x)):
        for row, text in zip(found, tiny.TEXTS, strict=True):
            expected = net(tiny.ids(text)).logits[0]
            close(row[-len(expected) :], expected)


def test_a_temporal_autoencoder_generates_only_without_the_cache():
    net, sae = tiny.module(), coder("temporal", {"n_heads": 2, "bottleneck_factor": 4})
    with net.transformer.h[1].register_forward_hook(lambda _, args, x: sae(x)):
        expected = net.generate(IDS, max_new_tokens=3, use_cache=False)[0, IDS.shape[1] :]
    with (model := pk.wrap(net, tiny.tokenizer())).intervene(attach(sae, error=False)):
        assert model.generate(tiny.TEXTS, 3, cache=False)[2].strip() == model.decode(expected)
        with pytest.raises(pk.InputError, match="cache: false"):
            model.generate(tiny.TEXTS, 3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}
    for family in ("gpt2", "llama"):
        folders[family] = tmp_path_factory.mktemp(family)
        with torch.no_grad():
            shaken(family).save_pretrained(folders[family])
        tiny.tokenizer().save_pretrained(folders[family])
    return folders


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "fold_ln"),
    [
        ("gpt2", True),
        *(pytest.param(name, False, marks=pytest.mark.slow) for name in ("gpt2", "llama")),
    ],
)
def test_it_reads_what_transformer_lens_has_after_processing_the_weights(saved, family, fold_ln):
    from transformer_lens import TransformerBridge

    processing = {"center_writing_weights": True, "fold_value_biases": True, "fold_ln": fold_ln}
    bridge = TransformerBridge.boot_transformers(str(saved[family]), device="cpu")
    bridge.enable_compatibility_mode(**processing)
    cache, net = bridge.run_with_cache(IDS)[1], shaken(family)
    paths = {
        "hook_resid_pre": "transformer.h.0",
        "hook_mlp_out": "transformer.h.1.mlp.c_proj",
        "attn.hook_z": "transformer.h.1.attn.c_proj:input",
    }
    for name in (*paths, "hook_attn_out", "attn.hook_v", "mlp.hook_post"):
        x = cache[site := f"blocks.1.{name}"].flatten(2)
        sae = coder(config={"d_in": x.shape[2]}, model_from_pretrained_kwargs=processing)
        close(run(net, attach(sae, site))[0], sae.encode(x))
        if family == "gpt2" and name in paths:
            close(run(net, attach(sae, paths[name]))[0], sae.encode(x))


def test_one_of_a_single_head_reads_and_replaces_that_head():
    net, site = tiny.module(), "blocks.1.attn.hook_z"
    sae = coder(config={"d_in": 6}, hook_name=site, hook_head_index=2)

    def splice(_, args):
        z = args[0].clone()
        z[..., 12:18] = sae(z[..., 12:18])
        return z

    with net.transformer.h[1].attn.c_proj.register_forward_pre_hook(splice):
        expected = net(IDS).logits
    close(run(net, attach(sae, site, error=False))[1], expected)


@pytest.mark.parametrize(
    ("stated", "passed_by"),
    [
        ({"exclude_special_tokens": True}, [0, 3]),
        ({"exclude_special_tokens": [tiny.VOCABULARY.index("cat")]}, [2]),
        ({"seqpos_slice": (1, None), "context_size": 4}, [0]),
        ({"seqpos_slice": (1, -2), "context_size": 6}, [0, 4, 5]),
    ],
)
def test_tokens_that_it_was_not_trained_on_pass_it_by(stated, passed_by):
    net, sae, ids = tiny.module(), coder(**stated), tiny.ids("<s> the cat </s> a dog")

    def splice(_, args, x):
        rebuilt = sae(x)
        rebuilt[:, passed_by] = x[:, passed_by]
        return rebuilt

    with net.transformer.h[1].register_forward_hook(splice):
        expected = net(ids).logits
    features, logits = run(net, attach(sae, error=False), inputs=ids)
    close(logits, expected)
    assert (~features[0].any(1)).nonzero()[:, 0].tolist() == passed_by


@pytest.mark.parametrize("error", [True, False])
@pytest.mark.parametrize(
    ("stated", "reads"),
    [
        ({"hook_name": "blocks.1.hook_mlp_in"}, "stream"),
        ({"hook_name": "blocks.1.mlp.hook_in"}, "normed"),
        ({"hook_name": "blocks.1.ln2.hook_normalized"}, "scaled"),
        (
            {
                "hook_name": "blocks.1.hook_mlp_in",
                "hf_hook_name": "language_model.layers.1.pre_feedforward_layernorm.output",
            },
            "normed",
        ),
    ],
)
def test_a_transcoder_reads_its_input_and_changes_the_mlps_output(stated, reads, error):
    net, sae = shaken("gemma2"), coder("skip_transcoder", **stated, **OUT)
    block, seen = net.model.layers[1], {}

    def read(_, args, y):
        scaled = args[0] / (args[0].square().mean(-1, keepdim=True) + 1e-6).sqrt()
        seen.update(stream=args[0], normed=y, scaled=scaled)

    def write(_, args, y):
        x = seen[reads]
        return (y if error else sae(x)) - sae.encode(x)[..., :20] @ sae.W_dec[:20]

    with (
        block.pre_feedforward_layernorm.register_forward_hook(read),
        block.post_feedforward_layernorm.register_forward_hook(write),
    ):
        expected = net(IDS).logits
    ablate = pk.intervention("ablate", site=f"{FEATURES}{list(range(20))}")
    close(run(net, attach(sae, stated["hook_name"], error=error), ablate)[1], expected)


def test_a_transcoder_keeps_its_input_while_a_patch_reads_its_source():
    net, sae = tiny.module(), coder("transcoder", hook_name="blocks.1.hook_mlp_in", **OUT)
    item = attach(sae, "blocks.1.hook_mlp_in")
    patch = pk.intervention("patch", site="blocks.1.mlp.hook_post", source=tiny.PAIRED)
    close(run(net, item, patch, inputs=tiny.TEXTS)[0], run(net, item, inputs=tiny.TEXTS)[0])


def test_it_is_refused_at_another_site_and_accepted_under_another_name_of_its_own():
    net, sae = tiny.module(), coder(hook_name=SITE)
    states = net(IDS, output_hidden_states=True).hidden_states
    for name in ("blocks.2.hook_resid_pre", "transformer.h.1", "transformer.h.2.ln_1:input"):
        close(run(net, attach(sae, name))[0], sae.encode(states[2]))
    with pytest.raises(pk.InputError, match=r"another site.*ignore: hook_name"):
        run(net, attach(sae, "blocks.1.hook_resid_pre"))
    moved = attach(sae, "blocks.1.hook_resid_pre", ignore="hook_name")
    close(run(net, moved)[0], sae.encode(states[1]))


def test_it_is_refused_on_a_model_of_another_name():
    net, sae = tiny.module(), coder(model_name="gpt2-small")
    net.config.name_or_path = "openai-community/gpt2"
    close(run(net, attach(sae))[1], net(IDS).logits)
    net.config.name_or_path = "distilbert/distilgpt2"
    with pytest.raises(pk.InputError, match="ignore: model_name"):
        run(net, attach(sae))


@pytest.mark.parametrize("wanted", [True, False])
def test_prompts_must_start_as_those_of_its_training_did(wanted):
    item, model = attach(coder(prepend_bos=wanted)), tiny.model()
    with (right := pk.wrap(model, bos=wanted)).intervene(item):
        assert len(right.generate(tiny.TEXTS, 2)) == 3
    wrong = pk.wrap(model, bos=not wanted)
    with pytest.raises(pk.InputError, match=f"bos: {str(wanted).lower()}"), wrong.intervene(item):
        wrong(tiny.TEXTS)


@pytest.mark.parametrize(
    ("config", "metadata", "named"),
    [
        ({"normalize_activations": "expected_average_only_in"}, {}, "normalize_activations"),
        ({"normalize_activations": "covariance_whitening"}, {}, "normalize_activations"),
        ({}, {"input_scale": 3}, "input_scale"),
        ({}, {"model_from_pretrained_kwargs": {"checkpoint_index": 4}}, "checkpoint_index"),
        ({}, {"hook_name": "blocks.0.hook_resid_post"}, "hook_name"),
        ({}, {"prepend_bos": True}, "prepend_bos"),
    ],
)
def test_a_saved_one_is_refused_by_the_field_before_the_run(
    saved, tmp_path, config, metadata, named
):
    coder(config=config, **metadata).save_model(tmp_path)
    recipe = {
        "model": {"use": "hf", "name": str(saved["gpt2"])},
        "data": tiny.TEXTS,
        "stages": {"s": {"probes": ["loss"]}},
        "interventions": [{"use": "sae", "site": SITE, "path": tmp_path}],
    }
    with pytest.raises(pk.InputError, match=f"ignore: {named}"):
        pk.run(recipe)


def test_a_field_that_sae_lens_would_drop_and_a_batchs_top_k_are_refused(tmp_path):
    file = coder().save_model(tmp_path)[1]
    file.write_text(json.dumps(json.loads(file.read_text()) | {"input_scale": 3, "unset": None}))
    item = {"id": "f", "site": SITE, "path": tmp_path}
    with pytest.raises(pk.InputError, match="input_scale"):
        run(tiny.module(), pk.intervention("sae", **item))
    features, _ = run(tiny.module(), pk.intervention("sae", **item, ignore="input_scale"))
    close(features, run(tiny.module(), attach(coder()))[0])
    config = sae_lens.BatchTopKTrainingSAEConfig(d_in=tiny.WIDTH, d_sae=40, k=3)
    with pytest.raises(pk.InputError, match="depend on its batch"):
        run(tiny.module(), attach(sae_lens.BatchTopKTrainingSAE(config)))
