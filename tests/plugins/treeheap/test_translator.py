import math
from contextlib import ExitStack

import pytest
import torch

import probekit as pk
import tiny
from probekit_treeheap.grammar import BilingualGrammar
from probekit_treeheap.heap import Flow, route
from probekit_treeheap.probes import NativeScale, SourceCut
from probekit_treeheap.translator import RotatingDepth, TreeHeap

NATIVE = math.sqrt(0.5)


@pytest.fixture(scope="module")
def data():
    return BilingualGrammar(pairs=500).load(None, None)


def build(data, **options):
    torch.manual_seed(0)
    return TreeHeap(width=16, hidden=24, **options).place(data).eval()


def source(length):
    return torch.arange(4, 4 + length)[None], torch.ones(1, length, dtype=torch.long)


def tree_by_recursion(encoder, leaves, filled, scale, kup=True):
    """The definitions, one node at a time: node number -> what the decoder reads there."""
    reads, zero = {}, torch.zeros(leaves.shape[-1])

    def fold(node):
        if node >= 32:
            value = leaves[node - 32] if node - 32 < filled else None
            reads[node] = zero if value is None else value
            return value
        children = [child for child in (fold(2 * node), fold(2 * node + 1)) if child is not None]
        if not children:
            reads[node] = zero
            return None
        value = children[0] if len(children) == 1 else scale * (children[0] + children[1])
        correction = encoder.kup.mlp(
            torch.cat([value, reads[2 * node], reads[2 * node + 1]])
        ).tanh()
        reads[node] = value + kup * encoder.kup.gate.sigmoid() * correction
        return value

    fold(1)
    return torch.stack([reads[node] for node in range(1, 64)])


@pytest.mark.parametrize(
    ("depth", "length", "filled"), [(7, 11, 11), (6, 11, 6), (5, 11, 3), (7, 1, 1), (7, 32, 32)]
)
@pytest.mark.parametrize(("scale", "kup"), [(NATIVE, True), (0, True), (0.25, False)])
def test_the_tree_under_both_knobs_follows_the_definitions(data, depth, length, filled, scale, kup):
    model = build(data)
    knobs = (
        pk.intervention("fold_scale", scale=scale),
        pk.intervention("kup_bypass", enabled=not kup),
    )
    with model.intervene(*knobs), model.capture("encoder", "encoder.leaves") as found:
        model(*source(length), torch.tensor([[1]]), depth=depth)
    leaves = found["encoder.leaves"][0]
    assert leaves.any(1).sum() == filled
    expected = tree_by_recursion(model.encoder, leaves, filled, scale, kup)
    torch.testing.assert_close(found["encoder"][0], expected, atol=1e-5, rtol=1e-5)


def test_a_route_is_the_binary_digits_of_the_node():
    assert [route(node) for node in (1, 2, 3, 13)] == [[0], [1, 0], [2, 0], [2, 1, 2, 0]]


@pytest.mark.parametrize("moves", [2, 3])
def test_mass_is_the_product_of_the_shares_along_the_route(moves):
    scores = torch.randn(7, moves, generator=torch.Generator().manual_seed(0))
    shares, expected = scores.softmax(1), []
    for node in range(1, 16):
        mass = shares[node - 1, 0] if moves == 3 and node < 8 else 1.0
        while node > 1:
            mass, node = mass * shares[node // 2 - 1, moves - 2 + node % 2], node // 2
        expected.append(float(mass))
    torch.testing.assert_close(Flow(8)(scores), torch.tensor(expected))


@pytest.mark.parametrize("read", ["levels", "stop"])
def test_no_mass_reaches_an_empty_node_and_none_is_lost(data, read):
    model = build(data, read=read)
    with model.capture("decoder.read.flow", "encoder") as found:
        model(*source(5), torch.tensor([[1]]))
    mass, empty = found["decoder.read.flow"][0], ~found["encoder"][0].any(1)
    assert mass[empty].sum() == 0
    assert (mass if read == "stop" else mass[31:]).sum().item() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("read", ["levels", "stop"])
@pytest.mark.parametrize("depth", [5, 6, 7])
def test_batched_decoding_equals_one_at_a_time_and_uncached(data, read, depth):
    model, texts = build(data, read=read), data.split("specimens").column("text")[::3]
    options = {"max_new_tokens": 6, "inputs": {"depth": depth}}
    with model.intervene(pk.intervention("fold_scale", scale=1)):
        together = model.generate(texts, **options)
        assert together == [model.generate(text, **options)[0] for text in texts]
        assert together == model.generate(texts, cache=False, **options)
    assert len(set(together)) > 1


def test_the_native_scale_leaves_the_logits_bit_identical(data):
    model, specimens = build(data), data.split("specimens")
    with model.intervene(pk.intervention("fold_scale", scale=NATIVE)):
        edited = model.logits(specimens)
    assert torch.equal(edited, model.logits(specimens))


@pytest.mark.parametrize("learned", [False, True])
def test_fold_scale_passes_the_five_checks(data, learned):
    model = build(data, learned_scale=learned)
    if learned:
        model.encoder.scale.values.data = torch.tensor([0.3, 0.9, 1.4])
    pk.testing.check(
        model,
        data.split("specimens").take([0, 5, 9]),
        pk.intervention("fold_scale", scale=0.1),
        neutral=pk.intervention("fold_scale", scale=0.9 if learned else NATIVE),
        oracle=lambda module: module.encoder.merge.register_forward_hook(
            lambda _, args, out: 0.1 * (args[0] + args[1])
        ),
        keywords={"depth": 6},
    )


def test_kup_bypass_passes_the_five_checks(data):
    def closed_gate(module):
        stack, gate = ExitStack(), module.encoder.kup.gate
        stack.callback(gate.data.fill_, gate.item())
        gate.data.fill_(-math.inf)
        return stack

    neutral = pk.intervention("kup_bypass", enabled=False)
    inputs = data.split("specimens").take([0, 5, 9])
    pk.testing.check(
        build(data), inputs, pk.intervention("kup_bypass"), neutral=neutral, oracle=closed_gate
    )


@pytest.mark.parametrize(
    ("use", "site", "strong", "neutral", "factor"),
    [
        ("fold_scale", "encoder.final_layer_norm", {"scale": 1, "native": 4}, {"scale": 1}, 0.25),
        ("kup_bypass", "encoder.block.1.layer.1.DenseReluDense", {}, {"enabled": False}, 0),
    ],
)
def test_both_knobs_pass_the_five_checks_on_t5(use, site, strong, neutral, factor):
    pk.testing.check(
        tiny.model("t5"),
        tiny.TEXTS,
        pk.intervention(use, site=site, **strong),
        neutral=pk.intervention(use, site=site, **neutral),
        oracle=lambda module: module.get_submodule(site).register_forward_hook(
            lambda _, args, out: out * factor
        ),
    )


def test_a_knob_asks_for_a_site_on_a_model_that_names_none():
    knob = pk.intervention("kup_bypass")
    with pytest.raises(pk.InputError, match="needs a `site`"), tiny.model().intervene(knob):
        pass


def test_each_step_trains_the_learned_scale_of_one_depth_in_turn(data):
    model, moved = build(data, learned_scale=True), []
    for step in (1, 2, 3):
        model.zero_grad()
        RotatingDepth().loss(pk.Cell(model, data, step=step), data.split("specimens")).backward()
        moved += model.encoder.scale.values.grad.nonzero().flatten().tolist()
    assert sorted(moved) == [0, 1, 2]


def test_the_native_scale_probe_reads_the_scale_of_the_stages_depth(data):
    model = build(data, learned_scale=True)
    model.encoder.scale.values.data = torch.tensor([0.25, 0.5, 2])
    [row] = NativeScale().measure(pk.Cell(model, data, inputs={"depth": 6}))
    assert row["value"] == 0.5


def test_a_source_is_cut_only_on_request_and_then_only_its_start_is_read(data):
    model, start = build(data, cut=True), torch.tensor([[1]])
    assert torch.equal(model(*source(40), start), model(*source(32), start))
    with pytest.raises(pk.InputError, match=r"40 pieces.*`cut: true`"):
        build(data)(*source(40), start)
    held_out = pk.Data({"train": ["老师"], "test": ["老师" * 39]}, data.tokenizer)
    with pytest.raises(pk.InputError, match="Example 0 has 40 pieces"):
        TreeHeap().check_training(held_out, 1, 1, False)
    long = pk.Data.of(["老师" * 39])  # and its EOS
    cut = [next(SourceCut().measure(pk.Cell(model, long, inputs={"depth": d}))) for d in (7, 6)]
    assert [row["value"] for row in cut] == [8, 0]


def test_an_unknown_depth_is_refused(data):
    with pytest.raises(pk.InputError, match="5, 6 or 7, not 8"):
        build(data).generate("老师", inputs={"depth": 8})
