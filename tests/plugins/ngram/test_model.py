import copy

import pytest
import torch

import probekit as pk
from ngram_cases import DEVICES, brute_count, brute_frequencies, corpus, gpt, loss
from probekit_ngram.contexts import contexts
from probekit_ngram.gpt import NgramGPT
from probekit_ngram.optimizer import RowRMSProp

DATA = corpus()
TOKENS = DATA.split("train").tokens()
IDS = TOKENS[:4, :-1]


@pytest.mark.parametrize("inject", ["input", "v", "y"])
def test_position_t_never_reads_past_t_or_another_row(inject):
    model = gpt(DATA, inject=inject, orders=[1, 2, 4])
    for t in range(IDS.shape[1] - 1):
        other = (IDS + 1) % 12
        other[1, : t + 1] = IDS[1, : t + 1]
        assert torch.equal(model(other)[1, : t + 1], model(IDS)[1, : t + 1])
        assert not torch.allclose(model(other)[1, t + 1], model(IDS)[1, t + 1])


def test_a_context_is_the_tokens_up_to_its_position():
    assert contexts(torch.tensor([[5, 6, 7]]), 2).tolist() == [[[-1, 5], [5, 6], [6, 7]]]


def test_without_tables_it_is_hugging_faces_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    ours = gpt(DATA, orders=[]).module
    config = GPT2Config(vocab_size=12, n_positions=10, n_embd=16, n_layer=2, n_head=2)
    config.activation_function = "gelu"
    theirs = GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        for (name, mine), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
            mine.add_(0.2 * torch.randn_like(mine))
            other.copy_(mine.t() if name.startswith("blocks") else mine)
    torch.testing.assert_close(ours(IDS), theirs(IDS).logits)


@pytest.mark.parametrize("inject", ["v", "y"])
def test_gated_injection_equals_a_hand_written_hook(inject):
    model, plain = gpt(DATA, inject=inject, width=96).module, gpt(DATA, orders=[], width=96).module
    assert not any(gate.weight.any() for gate in model.memory.gates.values())
    for gate in model.memory.gates.values():
        torch.nn.init.normal_(gate.weight)
    attention, added = plain.blocks[1].attn, []

    def read(_, args):
        for index, order in enumerate("23"):
            h = args[0][..., 32 * index : 32 * index + 32]
            opening = 2 * torch.sigmoid(h @ model.memory.gates[order].weight.T)
            added.append(opening.repeat_interleave(48, -1) * model.memory.tables[order](IDS))

    attention.register_forward_pre_hook(read)
    if inject == "v":
        attention.qkv.register_forward_hook(
            lambda _, args, out: torch.cat([out[..., :192], out[..., 192:] + sum(added)], -1)
        )
    else:
        attention.out.register_forward_pre_hook(lambda _, args: args[0] + sum(added))
    torch.testing.assert_close(model(IDS), plain(IDS))


def test_initial_values_follow_the_study_and_do_not_depend_on_other_tables():
    both, one = (dict(gpt(DATA, width=64, orders=o).named_parameters()) for o in ([2, 3], [3]))
    assert all(torch.equal(value, both[name]) for name, value in one.items())
    assert one["blocks.0.mlp.0.weight"].std().item() == pytest.approx(0.02, rel=0.05)
    assert one["blocks.0.mlp.2.weight"].std().item() == pytest.approx(0.01, rel=0.05)
    table = one["memory.tables.3.embedding.weight"]
    assert table.abs().max().item() == pytest.approx((3 / 64) ** 0.5, rel=0.01)


def test_collision_free_gives_each_training_context_a_row_and_the_unseen_one():
    table = gpt(DATA, collision_free=True).module.memory.tables["3"]
    seen = torch.tensor(list(brute_count(TOKENS.tolist(), 3)))
    assert sorted(table.rows_of(seen).tolist()) == list(range(1, len(table.embedding.weight)))
    ids = DATA.split().tokens()
    unseen = brute_frequencies(DATA, ids, 3) == 0
    assert unseen.any() and torch.equal(table.rows_of(contexts(ids, 3)) == 0, unseen)


def test_narrow_rows_are_padded_with_zeros():
    vectors = gpt(DATA, row_width=4).module.memory.tables["2"](IDS)
    assert vectors.shape[-1] == 16 and vectors[..., :4].all() and not vectors[..., 4:].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inject", ["input", "v"])
def test_the_sparse_optimizer_equals_dense_adam_across_a_freeze_a_mask_and_a_fork(inject, device):
    sparse, dense = (gpt(DATA, inject=inject, dtype="float64", device=device) for _ in range(2))
    for table in dense.memory.tables.values():
        table.embedding.sparse = False
    ours = RowRMSProp(sparse.memory.parameters(), lr=0.05)
    theirs = torch.optim.Adam(dense.memory.parameters(), 0.05, betas=(0.0, 0.99), eps=1e-10)
    freeze, mask = pk.intervention("table_freeze"), pk.intervention("mask_low", threshold=2)
    initial = copy.deepcopy(dense.memory.state_dict())
    for phase in ([], [freeze], [], [mask], "fork", []):
        if phase == "fork":
            sparse, state = pk.wrap(copy.deepcopy(sparse.module)), ours.state_dict()
            ours = RowRMSProp(sparse.memory.parameters())
            ours.load_state_dict(state)
            continue
        for model, optimizer in ((sparse, ours), (dense, theirs)):
            with model.intervene(*phase, data=DATA):
                for batch in TOKENS.to(device).split(4):
                    optimizer.zero_grad()
                    for part in batch.chunk(2):  # accumulated gradients repeat rows
                        loss(model, part).backward()
                    optimizer.step()
        torch.testing.assert_close(sparse.memory.state_dict(), dense.memory.state_dict())
    moved = dense.memory.tables["2"].embedding.weight - initial["tables.2.embedding.weight"]
    assert moved.abs().max() > 0.5


def test_loading_state_keeps_step_numbers_exact_for_bfloat16_weights():
    weight = torch.nn.Parameter(torch.zeros(2, 2, dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    first, second = RowRMSProp([weight]), RowRMSProp([weight])
    for _ in range(257):
        first.step()
    second.load_state_dict(first.state_dict())
    assert second.state[weight]["touched"].tolist() == [257, 257]
    assert torch.equal(second.state[weight]["v"], first.state[weight]["v"])


@pytest.mark.parametrize("device", DEVICES)
def test_too_little_memory_is_refused_with_the_estimate(device):
    # Two tables of 2^34 x 64 floats, and as much again for v.
    vast = NgramGPT(rows=1 << 34, device=device)
    with pytest.raises(pk.InputError, match=r"about 16384\.0 GiB.*`accumulate`"):
        vast.check_training(DATA, 32, 1, False)
    NgramGPT(device=device).check_training(DATA, 32, 1, False)


@pytest.mark.parametrize("autocast", [False, True])
def test_the_estimate_of_activations_is_near_what_autograd_keeps(autocast):
    options = NgramGPT(width=64, layers=8, orders=[])
    module, kept = options.create(DATA), {}

    def keep(x):
        if x.numel() >= 480 * 64:  # activations, not weights
            kept[x.untyped_storage().data_ptr()] = x
        return x

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x),
        torch.autocast("cpu", enabled=autocast),
    ):
        loss(module, TOKENS)
    saved = sum(x.untyped_storage().nbytes() for x in kept.values())
    assert options.footprint(DATA, 48, 1, autocast).activations == pytest.approx(saved, rel=0.15)
