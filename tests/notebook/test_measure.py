"""`pk.measure` and its pictures, against plain torch."""

import io
import re
from html import unescape
from typing import ClassVar

import pandas as pd
import pytest
import torch
from tokenizers import Tokenizer, models

import probekit as pk
import tiny
from probekit.report.figures import in_notebook

TEXT, CLEAN = "the cat sat on the mat", "a dog ran to the park"
PAIR = {"text": TEXT, "clean": CLEAN, "answer": " home", "distractor": " tree"}
LABELS = [f"{at} {word}" for at, word in enumerate(TEXT.split())]


@pytest.fixture(scope="module")
def model():
    return tiny.model()


def drawn(figure):
    return pd.read_csv(io.StringIO(figure.csv), keep_default_na=False)


def tooltips(figure):
    return [unescape(text) for text in re.findall("<title>(.*?)</title>", in_notebook(figure))]


@torch.no_grad()
def hooked(model, text, module, hook, before=False):
    register = module.register_forward_pre_hook if before else module.register_forward_hook
    with register(hook):
        return model.module(tiny.ids(text)).logits[0, -1]


def output_of(model, module, text=TEXT):
    seen = []
    hooked(model, text, module, lambda _, args, output: seen.append(output[0]))
    return seen[0]


def difference(logits):
    return float(logits[tiny.VOCABULARY.index("home")] - logits[tiny.VOCABULARY.index("tree")])


def test_top_tokens_are_those_of_each_text_under_the_open_block(model):
    with model.intervene(pk.intervention("scale", site="blocks.1.hook_mlp_out", factor=-2)):
        result = pk.measure(model, tiny.TEXTS, {"use": "top_tokens", "count": 3})
    for index, text in enumerate(tiny.TEXTS):
        logits = hooked(model, text, model.module.transformer.h[1].mlp, lambda _, a, y: -2 * y)
        values, ids = logits.softmax(0).topk(3)
        rows = result.rows("token_prob", example=str(index))
        bars = drawn(result.figures["Top tokens"][index])
        assert rows["rank"].tolist() == bars["rank"].tolist() == [1, 2, 3]
        assert rows["token"].tolist() == bars["token"].tolist() == [tiny.VOCABULARY[i] for i in ids]
        assert bars["probability"].tolist() == pytest.approx(values.tolist(), abs=1e-5)
    assert list(result.figures) == ["Top tokens"]


def test_the_lens_has_each_layers_top_token_at_each_position(model):
    result = pk.measure(model, TEXT, "logit_lens")
    tiles, net = drawn(result.figures["Logit lens"]), model.module
    for layer, block in enumerate(net.transformer.h):
        top = net.lm_head(net.transformer.ln_f(output_of(model, block))).softmax(1).max(1)
        row = tiles[tiles["layer"] == layer]
        assert row["input token"].tolist() == TEXT.split()
        assert row["top token"].tolist() == [tiny.VOCABULARY[i] for i in top.indices]
        assert row["probability"].tolist() == pytest.approx(top.values.tolist(), abs=1e-5)
    assert list(result.figures) == ["Logit lens", "lens_kl against lens_layer"]


def test_attention_keeps_repeated_tokens_apart(model):
    eager = tiny.module(attn_implementation="eager")
    pattern = eager(tiny.ids(TEXT), output_attentions=True).attentions[0][0, 2]
    tiles = drawn(pk.measure(model, TEXT, "attention").figures["Attention on example 0"]["a0.h2"])
    for end in ("", "attends to "):
        tiles[f"{end}label"] = tiles[f"{end}position"].astype(str) + " " + tiles[f"{end}token"]
    table = tiles.pivot(index="label", columns="attends to label", values="attention").fillna(0)
    assert list(table.index) == list(table.columns) == LABELS
    assert torch.allclose(torch.tensor(table.to_numpy()).float(), pattern, atol=1e-5)


def centre_of(figure):
    return figure.spec["layer"][0]["encoding"]["color"]["scale"]["domain"][1]


def test_a_grid_of_layers_and_tokens_is_centred_on_the_run_that_is_not_patched(model):
    patch = {"use": "patch", "source": "clean", "site": "blocks.$layer.hook_resid_post"}
    axes = {"layer": {"range": [0, "blocks"]}, "at": [0, 4, -1]}
    interventions = [patch | {"positions": "$at"}]
    result = pk.measure(model, PAIR, "logit_diff", axes=axes, interventions=interventions)
    figure = result.figures["logit_diff by layer and at"]
    tiles = drawn(figure)
    assert len(tiles) == len(result.metrics) == 3 * tiny.LAYERS
    for tile in tiles.itertuples():
        block = model.module.transformer.h[tile.layer]
        clean = output_of(model, block, CLEAN)

        def copy(_, args, y, at=tile.at, clean=clean):
            y[0, at] = clean[at]

        assert tile.logit_diff == pytest.approx(
            difference(hooked(model, TEXT, block, copy)), abs=1e-4
        )
        assert tile.token == TEXT.split()[tile.at]
    plain = difference(model.module(tiny.ids(TEXT)).logits[0, -1].detach())
    assert centre_of(figure) == pytest.approx(plain, abs=1e-4)


def test_a_grid_of_layers_and_heads_keeps_what_is_not_swept_in_its_centre(model):
    halve = {"use": "scale", "site": "hook_embed", "factor": 0.5}
    ablate = {"use": "ablate", "site": "blocks.$layer.attn.hook_z", "heads": "$head"}
    axes = {"layer": {"range": [0, "blocks"]}, "head": {"range": [0, "heads"]}}
    result = pk.measure(model, PAIR, "logit_diff", axes=axes, interventions=[halve, ablate])
    figure, body = result.figures["logit_diff by layer and head"], model.module.transformer

    def without_head_1(_, args):
        return args[0].index_fill(2, torch.arange(6, 12), 0)

    with body.wte.register_forward_hook(lambda _, args, y: y / 2):
        ablated = hooked(model, TEXT, body.h[2].attn.c_proj, without_head_1, before=True)
        plain = model.module(tiny.ids(TEXT)).logits[0, -1].detach()
    tiles = drawn(figure).set_index(["layer", "head"])
    assert "token" not in tiles and len(tiles) == tiny.LAYERS * tiny.HEADS
    assert tiles.loc[(2, 1), "logit_diff"] == pytest.approx(difference(ablated), abs=1e-4)
    assert centre_of(figure) == pytest.approx(difference(plain), abs=1e-4)


def test_a_text_is_shaded_by_a_unit_or_a_direction(model):
    x, site = output_of(model, model.module.transformer.h[1]), "blocks.1.hook_resid_post"
    direction = torch.linspace(-1, 2, tiny.WIDTH)
    along = x @ direction / direction.norm()
    for probe, expected in [
        ({"use": "token_values", "features": 5}, x[:, 5]),
        ({"use": "token_values", "direction": direction}, along),
        ({"use": "projection", "direction": direction}, along),
        ({"use": "projection", "direction": pk.Artifact("d", {"vector": direction})}, along),
    ]:
        findings = pk.measure(model, TEXT, probe | {"site": site}).findings
        [(_, tokens, values)] = next(f for f in findings if f["kind"] == "shaded")["lines"]
        assert tokens == TEXT.split()
        assert values == pytest.approx(expected.tolist(), abs=1e-5)


def test_a_plugins_picture_is_drawn_only_when_it_is_shown_and_is_stored(model, tmp_path):
    calls = []

    class Length(pk.Probe):
        pictured: ClassVar = ("length",)

        def measure(self, cell):
            yield {"metric": "length", "value": len(cell.examples)}

        def draw(self, rows, result):
            calls.append(rows["value"].tolist())
            yield pk.Shaded("Mine", [("a", ["</script>"], [1])])

    result = pk.measure(model, tiny.TEXTS, Length, "loss")
    assert "length: 3" in repr(result) and not calls
    assert "&lt;/script&gt;" in result._repr_html_() and calls == [[3]]
    stages = {"read": {"use": "forward", "probes": [Length]}}
    pk.run({"model": model, "data": tiny.TEXTS, "stages": stages}, tmp_path)
    assert [finding["title"] for finding in pk.load(tmp_path).findings] == ["Mine"]


@pytest.mark.slow
def test_awkward_tokens_stay_text_in_pictures_tooltips_and_tables():
    odd = {" a": "·a", "\n": "\\n", "</script>": "</script>", '"\\': '"\\', "猫": "猫"}
    odd |= {"\x00": "\\x00", "\u200b": "\\u200b", "=1": "=1"}
    words = [*odd, *tiny.VOCABULARY[len(odd) :]]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "cat"))
    model = pk.wrap(tiny.module(), tokenizer)
    every = {"use": "top_tokens", "count": 100}
    result = pk.measure(model, torch.arange(len(odd)), every, "logit_lens", "attention")
    bars, lens = (result.figures[title] for title in ("Top tokens", "Logit lens"))
    pattern = result.figures["Attention on example 0"]["a0.h0"]
    for at, shown in enumerate(odd.values()):
        assert any(f"; token: {shown}; probability: 0." in text for text in tooltips(bars))
        assert any(f"position: {at}; input token: {shown}; " in text for text in tooltips(lens))
        assert any(f"position: {at}; token: {shown}; " in text for text in tooltips(pattern))
    assert "'=1" in drawn(bars)["token"].tolist()
    assert "</script>" not in "".join(map(in_notebook, (lens, bars, pattern)))


@pytest.mark.parametrize(
    "given",
    [tiny.ids(TEXT), tiny.ids(TEXT)[0], tiny.ids(TEXT)[0].tolist(), list(tiny.ids(TEXT)[0])],
)
def test_ids_are_taken_as_torch_hands_them_back(model, given):
    expected = model.module(tiny.ids(TEXT)).logits[0, -1].softmax(0).max().item()
    assert pk.measure(model, given, "top_tokens").metrics["value"][0] == pytest.approx(expected)
    assert model.decode(given) in (TEXT, [TEXT])
    assert model.generate(given, 2) == model.generate(TEXT, 2)


def test_one_id_and_a_tensor_without_axes_are_numbers(model):
    cat = torch.tensor(tiny.VOCABULARY.index("cat"))
    assert model.decode(cat) == model.decode(int(cat)) == "cat"
    one = torch.tensor(1)
    with model.capture("blocks.0.attn.hook_z", heads=one, positions=one) as acts:
        model(TEXT)
    assert "blocks.0.attn.hook_z: [1, 1, 1, 6] float32" in repr(acts)
    assert pk.intervention("ablate", site="blocks.0.attn.hook_z", heads=one).heads == (1,)


@pytest.mark.parametrize("bad", [None, 1.5, [None], [["a"]], [], object()])
def test_bad_input_is_named(model, bad):
    with pytest.raises(pk.InputError):
        pk.measure(model, bad, "top_tokens")
    with pytest.raises(pk.InputError):
        pk.measure(model, TEXT, bad)
    with pytest.raises(pk.InputError):
        model.generate(bad)
    with pytest.raises(pk.InputError), model.capture([bad]):
        pass
    with pytest.raises(pk.InputError), model.intervene(bad):
        pass


def test_pooled_activations_patch_each_input_with_its_own(model):
    site = f"blocks.{tiny.LAYERS - 1}.hook_resid_post"
    values = model.activations(tiny.TEXTS[:2], site)[site]
    with model.intervene(pk.intervention("patch", site=site, values=values, positions=-1)):
        patched = model.logits([TEXT, CLEAN])[:, -1]
    for row, text in zip(patched, tiny.TEXTS, strict=False):
        assert torch.allclose(row, model.module(tiny.ids(text)).logits[0, -1], atol=1e-5)


@pytest.mark.parametrize(
    "family",
    ["gpt2", *(pytest.param(name, marks=pytest.mark.slow) for name in list(tiny.CONFIGS)[1:])],
)
def test_wildcards_match_every_listed_site(family):
    model = tiny.model(family)
    modules = list(model.module.named_modules())
    listed = {site.name: site.shape for site in model.sites([TEXT]) if ":" not in site.name}
    assert list(model.module.named_modules()) == modules
    with torch.no_grad(), model.capture("**") as acts:
        model(TEXT)
    first = {name: x[0] if isinstance(x, list) else x for name, x in acts.items()}
    assert {name: tuple(x.shape) for name, x in first.items()} == listed
