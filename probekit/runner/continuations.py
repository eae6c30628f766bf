"""How likely a language model is to go on with each of several short token sequences.

The sequences form a tree, which is walked from each prompt. Where the model's cache allows it, what
the prompts have in common is read once, and a step along the tree reads one token.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from probekit.encoding.inputs import as_examples
from probekit.hooks.call import Donors
from probekit.hooks.states import States
from probekit.runner import passes
from probekit.runner.batching import batches
from probekit.runner.rows import CACHED_A_TOKEN, Row, Sheet
from probekit.runner.runner import Runner

_NEGLIGIBLE = 1e-6


def probabilities(
    runner: Runner,
    prompts: Sequence[Sequence[int]],
    continuations: Sequence[Sequence[int]],
    batch_tokens: int | None,
) -> Tensor:
    """Float64 `[prompt, continuation]`, without any intervention."""
    apart = runner.adapter.ranks.apart()
    with runner.bare(), apart, runner.evaluating(), runner.budget.limited(batch_tokens):
        sheet = Sheet(runner, [list(prompt) for prompt in prompts], {})
        return runner.budget.fitting(lambda: _Walk(sheet, continuations).run(), "The judge")


class _Node(NamedTuple):
    prompt: int
    tokens: tuple[int, ...] = ()
    """Those after the prompt."""
    probability: float = 1
    past: Any = None
    """The keys and values of all but the last token, if the cache is used."""


class _Walk:
    def __init__(self, sheet: Sheet, continuations: Sequence[Sequence[int]]) -> None:
        self._sheet, self._continuations = sheet, list(map(tuple, continuations))
        self._following: dict[tuple[int, ...], list[int]] = {}
        starts = {tokens[: n + 1] for tokens in self._continuations for n in range(len(tokens))}
        self._columns = {start: column for column, start in enumerate(sorted(starts))}
        for start in self._columns:
            self._following.setdefault(start[:-1], []).append(start[-1])
        self._found = torch.zeros(len(sheet.prompts), len(starts), dtype=torch.float64).numpy()
        self._depth = max(map(len, self._continuations)) - 1

    def run(self) -> Tensor:
        if self._sheet.reads_in_parts(self._depth):
            self._from_shared_prompts()
        else:
            nodes = [_Node(index) for index in range(len(self._sheet.prompts))]
            while nodes:
                nodes = list(self._read_whole(nodes))
        return torch.from_numpy(self._found[:, [self._columns[c] for c in self._continuations]])

    def _children(self, node: _Node, logits: Tensor, past: Any = None) -> Iterator[_Node]:
        """Note how likely each next token is, and give those after which there is more to read."""
        following = self._following[node.tokens]
        shares = logits.softmax(0)[following].tolist()
        for token, share in zip(following, shares, strict=True):
            child = _Node(node.prompt, (*node.tokens, token), node.probability * share, past)
            self._found[node.prompt, self._columns[child.tokens]] = child.probability
            if child.tokens in self._following and child.probability >= _NEGLIGIBLE:
                yield child

    def _sequence(self, node: _Node) -> list[int]:
        return [*self._sheet.prompts[node.prompt], *node.tokens]

    def _read_whole(self, nodes: list[_Node]) -> Iterator[_Node]:
        sheet, runner = self._sheet, self._sheet.runner
        examples, head = as_examples(list(map(self._sequence, nodes))), passes.private_head(runner)
        for batch in batches(runner, examples, int(sheet.budget / sheet.token_cost) or 1):
            feed = runner.feed(examples.take(batch))
            logits, _ = passes.logits_at(runner, head, feed, {}, feed.mask.sum(1, keepdim=True) - 1)
            for index, row in zip(batch, logits[:, 0], strict=True):
                yield from self._children(nodes[index], row)

    @property
    def _rows_at_once(self) -> int:
        """As many as there is room for, by their caches and by their logits."""
        sheet = self._sheet
        longest = max(map(len, sheet.prompts)) + self._depth
        return max(1, int(sheet.budget / max(1, longest / CACHED_A_TOKEN, sheet.logits_cost)))

    def _from_shared_prompts(self) -> None:
        from probekit.runner.reading import PromptReader  # it imports transformers

        reader = PromptReader(self._sheet, [Row(i) for i in range(len(self._sheet.prompts))])
        size = self._rows_at_once
        for start in range(0, len(reader.order), size):
            rows, nodes = reader.order[start : start + size], list[_Node]()
            for row, read in zip(rows, reader.read(rows), strict=True):
                nodes += self._children(_Node(row.input), read.logits, read.past)
            self._step(nodes, size)

    def _step(self, nodes: list[_Node], size: int) -> None:
        """Depth first, so that only one batch of caches is held for each level of the tree."""
        from probekit.adapters.huggingface.key_values import KeyValues, Past

        sheet, windows = self._sheet, self._sheet.runner.caching.windows
        assert windows is not None
        for start in range(0, len(nodes), size):
            some, children = nodes[start : start + size], list[_Node]()
            rows, sequences = [Row(node.prompt) for node in some], list(map(self._sequence, some))
            feed = sheet.continuing(rows, sequences, [len(tokens) - 1 for tokens in sequences])
            cache = KeyValues(windows, [node.past for node in some], 1)
            slots = torch.zeros(len(some), dtype=torch.long, device=sheet.runner.device)
            logits, _ = sheet.logits(rows, feed, cache.arguments, Donors(), States(), slots)
            for index, (node, tokens) in enumerate(zip(some, sequences, strict=True)):
                children += self._children(node, logits[index], Past(cache, index, len(tokens)))
            self._step(children, size)
