"""The lists of blocks, and the stream that runs through them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from probekit.adapters.discovery.trial import Edit, Trace, Trial, Value
from probekit.adapters.taps import ByToken, Input, Output
from probekit.tokens.sites import Layout, Site, Tap

_LISTS = nn.ModuleList, nn.Sequential, nn.ModuleDict


@dataclass(eq=False)
class Block:
    module: nn.Module
    name: str
    """Such as `blocks.3`."""
    stream: str
    entering: Value
    sites: dict[str, Site] = field(default_factory=dict)
    """By the part of the name that follows the block's."""
    lacks: dict[str, str] = field(default_factory=dict)
    """Why a name is not among them."""
    clean: Tensor | None = None
    """Its whole input in the unedited trial."""
    frames: bool = False
    post_norm: bool = False
    attention: Sequence[nn.Module] = ()
    mlp: Sequence[nn.Module] = ()
    """The modules that run for each of these branches, in order."""
    query_and_gate: Layout | None = None
    """Where one projection gives each head its query and then its gate, the layout of both."""

    def offer(self, name: str, tap: Tap, layout: Layout | None = None) -> None:
        layout = layout or Layout(self.stream)
        self.sites[name] = Site(f"{self.name}.{name}", tap, layout, True, self.frames)

    def deny(self, reason: str, *names: str) -> None:
        self.lacks |= {name: reason for name in names if name not in self.sites}

    def inner(self, trace: Trace) -> list[nn.Module]:
        return trace.once(list(self.module.modules())[1:])

    def x(self, trace: Trace, module: nn.Module | None = None) -> Tensor | None:
        """A module's input by token; by default the block's."""
        return trace[self.module if module is None else module].x.by_token(self.entering)

    def y(self, trace: Trace, module: nn.Module | None = None) -> Tensor | None:
        return trace[self.module if module is None else module].y.by_token(self.entering)

    def tap(self, kind: type[Tap], module: nn.Module, trace: Trace) -> Tap:
        value = trace[module].y if kind is Output else trace[module].x
        return ByToken(module, kind, self.module) if value.flat else kind(module)

    @property
    def size(self) -> float:
        """Of an entry of its stream."""
        assert self.entering.data is not None
        return float(self.entering.data.square().mean(-1).sqrt().median()) or 1

    def pinned(self, change: Edit = Tensor.clone) -> tuple[Tap, Edit]:
        """An edit that gives it its unedited input, so that all blocks can be tried in one pass."""
        clean = self.clean
        assert clean is not None
        return Input(self.module), lambda _: change(clean)


def find_stacks(trial: Trial, trace: Trace, declared: Sequence[nn.Module]) -> list[list[Block]]:
    """For each stream of tokens, the largest list whose members each turn it into its next state."""
    best: dict[str, list[nn.Module]] = {}
    for members in [list(declared)] if declared else _lists(trial):
        stream = trial.subject.stream(trial.paths[members[0]])
        if _in_a_row(members, trace) and _size(members) > _size(best.get(stream, ())):
            best[stream] = members
    stacks = []
    for stream, members in sorted(best.items(), key=lambda each: trace[each[1][0]].start):
        two_sided = "source" in best or trial.subject.stream("encoder") == "source"
        name = ("encoder_" if stream == "source" else "decoder_") * two_sided + "blocks"
        stack = [Block(m, f"{name}.{n}", stream, trace[m].x) for n, m in enumerate(members)]
        given = trace[trial.root].x.like
        for block in stack if given is not None and given.is_floating_point() else ():
            block.frames = not name.startswith("decoder")
        stacks.append(stack)
    return stacks


def keep_inputs(trial: Trial, blocks: Sequence[Block]) -> None:
    def keep(block: Block, x: Tensor) -> Tensor:
        block.clean = x.clone()
        return x

    trial.run([(Input(block.module), partial(keep, block)) for block in blocks])


def offer_stream(trial: Trial, stack: Sequence[Block], adding: Sequence[Block]) -> None:
    """A block's ends are the stream if its branches add up between them, or if the one tensor that
    it returns is what the next block reads."""
    trace = trial.run([(Output(b.module), partial(trial.noise, size=b.size)) for b in stack])
    chained = len(stack) > 1 and all(
        trial.close(a.y(trace), b.x(trace)) for a, b in pairwise(stack)
    )
    for block in stack:
        alone = trace[block.module].returned.count(block.entering.shape) == 1
        if block in adding or (chained and alone):
            block.offer("hook_resid_pre", Input(block.module))
            block.offer("hook_resid_post", Output(block.module))
        reason = "no single tensor passes from block to block"
        block.deny(reason, "hook_resid_pre", "hook_resid_post")


def find_embedding(
    trial: Trial, trace: Trace, first: Block, ids: Tensor | None
) -> nn.Module | None:
    """The first table that is asked for the input's own tokens."""
    for module in trace.once(trial.paths):
        seen = trace[module]
        table = isinstance(module, nn.Embedding) and seen.end < trace[first.module].start
        if table and ids is not None and trial.close(seen.x.data, ids):
            return module if first.y(trace, module) is not None else None
    return None


def _lists(trial: Trial) -> Iterator[list[nn.Module]]:
    for module in trial.paths:
        members = list(module.children()) if isinstance(module, _LISTS) else []
        if isinstance(module, nn.Sequential):  # it may hold the embedding and the head as well
            kind = max(map(type, members), key=[*map(type, members)].count, default=None)
            members = [each for each in members if type(each) is kind]
        repeats = isinstance(module, _LISTS) and len([*module.children()]) < len(module)
        if members and not repeats and all(next(m.children(), None) is not None for m in members):
            yield members


def _in_a_row(members: Sequence[nn.Module], trace: Trace) -> bool:
    if trace.once(members) != list(members):
        return False
    ends = [each for module in members for each in (trace[module].x, trace[module].y)]
    floats = all(each.like is not None and each.like.is_floating_point() for each in ends)
    batch = trace[next(iter(trace.seen))].x.shape[:1]
    shape = ends[0].shape
    return floats and len(shape) == 3 and shape[:1] == batch and {e.shape for e in ends} == {shape}


def _size(members: Sequence[nn.Module]) -> int:
    return sum(parameter.numel() for module in members for parameter in module.parameters())
