"""Positions by meaning, windows of blocks and units, on rows of unequal length."""

import pytest
import torch

import probekit as pk
import tiny

ROWS = [
    {"text": "the big cat sat on the mat", "subject": "big cat", "at": 4},
    {"text": "a dog ran to the park", "subject": "dog", "at": "0 2"},
]
SITE = "blocks.1.hook_mlp_out"


def zeroed(model, rows, site=SITE, **options):
    """For each row, the numbers of its tokens that the edit set to zero."""
    zero = pk.intervention("scale", site=site, factor=0, **options)
    with model.intervene(zero):
        found = model.activations(pk.Examples(rows), SITE, positions="prompt", pool=None)[SITE]
    lengths = map(len, model.prompt_ids(pk.Examples(rows)))
    return [(~x[:n].any(1)).nonzero()[:, 0].tolist() for x, n in zip(found, lengths, strict=True)]


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ("1:3", [[1, 2], [1, 2]]),
        ("-2:", [[5, 6], [4, 5]]),
        ("5:", [[5, 6], [5]]),
        ({"span": "subject"}, [[1, 2], [1]]),
        ({"span": "subject", "take": "last", "shift": 1}, [[3], [2]]),
        ({"text": "the", "occurrence": -1}, [[5], [4]]),
        ({"column": "at"}, [[4], [0, 2]]),
        ([{"span": "subject", "take": "first"}, -1], [[1, 6], [1, 5]]),
    ],
)
def test_an_edit_reaches_the_tokens_that_are_named(positions, expected):
    assert zeroed(tiny.model(), ROWS, positions=positions) == expected


def test_a_role_names_the_content_of_its_turn():
    template = "{% for m in messages %}<s> {{ m.content }} </s> {% endfor %}<s>"
    model = pk.wrap(tiny.module(), tiny.tokenizer(chat_template=template))
    chat = [{"role": "system", "content": "a cat"}, {"role": "user", "content": "a cat sat"}]
    assert zeroed(model, [{"text": chat}], positions={"role": "user"}) == [[5, 6, 7]]


def run(rows, edit, model=None, **more):
    stages = {"read": {"use": "forward", "probes": ["loss"]}}
    recipe = {"model": model or tiny.model(), "data": rows, "stages": stages, "analyses": []}
    return pk.run(recipe | {"interventions": [edit]} | more)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"positions": {"text": "mat"}}, 'does not have "mat"'),
        ({"positions": {"text": "the"}}, "2 times. Choose one with `occurrence`"),
        ({"positions": {"span": "subject"}, "source_positions": 0}, "has 2 tokens"),
    ],
)
def test_a_span_that_does_not_fit_names_its_row_before_the_run(options, message):
    with pytest.raises(pk.InputError, match=f"Example [01].*{message}"):
        run(ROWS, {"use": "patch", "source": "text", "site": SITE, **options})


def test_a_patch_finds_its_span_anew_in_a_source_of_another_length():
    model, site = tiny.model(), "blocks.1.hook_resid_pre"
    row = {"text": "the cat sat on", "other": "a big dog and the cat sat"}
    patch = pk.intervention("patch", source="other", site=site, positions={"text": "cat sat"})
    with model.intervene(patch):
        found = model.activations(pk.Examples([row]), site, positions="prompt", pool=None)[site]
    own, other = (
        model.module(tiny.ids(text), output_hidden_states=True).hidden_states[1][0]
        for text in row.values()
    )
    torch.testing.assert_close(found[0], torch.cat([own[:1], other[5:7], own[3:]]))


@pytest.mark.parametrize(("layer", "blocks"), [(0, [0]), (1, [0, 1]), (2, [1, 2]), (3, [2])])
def test_a_window_of_sums_is_clipped_to_the_blocks_that_exist(layer, blocks):
    edit = {"use": "scale", "factor": 0, "site": "blocks.[${layer-1}:${layer+1}].hook_mlp_out"}
    result = run(tiny.TEXTS[:1], edit, axes={"layer": [layer]})
    net, ids = tiny.module(), tiny.ids(tiny.TEXTS[0])
    for block in blocks:
        net.transformer.h[block].mlp.register_forward_hook(lambda _, a, out: out * 0)
    expected = net(ids, labels=ids).loss.item()
    assert result.rows("loss")["value"].item() == pytest.approx(expected, abs=1e-5)


def test_units_are_the_only_ones_edited():
    model, ids = tiny.model(), tiny.ids(tiny.TEXTS[0])
    with model.intervene(pk.intervention("scale", site="blocks.1.mlp.hook_post[3,9]", factor=0)):
        found = model.logits(tiny.TEXTS[0])
    model.module.transformer.h[1].mlp.c_proj.weight.data[[3, 9]] = 0
    torch.testing.assert_close(found, model.module(ids).logits)


def test_zipped_axes_move_together():
    edit = {"use": "scale", "factor": "$factor", "site": "blocks.$layer.hook_mlp_out"}
    axes = {"layer": [0, 2], "factor": [5, 7]}
    cells = run(tiny.TEXTS, edit, axes=axes, zip=[["layer", "factor"]]).cells
    assert cells[["layer", "factor"]].to_numpy().tolist() == [[0, 5], [2, 7]]


@pytest.mark.parametrize("size", [{"std": 0.5}, {"deviations": 3}])
def test_noise_has_the_size_that_was_asked_for(size):
    model, texts = tiny.model(), pk.Examples([" ".join(tiny.WORDS.split()[n:]) for n in range(9)])
    model.module.transformer.wte.weight.data += 4  # a deviation is not a norm

    def embedded():
        found = model.activations(texts, "hook_embed", positions=":12", pool=None)
        return found["hook_embed"]

    clean = embedded()
    noise = pk.intervention("noise", site="hook_embed", positions=":12", **size)
    with model.intervene(noise, data=texts):
        added = embedded() - clean
    expected = size.get("std") or 3 * clean.std().item()
    assert added.std().item() == pytest.approx(expected, rel=0.06)
    assert abs(added.mean()) < 0.1 * expected
