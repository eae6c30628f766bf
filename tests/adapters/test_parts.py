import pytest
import torch

import probekit as pk
import tiny

IDS, OTHER = tiny.ids(tiny.TEXTS[0]), tiny.ids(tiny.PAIRED[0])
SIZE = tiny.WIDTH // tiny.HEADS


def by_hand(module, ids=IDS, z=None, mlp=None):
    """The logits, and each layer's `hook_z` and MLP output. `z` and `mlp` have edits by layer."""
    seen, handles = {}, []
    for layer, block in enumerate(module.transformer.h):

        def before(_, args, layer=layer):
            x = args[0].unflatten(-1, (tiny.HEADS, SIZE)).clone()
            (z or {}).get(layer, id)(x)
            seen["z", layer] = x
            return x.flatten(2)

        def after(_, __, x, layer=layer):
            seen["mlp", layer] = (mlp or {}).get(layer, torch.clone)(x)
            return seen["mlp", layer]

        handles.append(block.attn.c_proj.register_forward_pre_hook(before))
        handles.append(block.mlp.register_forward_hook(after))
    logits = module(ids).logits
    for handle in handles:
        handle.remove()
    return logits, seen


def under(model, use, data=None, **options):
    with model.intervene(pk.intervention(use, **options), data=data):
        return model.logits(IDS)


def test_a_strangers_edit_reaches_heads_and_mlps_of_several_layers():
    model = tiny.model()
    found = under(model, lambda x, _: -2 * x, site=["a0.h1", "a0.h3", "a2.h0", "m1"])
    z = {0: lambda x: x[:, :, 1::2].mul_(-2), 2: lambda x: x[:, :, 0].mul_(-2)}
    torch.testing.assert_close(found, by_hand(model.module, z=z, mlp={1: lambda x: -2 * x})[0])


def test_a_head_is_captured_and_has_its_gradient():
    model = tiny.model()
    logits, seen = by_hand(model.module)
    [gradient] = torch.autograd.grad(logits[0, -1, 7], seen["z", 1])
    with model.capture("a1.h2", "a1.h2[4,0]", "m2") as acts:
        model(IDS)
    torch.testing.assert_close(acts["a1.h2"], seen["z", 1][:, :, 2:3])
    torch.testing.assert_close(acts["a1.h2[4,0]"], seen["z", 1][:, :, 2:3, [4, 0]])
    torch.testing.assert_close(acts["m2"], seen["mlp", 2])
    found = model.gradients(IDS, "a1.h2", lambda logits: logits[:, -1, 7])
    torch.testing.assert_close(found["a1.h2"], gradient[:, :, 2:3])


@pytest.mark.parametrize("site", ["attn.hook_pattern", "attn.hook_k", "attn.hook_result"])
def test_any_site_with_heads_gives_one_of_them(site):
    model, site = tiny.model("llama"), f"blocks.1.{site}"
    found = under(model, "scale", site=f"{site}.h1", factor=3)
    torch.testing.assert_close(found, under(model, "scale", site=site, heads=1, factor=3))
    assert not torch.allclose(found, model.logits(IDS), atol=1e-3)


def test_the_mean_of_a_head_is_its_own():
    model = tiny.model()
    mean = by_hand(model.module, OTHER)[1]["z", 1][0].mean(0)
    found = under(model, "ablate", [tiny.PAIRED[0]], site="a1.h2", method="mean")
    expected = by_hand(model.module, z={1: lambda x: x[:, :, 2].copy_(mean[2])})[0]
    torch.testing.assert_close(found, expected)


def test_a_head_takes_its_part_of_a_vector_of_all_heads():
    model, vector = tiny.model(), torch.linspace(-2, 2, tiny.WIDTH).view(tiny.HEADS, SIZE)
    artifact = pk.Artifact("direction", {"vector": vector}, {"site": "blocks.1.attn.hook_z"})
    expected = by_hand(model.module, z={1: lambda x: x[:, :, 2].add_(vector[2])})[0]
    torch.testing.assert_close(under(model, "add", site="a1.h2", vector=artifact), expected)


def test_a_module_of_that_name_wins():
    module = tiny.module()
    module.m1 = torch.nn.Identity()
    assert pk.wrap(module).find_sites("m1")[0].module is module.m1


def test_a_bare_index_is_refused_at_a_site_with_heads():
    model, site = tiny.model(), "blocks.1.attn.hook_z[3]"
    spellings = r'"a1.h3", or "blocks.1.attn.hook_z" with `heads: 3`.*hook_z\.h\*\[3\]'
    with pytest.raises(pk.InputError, match=spellings):
        under(model, "ablate", site=site)
    with pytest.raises(pk.InputError, match=spellings):
        model.activations(tiny.TEXTS, site)


def test_units_of_heads_can_still_be_named():
    model, site = tiny.model(), "blocks.1.attn.hook_z[3]"
    _, seen = by_hand(model.module)
    everywhere = by_hand(model.module, z={1: lambda x: x[..., 3].zero_()})[0]
    torch.testing.assert_close(under(model, "ablate", site="a1.h*[3]"), everywhere)
    mean = by_hand(model.module, OTHER)[1]["z", 1][0, :, 2, 3].mean()
    found = under(model, "ablate", [tiny.PAIRED[0]], site=site, heads=2, method="mean")
    expected = by_hand(model.module, z={1: lambda x: x[:, :, 2, 3].fill_(mean)})[0]
    torch.testing.assert_close(found, expected)
    with model.capture(site, heads=2) as acts:
        model(IDS)
    torch.testing.assert_close(acts[site], seen["z", 1][:, :, 2:3, 3:4])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"site": "a1.h4"}, "heads 0 to 3, so no head 4"),
        ({"site": "a3.h0"}, 'short for "blocks.3.attn.hook_z.h0". They run from'),
        ({"site": "a1.h2", "heads": 0}, "one head already"),
        ({"site": "blocks.1.hook_mlp_out.h0"}, "has no heads"),
    ],
)
def test_a_part_that_is_not_there_is_refused(options, message):
    with pytest.raises(pk.InputError, match=message):
        under(tiny.model(), "ablate", **options)


def test_patch_reads_at_its_source_sites():
    model = tiny.model()
    source = by_hand(model.module, OTHER)[1]
    options = {"site": ["m0", "a1.h0"], "source_site": ["m2", "a0.h3"], "source": [tiny.PAIRED[0]]}
    z, mlp = (
        {1: lambda x: x[:, :, 0].copy_(source["z", 0][:, :, 3])},
        {0: lambda _: source["mlp", 2]},
    )
    torch.testing.assert_close(
        under(model, "patch", **options), by_hand(model.module, IDS, z, mlp)[0]
    )
    found = under(
        model,
        "patch",
        **options | {"site": "m0", "source_site": "m2"},
        positions=-1,
        source_positions=1,
    )
    mlp = {0: lambda x: torch.cat([x[:, :-1], source["mlp", 2][:, 1:2]], 1)}
    torch.testing.assert_close(found, by_hand(model.module, mlp=mlp)[0])


@pytest.mark.parametrize(
    ("source_site", "message"),
    [
        ("a0.h1", "Give a `source_site` of that shape"),
        (["m0", "m1"], "names 2 sites, and `site` 1"),
        ("blocks.0.attn.hook_pattern", "are not those of"),
    ],
)
def test_a_source_site_that_does_not_fit_is_refused(source_site, message):
    options = {"site": "blocks.1.attn.hook_z", "source": [tiny.PAIRED[0]]}
    with pytest.raises(pk.InputError, match=message):
        under(tiny.model(), "patch", source_site=source_site, **options)
