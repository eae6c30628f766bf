"""SAE features as a site, against sae-lens's own hooks; and activations token by token."""

import shutil

import datasets
import pytest
import torch
from sae_lens import StandardSAE, StandardSAEConfig

import probekit as pk
import tiny

SITE, FEATURES, IDS = "blocks.1.hook_resid_post", "added.f.features", tiny.ids(tiny.TEXTS[2])


def autoencoder(normalize="none", **metadata):
    torch.manual_seed(0)
    sae = StandardSAE(StandardSAEConfig(d_in=tiny.WIDTH, d_sae=40, normalize_activations=normalize))
    sae.cfg.metadata.hook_name = SITE
    for key, value in metadata.items():
        setattr(sae.cfg.metadata, key, value)
    for parameter in sae.parameters():
        parameter.data.normal_(std=0.3)
    return sae


def spliced(sae, error=True, hooks=(), centre=False):
    net, sae.use_error_term = tiny.module(), error

    def splice(_, args, x):
        mean = x.mean(-1, keepdim=True) * centre
        return sae.run_with_hooks(x - mean, fwd_hooks=list(hooks)) + mean

    net.transformer.h[1].register_forward_hook(splice)
    return net(IDS).logits


@pytest.mark.parametrize("normalize", ["none", "layer_norm", "constant_norm_rescale"])
@pytest.mark.parametrize("error", [True, False])
@torch.no_grad()
def test_an_edit_of_a_feature_is_that_of_sae_lens(normalize, error):
    model, sae = tiny.model(), autoencoder(normalize)

    def boost(acts, hook):
        acts[:, 2:, 3] += 4

    edit = pk.intervention("add", site=f"{FEATURES}[3]", vector=[4.0], positions="2:")
    with model.intervene(pk.intervention("sae", id="f", site=SITE, sae=sae, error=error)):
        unedited = model(IDS).logits
        with model.intervene(edit):
            edited = model(IDS).logits
    assert torch.equal(unedited, model(IDS).logits) == error
    torch.testing.assert_close(unedited, spliced(sae, error), atol=1e-4, rtol=0)
    torch.testing.assert_close(
        edited, spliced(sae, error, [("hook_sae_acts_post", boost)]), atol=1e-4, rtol=0
    )


@torch.no_grad()
def test_one_trained_on_centred_weights_gets_the_stream_minus_its_mean():
    sae = autoencoder(model_from_pretrained_kwargs={"center_writing_weights": True})
    with (model := tiny.model()).intervene(pk.intervention("sae", site=SITE, sae=sae, error=False)):
        torch.testing.assert_close(
            model(IDS).logits, spliced(sae, False, centre=True), atol=1e-4, rtol=0
        )


class Plain:
    def encode(self, x):
        return torch.cat([x, -x], -1).relu()

    def decode(self, features):
        return features[..., :24] - features[..., 24:]


@pytest.mark.parametrize(
    "edit", [{"use": "patch", "source": "other"}, {"use": "ablate", "method": "mean"}], ids=str
)
@pytest.mark.filterwarnings("ignore:Cells ran one at a time")
def test_with_a_lossless_coder_an_edit_of_all_features_is_that_of_the_site(edit):
    data = [{"text": a, "other": b} for a, b in zip(tiny.TEXTS, tiny.PAIRED, strict=True)]
    sae, edit = {"use": "sae", "id": "f", "site": SITE, "sae": Plain()}, edit | {"positions": -1}
    arms = {"features": [sae, edit | {"site": FEATURES}], "site": [edit | {"site": SITE}]}
    recipe = {
        "model": tiny.model(),
        "data": data,
        "stages": {"s": {"use": "forward", "probes": ["kl"]}},
    }
    result = pk.run(recipe | {"arms": {name: {"interventions": own} for name, own in arms.items()}})
    features, site = (result.rows("kl", arm=arm)["value"].tolist() for arm in arms)
    assert features == pytest.approx(site, abs=1e-4) and min(site) > 0.01


def test_training_leaves_it_alone_and_a_wrong_width_is_named():
    sae, fit = autoencoder(), {"use": "train", "steps": 2}
    item = {"use": "sae", "site": SITE, "sae": sae, "error": False}
    pk.run(
        {"model": tiny.model(), "data": tiny.TEXTS, "stages": {"fit": fit}, "interventions": [item]}
    )
    torch.testing.assert_close(sae.state_dict(), autoencoder().state_dict(), atol=0, rtol=0)
    assert all(each.grad is None and each.requires_grad for each in sae.parameters())
    with (
        pytest.raises(pk.InputError, match="width of 24"),
        (model := tiny.model("gpt_neox")).intervene(pk.intervention("sae", site=SITE, sae=sae)),
    ):
        model(IDS)


@pytest.fixture
def top(tmp_path):
    (sae := autoencoder()).save_model(tmp_path / "sae")
    probe = {"use": "top_examples", "site": FEATURES, "features": [5], "count": 2}
    recipe = {"model": tiny.model(), "data": tiny.TEXTS, "stages": {"s": {"probes": [probe]}}}
    recipe["interventions"] = [{"use": "sae", "id": "f", "site": SITE, "path": tmp_path / "sae"}]
    streams = (
        tiny.module()(tiny.ids(t), output_hidden_states=True).hidden_states[2] for t in tiny.TEXTS
    )
    values = [sae.encode(x)[0, :, 5].tolist() for x in streams]
    return pk.run(recipe, tmp_path / "out"), sorted(
        zip(values, tiny.TEXTS, strict=True), key=lambda e: -max(e[0])
    )


def test_top_examples_are_those_with_the_highest_peaks(top):
    [shown] = [each for each in top[0].findings if each["kind"] == "shaded"]
    for (_, tokens, values), (expected, text) in zip(shown["lines"], top[1][:2], strict=True):
        assert [each.strip() for each in tokens] == text.split()
        assert values == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_report_shades_the_peak_most(top, browse, tmp_path):
    with browse(tmp_path / "out/report.html") as page:
        pieces = page.locator(".is-shaded .pieces").first.locator(".piece")
        colours = pieces.evaluate_all(
            "all => all.map(each => getComputedStyle(each).backgroundColor)"
        )
    alphas, values = [float(each.rstrip(")").split(",")[3]) for each in colours], top[1][0][0]
    assert alphas == pytest.approx([0.8 * each / max(values) for each in values], abs=0.011)


def test_activations_stream_into_a_datasets_folder_that_is_made_again_if_it_is_lost(tmp_path):
    tiny.module().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    probe = {"use": "save_activations", "site": [SITE, "blocks.0.attn.hook_z"], "positions": "1:"}
    recipe = {"model": {"use": "hf", "name": str(tmp_path / "model")}, "data": tiny.TEXTS * 25}
    recipe |= {"stages": {"save": {"probes": [probe]}}, "analyses": []}
    with pytest.raises(pk.InputError, match="Give `out`"):
        pk.run(recipe)
    shutil.rmtree(pk.run(recipe, tmp_path / "out").artifact("activations").folder)
    pk.run(recipe, tmp_path / "out")
    saved = datasets.load_from_disk(pk.load(tmp_path / "out").artifact("activations").folder)
    assert len(saved) == 25 * (5 + 2 + 7)
    last = saved[-7:]
    assert set(last["example"]) == {"74"} and last["position"] == [*range(1, 8)]
    assert last["token_id"] == IDS[0, 1:].tolist() and last["token"][0].strip() == "big"
    expected = tiny.module()(IDS, output_hidden_states=True).hidden_states[2][0, 1:]
    torch.testing.assert_close(torch.tensor(last[SITE]), expected, atol=1e-4, rtol=0)
