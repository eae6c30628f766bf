"""Removing and swapping subspaces with many classes, in some heads, and at random."""

import gguf
import pytest
import torch
from torch import nn

import probekit as pk
import tiny
from probekit_features import save_control_vector

Z = "blocks.1.attn.hook_z"
ROWS = [
    {"text": f"{first} {second}", "label": number % 3}
    for number, first in enumerate(tiny.WORDS.split())
    for second in ("cat", "dog")
]


def drawn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_erase_makes_the_means_of_hundreds_of_classes_equal():
    labels = torch.arange(1600) % 200
    x = drawn(1600, 256) + 0.1 * drawn(200, 256)[labels]
    rows = [{"input": row, "label": label} for row, label in zip(x, labels.tolist(), strict=True)]
    model = pk.wrap(nn.Sequential(nn.Identity()))
    with model.intervene(pk.intervention("erase", site="0"), data=rows):
        erased = model(x)
    assert erased.view(8, 200, 256).mean(0).std(0).max() < 1e-4
    assert torch.linalg.matrix_rank(erased - erased.mean(0), rtol=1e-4) == 256 - 199


def test_erase_with_heads_makes_the_class_means_of_those_heads_equal():
    model, labels = tiny.model(), torch.tensor([row["label"] for row in ROWS])
    before = model.activations(ROWS, Z)[Z]
    with model.intervene(pk.intervention("erase", site=Z, heads=[1, -1]), data=ROWS):
        after = model.activations(ROWS, Z)[Z]
    means = torch.stack([after[labels == label].mean(0) for label in range(3)])
    assert means[:, [1, 3]].std(0).max() < 1e-5
    assert torch.equal(after[:, [0, 2]], before[:, [0, 2]])


def test_project_with_heads_removes_those_heads_part_of_the_direction():
    model, direction = tiny.model(), drawn(4, 6)
    expected, unit = model.activations(ROWS, Z)[Z], direction[2] / direction[2].norm()
    expected[:, 2] -= (expected[:, 2] @ unit)[:, None] * unit
    with model.intervene(pk.intervention("project", site=Z, direction=direction, heads=2)):
        torch.testing.assert_close(model.activations(ROWS, Z)[Z], expected)


def test_interchange_of_full_rank_in_a_head_is_a_patch_of_that_head():
    model, where = tiny.model(), {"site": Z, "heads": 2, "source": tiny.PAIRED}
    with model.intervene(pk.intervention("patch", **where)):
        expected = model.logits(tiny.TEXTS)
    with model.intervene(pk.intervention("interchange", rank=6, **where)):
        torch.testing.assert_close(model.logits(tiny.TEXTS), expected, atol=1e-4, rtol=0)


def test_a_control_has_the_rank_of_the_real_rows_and_is_shared_as_they_are():
    model, sites = tiny.model(), ["blocks.0.hook_resid_post", "blocks.2.hook_resid_post"]
    rows = torch.cat([drawn(2, 24), drawn(2, 24)]).bfloat16()
    direction = pk.Artifact("direction", {site: rows.clone() for site in sites})
    with model.intervene(pk.intervention("project", site=sites, direction=direction, random=0)):
        x = torch.cat([*model.activations(ROWS, sites).values()])
    assert torch.linalg.matrix_rank(x, rtol=1e-5) == 22
    assert (x @ rows.float().T).abs().max() > 0.1


def test_shuffling_is_refused_as_the_control_of_pca():
    probe = {"use": "direction", "site": Z, "toward": {"label": 0}, "away": {"label": 1}}
    probes = [probe | {"method": "pca", "shuffled": 0}]
    with pytest.raises(pk.InputError, match="no control"):
        pk.run({"model": tiny.model(), "data": ROWS, "stages": {"find": {"probes": probes}}})


def test_directions_that_meet_between_two_blocks_are_summed_in_a_control_vector(tmp_path):
    parts = {"blocks.1.hook_resid_post": torch.ones(2), "blocks.2.hook_resid_pre": torch.ones(2)}
    save_control_vector(pk.Artifact("direction", parts), tmp_path / "a.gguf")
    [tensor] = gguf.GGUFReader(tmp_path / "a.gguf").tensors
    assert (tensor.name, tensor.data.tolist()) == ("direction.1", [2, 2])
