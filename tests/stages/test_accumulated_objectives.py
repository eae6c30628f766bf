"""Under `accumulate`, a shipped objective gives the whole batch's loss or is refused."""

import pytest
import torch

import probekit as pk
from probekit_identity.objectives import CacheAligned, Contrastive
from probekit_treeheap.grammar import BilingualGrammar
from probekit_treeheap.kernel.task import NodeRead
from probekit_treeheap.translator import RotatingDepth, TreeHeap


@pytest.mark.parametrize("objective", [Contrastive, CacheAligned, NodeRead])
def test_an_objective_of_a_whole_batch_cannot_be_cut_into_parts(objective):
    data = pk.Data.of(["a"])
    with pytest.raises(pk.InputError, match="Leave `accumulate` out"):
        objective().count_terms(pk.Cell(None, data), data.split())


def test_the_translators_parts_add_up_to_its_batch():
    data, objective = BilingualGrammar(pairs=20).load(None, None), RotatingDepth()
    torch.manual_seed(0)
    cell = pk.Cell(TreeHeap(width=8, hidden=8).place(data), data)
    batch = data.split("train").take(range(6))
    parts = [(objective.loss(cell, p), objective.count_terms(cell, p)) for p in batch.batches(2)]
    weighted = sum(loss * count for loss, count in parts) / sum(count for _, count in parts)
    torch.testing.assert_close(weighted, objective.loss(cell, batch))
