import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import probekit as pk
from probekit import kit
from probekit_treeheap.kernel.model import ReadKernel
from probekit_treeheap.kernel.spans import labels, spans
from probekit_treeheap.kernel.task import NodeAccuracy, NodeRead, judge
from probekit_treeheap.kernel.windows import HeapWindows

WINDOW = torch.tensor([[10, 20, 30, 400, 7, 0, 0, 0]])
ALL_NODES = torch.arange(1, 16)[None]
DATA = pk.Data.of([{"ids": [10, 20, 30, 400, 7]}, {"ids": [5, 6, 7, 8, 9, 10, 11, 12]}])


def build(**options):
    torch.manual_seed(0)
    return ReadKernel(**options).place(DATA)


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("reader", "buckets", "published"),
    [
        ("root", 128, 398_209),
        ("kernel", 128, 499_588),
        ("root", 32, 373_537),
        ("kernel", 32, 474_916),
    ],
)
def test_the_parameter_counts_are_the_published_ones(reader, buckets, published):
    assert size(build(reader=reader, buckets=buckets)) == published


@pytest.mark.parametrize("reader", ["flat", "pointer", "transformer"])
def test_a_baseline_is_of_the_kernels_size(reader):
    assert size(build(reader=reader)) == pytest.approx(499_588, rel=0.002)


@pytest.mark.parametrize(
    ("target", "expected"),  # nodes 1, 2, 3 and 5 hold all five tokens, four, [7] and [30, 400]
    [
        ("ordered", [513 + 1775 % 32, 513 + 1740 % 32, 513 + 7, 513 + 830 % 32]),
        ("bag", [513 + 467 % 32, 513 + 460 % 32, 513 + 7, 513 + 430 % 32]),
        ("length", [517, 516, 513, 514]),
        ("first", [10, 10, 7, 30]),
        ("last", [7, 400, 7, 400]),
    ],
)
def test_the_labels_are_those_worked_out_by_hand(target, expected):
    found = labels(spans(WINDOW), target, 32)[0]
    assert found[[0, 1, 2, 4]].tolist() == expected
    assert found[7:12].tolist() == [10, 20, 30, 400, 7]


def steer(model, move):
    """Make the kernel sure of `move(current node)`, a tensor of 0 (stop), 1 (left) or 2 (right)."""

    def scores(_, args, out):
        return 50.0 * F.one_hot(move(args[2]), 3).expand_as(out)

    return model.kernel.register_forward_hook(scores)


@pytest.mark.parametrize(
    ("moves", "end"),
    [({}, 1), ({1: 2, 3: 1}, 6), ({1: 2, 3: 1, 6: 2}, 13), (dict.fromkeys(range(16), 1), 8)],
)
def test_hard_and_soft_reads_end_where_the_moves_lead(moves, end):
    model, table = build(), torch.tensor([moves.get(node, 0) for node in range(16)])
    query = torch.tensor([[end]])
    with steer(model, lambda node: table[node]):
        hard, soft, true = (model(WINDOW, query, read=read) for read in ("hard", "soft", "target"))
    assert hard.reached.item() == end
    torch.testing.assert_close(hard.logits, true.logits)
    torch.testing.assert_close(soft.logits, true.logits)


def test_the_route_loss_counts_each_move_on_the_way_and_the_stop():
    model, table = build(), torch.tensor([{1: 2, 3: 1}.get(node, 0) for node in range(16)])
    with steer(model, lambda node: table[node]):
        right, wrong = (
            model(WINDOW, torch.tensor([[n]]), read="target").route_loss for n in (6, 13)
        )
    assert right.item() == pytest.approx(0)
    assert wrong.item() == pytest.approx(50 / 4)  # it stops at 6, where it should go right


def test_accuracy_counts_only_nodes_that_hold_a_token():
    model = build(target="first").eval()
    always_seven = model.readout.register_forward_hook(
        lambda _, args, out: F.one_hot(torch.tensor(7), 641).float().expand_as(out)
    )
    with always_seven, steer(model, torch.zeros_like):
        rows = pd.DataFrame(NodeAccuracy().measure(pk.Cell(model, DATA)))
    first = rows[rows["example"] == "0"].set_index("metric")["value"]
    # Six inner nodes and five leaves hold a token. Nodes 3, 6 and 12 start with 7.
    expected = {
        "inner_accuracy": 2 / 6,
        "leaf_accuracy": 1 / 5,
        "accuracy": 3 / 11,
        "route_accuracy": 1 / 11,
    }
    assert first[list(expected)].to_dict() == pytest.approx(expected)


def test_a_phrase_is_found_by_its_own_vector_and_equal_spans_are_one_answer():
    model = build(target="phrase")
    under = spans(torch.tensor([[1, 2, 3, 4, 0, 0, 0, 0], [1, 2, 4, 3, 0, 0, 0, 0]]))
    nodes = torch.tensor([[4, 5], [4, 5]])  # [1, 2] in both windows; then [3, 4] and [4, 3]
    logits = F.pad(model.phrases(under[:, 3:5]), (513, 0))
    assert judge(model, logits, under, nodes)[1].all()
    assert judge(model, logits.flip(0), under, nodes)[1].tolist() == [[True, False]] * 2


@pytest.mark.parametrize("reader", ["kernel", "root", "flat", "pointer", "transformer"])
@pytest.mark.parametrize("target", ["ordered", "phrase"])
def test_every_reader_trains_all_its_parameters_and_ignores_batch_mates(reader, target):
    model = build(reader=reader, target=target, width=16, hidden=32)
    NodeRead().loss(pk.Cell(model, DATA, step=1), DATA.split()).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters())
    both = torch.cat([WINDOW, WINDOW + 1])
    together = model(both, ALL_NODES.expand(2, -1)).logits[:1, 8:9]
    torch.testing.assert_close(
        together, model(WINDOW, torch.tensor([[9]])).logits, atol=1e-5, rtol=1e-4
    )


def test_without_a_taught_route_the_answer_alone_trains_the_kernel():
    def kernel_gradient(objective):
        model = build(width=16, hidden=32)
        objective.loss(pk.Cell(model, DATA, step=1), DATA.split()).backward()
        return model.kernel.mlp[0].weight.grad.abs().sum()

    assert kernel_gradient(NodeRead(read="soft")) > 0
    assert kernel_gradient(NodeRead(route_weight=0)) == 0


def test_windows_are_distinct_and_of_the_stated_sizes(tmp_path):
    data = HeapWindows().load(None, kit.Cache(tmp_path))
    assert [len(split) for split in data.splits.values()] == [2400, 300, 300]
    windows = {tuple(each["ids"]) for split in data.splits.values() for each in split}
    assert len(windows) == 3000
    assert set(map(len, windows)) == {4, 5, 6, 7, 8}
    assert {token for window in windows for token in window} <= set(range(1, 513))


def test_a_text_with_too_few_windows_is_refused(tmp_path):
    (tmp_path / "short.txt").write_text("All work and no play makes a dull text.\n" * 300)
    with pytest.raises(pk.InputError, match="distinct windows"):
        HeapWindows(path=tmp_path / "short.txt").load(None, kit.Cache(tmp_path))
