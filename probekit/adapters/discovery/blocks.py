"""The lists of blocks, and the stream that runs through them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from probekit.adapters.discovery.trial import Edit, Trace, Trial, Value
from probekit.adapters.taps import ByToken, Input, Output
from probekit.tokens.containers import first_tensor
from probekit.tokens.sites import Layout, Site, Tap

LISTS = nn.ModuleList, nn.Sequential, nn.ModuleDict
_TWO_SIDED_NAMES = {"source": "encoder_blocks", "main": "decoder_blocks"}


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
    """See `Site.frames`."""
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
        """A name keeps the first reason that it is given."""
        self.lacks = {name: reason for name in names if name not in self.sites} | self.lacks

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
    two_sided = "source" in best or trial.subject.stream("encoder") == "source"
    stacks = []
    for stream, members in sorted(best.items(), key=lambda pair: trace[pair[1][0]].start):
        name = _TWO_SIDED_NAMES[stream] if two_sided else "blocks"
        frames = trace[trial.root].x.floats and name != "decoder_blocks"
        stack = [
            Block(module, f"{name}.{number}", stream, trace[module].x, frames=frames)
            for number, module in enumerate(members)
        ]
        stacks.append(stack)
    return stacks


def offer_stream(trial: Trial, stack: Sequence[Block], adding: Sequence[Block]) -> None:
    """A block's ends are the stream if its branches add up between them, or if the one tensor that
    it returns is what the next block reads."""
    trace = trial.run([(Output(b.module), partial(trial.noise, size=b.size)) for b in stack])
    handed_on = [trial.close(a.y(trace), b.x(trace)) for a, b in pairwise(stack)]
    chained = len(stack) > 1 and all(handed_on)
    for block in stack:
        alone = trace[block.module].returned.count(block.entering.shape) == 1
        if block in adding or (chained and alone):
            block.offer("hook_resid_pre", Input(block.module))
            block.offer("hook_resid_post", Output(block.module))
        reason = "no single tensor passes from block to block"
        block.deny(reason, "hook_resid_pre", "hook_resid_post")


def embedding_of(trial: Trial, trace: Trace, first: Block) -> Site | None:
    """The output of the first table that is asked for the input's own tokens."""
    args, named = trial.subject.trial_call()
    name, ids = "hook_embed", first_tensor((args, named))
    if first.name.startswith("decoder"):
        name, ids = "hook_decoder_embed", named.get("decoder_input_ids")
    for module in trace.once(trial.paths):
        table = isinstance(module, nn.Embedding) and trace[module].end < trace[first.module].start
        if table and trial.close(trace[module].x.data, ids):
            site = Site(name, Output(module), Layout(first.stream), known=True)
            return site if first.y(trace, module) is not None else None
    return None


def _lists(trial: Trial) -> Iterator[list[nn.Module]]:
    for module in trial.paths:
        if not isinstance(module, LISTS):
            continue
        members = list(module.children())
        if not members or len(members) < len(module):  # one of them repeats
            continue
        if isinstance(module, nn.Sequential):  # it may hold the embedding and the head as well
            [(commonest, _)] = Counter(map(type, members)).most_common(1)
            members = [member for member in members if type(member) is commonest]
        if not any(map(is_leaf, members)):
            yield members


def is_leaf(module: nn.Module) -> bool:
    return next(module.children(), None) is None


def _in_a_row(members: Sequence[nn.Module], trace: Trace) -> bool:
    """Whether they ran once each and in order, all on floats of one shape `[batch, position, width]`."""
    if trace.once(members) != list(members):
        return False
    ends = [end for module in members for end in (trace[module].x, trace[module].y)]
    shape, batch = ends[0].shape, trace[next(iter(trace.seen))].x.shape[:1]
    alike = all(end.floats and end.shape == shape for end in ends)
    return alike and len(shape) == 3 and shape[:1] == batch


def _size(members: Sequence[nn.Module]) -> int:
    return sum(parameter.numel() for module in members for parameter in module.parameters())
