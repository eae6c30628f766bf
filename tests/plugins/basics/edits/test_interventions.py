"""What `patch`, `ablate`, `add` and `bypass` do beyond the five checks."""

import numpy as np
import pytest
import torch

import probekit as pk
import tiny

SITE = "blocks.1.hook_resid_pre"
LONG, SHORT = "the big cat sat on", "a dog ran"


def seen(model, inputs, *items, site=SITE, **options):
    with model.intervene(*items, **options), model.capture(site) as found:
        model(inputs)
    return found[site]


def patch(site=SITE, **options):
    return pk.intervention("patch", site=site, **options)


@pytest.mark.parametrize(("text", "source"), [(LONG, SHORT), (SHORT, LONG)])
@pytest.mark.parametrize("positions", [[-1], [-2, -1], [0, 2]])
def test_unequal_lengths_pair_from_the_end_that_the_positions_count_from(text, source, positions):
    model = tiny.model()
    expected = seen(model, text)
    expected[0, positions] = seen(model, source)[0, positions]
    assert torch.allclose(seen(model, text, patch(source=[source], positions=positions)), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": [SHORT]}, "unclear which tokens pair up"),
        ({"source": [SHORT], "positions": [0, -1]}, "unclear which tokens pair up"),
        ({"source": [SHORT], "positions": 4}, "position 4 is not in both"),
        ({"source": [SHORT], "positions": -1, "site": "*.1.attn.hook_pattern"}, "equal lengths"),
        ({"source": [LONG, LONG]}, "2 values for 1 inputs"),
        ({"source": "clean"}, "given no examples"),
        ({"source": [LONG], "positions": "generated"}, "only for the positions of the prompt"),
        ({}, "one of `source` and `values`"),
        ({"values": [1, 2]}, r"shape \[2\].*needs \[24\]"),
        ({"values": "abc"}, "should be numbers"),
    ],
)
def test_an_ambiguous_patch_is_refused(options, message):
    with pytest.raises(pk.InputError, match=message):
        seen(tiny.model(), LONG, patch(**options))


@pytest.mark.parametrize("family", ["gpt2", "opt"])
def test_a_patched_prompt_decodes_like_its_source_and_new_tokens_are_left_alone(family):
    model, settings = tiny.model(family), {"temperature": 1, "seed": [1, 2, 3]}
    site = "hook_embed" if family == "gpt2" else "model.decoder.embed_tokens"
    expected = model.generate_ids(tiny.PAIRED, 6, **settings)
    with model.intervene(patch(site, source=tiny.PAIRED)):
        found = model.generate_ids(tiny.TEXTS, 6, **settings)
    assert [each.ids for each in found] == [each.ids for each in expected]


@pytest.mark.parametrize(("positions", "reached"), [("all", True), ("prompt", False)])
def test_values_reach_generated_tokens_unless_positions_leave_them_out(positions, reached):
    model, last = tiny.model(), []
    block = model.module.transformer.h[1]
    with model.intervene(patch(values=7.0, positions=positions)):
        hook = block.ln_1.register_forward_pre_hook(lambda _, given: last.append(given[0][0, -1]))
        model.generate_ids([LONG], 3)
        hook.remove()
    assert [bool((x == 7).all()) for x in last[-3:]] == [True, reached, reached]


def test_listed_sources_stay_with_their_inputs_when_batches_are_sorted_by_length():
    model = tiny.model()
    with model.intervene(patch(source=tiny.PAIRED)):
        found = model.activations(tiny.TEXTS, SITE, batch_tokens=12)[SITE]
    assert torch.allclose(found, model.activations(tiny.PAIRED, SITE)[SITE], atol=1e-5)


def test_cross_attention_patterns_are_patched_over_the_sources_tokens():
    model, site = tiny.model("t5"), "decoder_blocks.1.cross_attn.hook_pattern"
    found = seen(model, tiny.TEXTS, patch(site, source=tiny.PAIRED), site=site)
    assert torch.allclose(found, seen(model, tiny.PAIRED, site=site))


def test_a_capture_can_be_patched_in_unless_padding_could_misalign_it():
    model = tiny.model()
    with model.capture(SITE, positions=-1) as last, model.capture(SITE) as whole:
        model(tiny.PAIRED)
    found = seen(model, tiny.TEXTS, patch(values=last[SITE], positions=-1))
    assert torch.equal(found[1, 2], whole[SITE][1, 2]) and not torch.equal(found[1, 1], found[1, 2])
    with pytest.raises(pk.InputError, match="padded"):
        seen(model, tiny.TEXTS, patch(values=whole[SITE].clone()))


@pytest.mark.parametrize("left", [False, True])
def test_a_capture_of_padded_rows_is_patched_in_token_by_token(left):
    model = tiny.model()
    with torch.no_grad(), model.capture(SITE) as whole:
        model(model.feed(tiny.PAIRED, left=left))
    for values in (whole[SITE], model.activations(tiny.PAIRED, SITE, pool=None)[SITE]):
        with torch.no_grad(), model.intervene(patch(values=values)):
            found = model.logits(tiny.TEXTS)
        for row, text in zip(found, tiny.PAIRED, strict=True):
            expected = model.module(tiny.ids(text)).logits[0]
            assert torch.allclose(row[: len(expected)], expected, atol=1e-4)
    with (
        pytest.raises(
            pk.InputError, match="input 0 has 8 tokens, and its row of the capture has 6"
        ),
        model.intervene(patch(values=whole[SITE])),
    ):
        model(tiny.TEXTS[::-1])


def test_resampling_draws_every_other_example_and_never_the_input_itself():
    model, drawn = tiny.model(), set()
    own = model.activations(tiny.TEXTS, SITE)[SITE]
    item = pk.intervention("ablate", site=SITE, method="resample", positions=-1)
    for seed in range(12):
        with model.intervene(item, data=tiny.TEXTS, seed=seed):
            found = model.activations(tiny.TEXTS, SITE)[SITE]
            bare = seen(model, tiny.TEXTS[0])[:, -1]
        distance, donors = torch.cdist(torch.cat([found, bare]), own).min(1)
        assert distance.max() < 1e-2
        drawn |= set(zip([0, 1, 2, 0], donors.tolist(), strict=True))
    assert drawn == {(row, donor) for row in range(3) for donor in range(3) if row != donor}


@pytest.mark.parametrize(
    ("positions", "numbers"), [("2:", [3, 4, 4, 4]), ("-2:", [4, 4, 4, 4]), ("4:", [None, 4, 4, 4])]
)
def test_a_resampled_slice_goes_on_through_generated_tokens(positions, numbers):
    model, donor = tiny.model(), " ".join(tiny.WORDS.split()[:5])
    theirs, found = seen(model, donor)[0], []

    def keep(x, context):
        if context.positions[0, -1] >= 3:
            found.append(x[0, -1])
        return x

    item = pk.intervention("ablate", site=SITE, method="resample", positions=positions)
    prompts = [tiny.ids(LONG)[0, :3].tolist()]
    with model.intervene(item, pk.intervention(keep, site=SITE), data=[donor]):
        model.generate(prompts, max_new_tokens=5, stop_at_eos=False)
    assert len(theirs) == 5
    for x, number in zip(found, numbers, strict=True):
        assert number is None or torch.allclose(x, theirs[number], atol=1e-5)


def test_the_mean_is_of_the_ablated_position_in_the_named_column():
    model = tiny.model()
    item = pk.intervention("ablate", site=SITE, method="mean", positions=1, source="other")
    data = [{"text": "a", "other": text} for text in tiny.PAIRED]
    expected = torch.stack([seen(model, text)[0, 1] for text in tiny.PAIRED]).mean(0)
    assert torch.allclose(seen(model, LONG, item, data=data)[0, 1], expected, atol=1e-5)


def added(model, site=SITE, seed=0, **options):
    item = pk.intervention("add", site=site, **options)
    return (seen(model, SHORT, item, site=site, seed=seed) - seen(model, SHORT, site=site))[0, 0]


def test_a_random_direction_is_the_same_at_every_strength_and_new_for_each_number_and_seed():
    model, sides = tiny.model(), {"toward": [LONG], "away": [SHORT]}
    real, first = added(model, **sides), added(model, **sides, random=0)
    assert first.norm() == pytest.approx(real.norm().item(), rel=1e-4)
    assert torch.allclose(added(model, **sides, random=0, strength=-3), -3 * first, atol=1e-4)
    for other in (real, added(model, **sides, random=1), added(model, **sides, random=0, seed=1)):
        assert torch.cosine_similarity(first, other, 0).abs() < 0.7


def test_with_heads_the_control_matches_what_is_really_added():
    model = tiny.model()
    options = {"site": "blocks.1.attn.hook_z", "heads": [1, 2], "toward": LONG, "away": SHORT}
    real, control = added(model, **options), added(model, **options, random=0)
    assert torch.allclose(real.norm(dim=1), control.norm(dim=1), atol=1e-4)
    assert not real[[0, 3]].any() and real[[1, 2]].all()


def test_a_vector_from_a_file_is_normalized_to_the_strength(tmp_path):
    np.save(tmp_path / "v.npy", np.array([3.0, 4.0] + [0.0] * 22))
    vector = {"path": tmp_path / "v.npy"}
    found = added(tiny.model(), vector=vector, normalize=True, strength=10)
    assert found[:3].tolist() == pytest.approx([6, 8, 0], abs=1e-5)
    np.save(tmp_path / "v.npy", np.array([{}]))
    with pytest.raises(pk.InputError, match=r"Could not read a tensor from .*v\.npy"):
        added(tiny.model(), vector=vector)


def test_bypassing_a_block_equals_the_model_without_it():
    model, shorter = tiny.model(), tiny.module()
    del shorter.transformer.h[1]
    with model.intervene(pk.intervention("bypass", site="blocks.1.hook_resid_post")):
        found = model.logits(LONG)
    assert torch.allclose(found, shorter(tiny.ids(LONG), use_cache=False).logits, atol=1e-5)


@pytest.mark.parametrize(
    ("site", "message"),
    [("transformer.h.1.mlp.c_fc", "cannot be bypassed"), ("blocks.1.hook_mlp_out", "ablate")],
)
def test_what_cannot_be_bypassed_is_refused(site, message):
    with pytest.raises(pk.InputError, match=message):
        seen(tiny.model(), LONG, pk.intervention("bypass", site=site))
