"""Attribution patching, path patching, direct effects and head scores, against plain hooks."""

from contextlib import ExitStack
from functools import partial

import pandas as pd
import pytest
import torch

import probekit as pk
import tiny
from places import ROOT
from probekit_circuits import draw_attention

EXAMPLES = [
    {"text": text, "twin": twin, "answer": " cat", "distractor": " dog", "word": text.split()[1]}
    for text, twin in zip(tiny.TEXTS, tiny.PAIRED, strict=True)
]
CAT, DOG = (tiny.VOCABULARY.index(word) for word in ("cat", "dog"))


def measure(model, *probes, data=EXAMPLES, **more):
    stages = {"read": {"use": "forward", "probes": list(probes)}}
    result = pk.run({"model": model, "data": data, "stages": stages} | more)
    assert not [each for each in result.findings if each["kind"] == "problem"]
    return result


def by_hand(net, text, read=(), write={}):  # noqa: B006
    """The logit difference, and the inputs of the modules `read`. `write` changes modules' inputs."""
    seen = {}
    with ExitStack() as stack:
        for module, change in write.items():
            stack.enter_context(module.register_forward_pre_hook(lambda _, a, f=change: f(a[0])))
        for module in read:
            stack.enter_context(
                module.register_forward_pre_hook(lambda m, a: seen.update({m: a[0]}))
            )
        logits = net(tiny.ids(text)).logits[0, -1]
    return logits[CAT] - logits[DOG], seen


def products(net, module, example):
    value, own = by_hand(net, example["text"], [module])
    [gradient] = torch.autograd.grad(value, own[module])
    return ((by_hand(net, example["twin"], [module])[1][module] - own[module]) * gradient)[
        0
    ].detach()


def test_attribution_by_position_head_and_unit_on_rows_of_unequal_length():
    model = tiny.model()
    block, common = model.module.transformer.h[1], {"use": "attribution", "source": "twin"}
    heads = common | {
        "site": "blocks.*.attn.hook_z",
        "by": ["position", "head"],
        "batch_tokens": 14,
    }
    result = measure(model, heads | {"verify": 3})
    for number, example in enumerate(EXAMPLES):
        expected = products(model.module, block.attn.c_proj, example).view(-1, 4, 6).sum(2)
        rows = result.rows("attribution", at_layer=1, example=str(number))
        assert rows["value"].tolist() == pytest.approx(expected.flatten().tolist(), abs=1e-5)
    for row in result.rows("patching_effect").itertuples():
        module, example = (
            model.module.transformer.h[row.at_layer].attn.c_proj,
            EXAMPLES[int(row.example)],
        )
        theirs = by_hand(model.module, example["twin"], [module])[1][module]
        chosen = torch.zeros_like(theirs, dtype=torch.bool)
        chosen.view(-1, 4, 6)[row.at_position, row.at_head] = True
        write = {module: partial(theirs.where, chosen)}
        patched = by_hand(model.module, example["text"], write=write)
        assert row.value == pytest.approx(
            (patched[0] - by_hand(model.module, example["text"])[0]).item(), abs=1e-5
        )
    assert "Attribution beside real patching" in result.figures
    units = common | {"site": "blocks.1.mlp.hook_post[9,3]", "by": "unit", "positions": [1, -1]}
    expected = (
        sum(products(model.module, block.mlp.c_proj, each)[[1, -1]].sum(0) for each in EXAMPLES) / 3
    )
    rows = measure(model, units).rows("attribution")
    assert dict(zip(rows["at_unit"], rows["value"], strict=True)) == pytest.approx(
        {9: expected[9].item(), 3: expected[3].item()}, abs=1e-5
    )


def test_features_of_an_autoencoder_get_the_attribution_of_their_directions():
    model, rotation = (
        tiny.model(),
        torch.linalg.qr(torch.randn(24, 24, generator=torch.Generator().manual_seed(0))).Q,
    )

    class Rotation:
        def encode(self, x):
            return x @ rotation

        def decode(self, features):
            return features @ rotation.T

    sae = pk.intervention("sae", id="f", site="blocks.2.hook_resid_pre", sae=Rotation())
    probe = {
        "use": "attribution",
        "source": "twin",
        "site": "added.f.features",
        "by": "unit",
        "verify": 1,
    }
    found = measure(model, probe, data=EXAMPLES[:1], interventions=[sae]).artifact("attribution")
    block = model.module.transformer.h[2]
    value, own = by_hand(model.module, tiny.TEXTS[0], [block])
    change = by_hand(model.module, tiny.PAIRED[0], [block])[1][block] - own[block]
    expected = (change @ rotation) * (torch.autograd.grad(value, own[block])[0] @ rotation)
    torch.testing.assert_close(found["added.f.features"], expected.sum((0, 1)), atol=1e-5, rtol=0)


@pytest.mark.parametrize("receiver", ["logits", "m2", "a2.h1<v>"])
@torch.no_grad()
def test_path_patching_equals_four_passes_by_hand(receiver):
    model = tiny.model()
    net, blocks = model.module, model.module.transformer.h
    outs = [block.attn.c_proj for block in blocks]
    reader = {"logits": net.transformer.ln_f, "m2": blocks[2].ln_2}.get(
        receiver, blocks[2].attn.c_attn
    )
    patch = {"use": "path_patch", "source": "twin", "sender": "a0.h$head", "receiver": receiver}
    result = measure(model, "logit_diff", interventions=[patch], axes={"head": [0, 1, 3]})
    assert not result.run["notes"]
    for row in result.rows("logit_diff").itertuples():
        example, head = EXAMPLES[int(row.example)], slice(6 * row.head, 6 * row.head + 6)
        held = by_hand(net, example["text"], outs)[1]
        held[outs[0]][..., head] = by_hand(net, example["twin"], outs)[1][outs[0]][..., head]
        holding = {module: lambda _, z=z: z for module, z in held.items()}
        arriving = by_hand(net, example["text"], [reader], holding)[1][reader]

        def only_the_value(module, args, output, arriving=arriving):
            output[..., 54:60] = module.forward(arriving)[..., 54:60]

        if "<" in receiver:
            with reader.register_forward_hook(only_the_value):
                expected = by_hand(net, example["text"])[0]
        else:
            expected = by_hand(net, example["text"], write={reader: lambda _, x=arriving: x})[0]
        assert row.value == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@torch.no_grad()
def test_direct_effects_go_through_the_final_norm_at_this_runs_scale(family):
    model, generator = tiny.model(family), torch.Generator().manual_seed(0)
    norm = model.module.transformer.ln_f if family == "gpt2" else model.module.model.norm
    for parameter in norm.parameters():
        parameter += torch.randn(parameter.shape, generator=generator)
    rows = measure(model, "logit_attribution").rows("direct_effect", example="1")
    with model.capture("blocks.1.hook_mlp_out", "blocks.2.hook_resid_post") as seen:
        model(tiny.TEXTS[1])
    part, stream = (
        seen[site][0, -1] for site in ("blocks.1.hook_mlp_out", "blocks.2.hook_resid_post")
    )
    toward = model.module.lm_head.weight[CAT] - model.module.lm_head.weight[DOG]
    assert rows["value"].sum() == pytest.approx((norm(stream) @ toward).item(), abs=1e-3)
    if family == "gpt2":
        part, stream = part - part.mean(), stream - stream.mean()
    scaled = part / (stream.square().mean() + 1e-6).sqrt() * (norm.weight + (family == "gemma2"))
    assert rows.query("at_layer == 1 and at_head == 2")["sender"].tolist() == ["a1.h2"]
    found = rows.set_index("sender")["value"]
    assert found["m1"] == pytest.approx((scaled @ toward).item(), abs=1e-3)
    assert found["bias"] == pytest.approx((norm(stream * 0) @ toward).item(), abs=1e-3)


def test_head_scores_find_planted_patterns_and_the_picture_shows_them():
    def planted(x, context):
        for head, back in enumerate((4, 1, 5)):
            x[:, head] = torch.ones(x.shape[2] - back).diag(-back)
        return x

    model, edit = tiny.model("llama"), pk.intervention(planted, site="blocks.1.attn.hook_pattern")
    probes = {"use": "head_scores", "length": 5}, {"use": "attention", "heads": ["a1.h1"]}
    result = measure(model, *probes, interventions=[edit])
    for head, metric in enumerate(("induction", "previous_token", "duplicate_token")):
        means = result.rows(metric, at_layer=1).groupby("at_head")["value"].mean()
        assert means[:3].tolist() == [float(each == head) for each in range(3)]
    with model.intervene(edit):
        tiles = draw_attention(model, "the cat sat on the mat", ["a1.h2"]).charts["a1.h2"].data
    assert tiles.to_numpy().tolist() == [[5, "mat", 0, "the", 1]]
    assert "Attention on example 0" in result.figures


@pytest.mark.slow
def test_gpt2_has_the_published_name_movers_and_induction_heads():
    """Wang et al. (arXiv:2211.00593): three heads copy the name, and two work against it."""
    model = pk.wrap("openai-community/gpt2", bos=True)
    pairs = pd.read_csv(ROOT / "recipes/data/ioi_three_names.csv").head(8)
    patch = {"use": "path_patch", "source": "corrupt", "sender": "a${layer}.h${head}"}
    result = measure(
        model,
        "logit_diff",
        data=pairs.assign(text=pairs["clean"]).to_dict("records"),
        axes={"layer": [9, 10, 11], "head": [0, 6, 7, 9, 10]},
        interventions=[patch],
    )
    order = list(result.metrics.groupby(["layer", "head"])["value"].mean().sort_values().index)
    assert set(order[:2]) == {(9, 9), (9, 6)} and set(order[-2:]) == {(10, 7), (11, 10)}
    scores = measure(model, {"use": "head_scores", "count": 2}).rows("induction")
    means = scores.groupby(["at_layer", "at_head"])["value"].mean()
    assert set(means[means > 0.7].index) == {(5, 5), (7, 10), (6, 9), (5, 1), (7, 2)}
