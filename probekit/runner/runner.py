"""The runner holds what the parts of a wrapped model share, and makes the one call of the module."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from probekit.adapters import lookup
from probekit.adapters.caches import Caching
from probekit.adapters.module_state import ModuleState
from probekit.adapters.placement import device_of
from probekit.encoding import targets
from probekit.encoding.answers import Answers
from probekit.encoding.inputs import InputEncoder
from probekit.encoding.locating import Locator
from probekit.ground.changes import assign, restored
from probekit.ground.errors import InputError
from probekit.ground.interrupts import interruptibly, restoring
from probekit.ground.patterns import ADDED
from probekit.hooks.call import Call, Donors
from probekit.hooks.manager import Manager
from probekit.hooks.scope import Standing
from probekit.hooks.states import States
from probekit.hooks.tracking import Convention
from probekit.runner.added import Added
from probekit.runner.budget import Budget
from probekit.tokens.feed import Feed
from probekit.tokens.mirrors import on_host
from probekit.tokens.sites import Site


def _no_start() -> AbstractContextManager[None]:
    raise InputError(
        "Only a recipe's run keeps the weights that a model started with. In your own loop, load "
        "the model a second time, and compare with that."
    )


class Runner:
    def __init__(
        self, module: nn.Module, encoder: InputEncoder, convention: Convention, added: Added | None
    ) -> None:
        self.module, self.encoder, self.adapter = module, encoder, encoder.adapter
        self.added = added or Added(self.adapter.root)
        self.manager = Manager(convention, partial(Locator.of, encoder))
        self.adapter.lift = self.bare
        self.caching = Caching(self.adapter)
        self.remembered: dict[Hashable, Any] | None = None
        """What `Model.remember` keeps. None unless the weights are known to stay as they are."""
        self.inputs: Mapping[str, Any] = {}
        """A stage's keywords for the model. They are the defaults of every call."""
        self.at_start: Callable[[], AbstractContextManager[None]] = _no_start
        """Gives a block with the baseline as a cell found it, before its training."""
        self.budget = Budget(self.adapter.ranks.may_repeat)
        self._pads_checked = False

    def run(
        self,
        feed: Feed,
        inputs: Mapping[str, Any],
        cache: dict[str, Any] | None = None,
        donors: Donors | None = None,
        tensors: Sequence[Tensor | None] = (),
        states: States | None = None,
    ) -> Any:
        """Call the model, having told the hooks what its arguments do not show.

        The interventions start with `states`, and leave their state there.
        """
        inputs = {**self.inputs, **inputs}
        self.adapter.require_layout(feed)
        args, named = self.adapter.call(feed, inputs, cache)
        calls, before = self.manager.calls, self.manager.calls.announced
        if calls.step and torch.is_grad_enabled() and not self.manager.reads_inputs:
            named = self.adapter.for_training(feed, named, inputs)
        donors, states = donors or Donors(), states or States()
        calls.announced = Call(feed.streams, feed, inputs, donors, tensors, feed.place, states)
        try:
            return self.adapter.as_fed(interruptibly(self.module, *args, **named), feed)
        finally:
            calls.announced = before

    @restoring
    def training(self, compiled: Sequence[nn.Module]) -> Iterator[None]:
        """A block of training steps, in which no site inside `compiled` can be reached."""
        undo = assign(self.manager, "compiled", compiled)
        try:
            yield
        finally:
            self.begin_step(0)
            undo()

    def begin_step(self, step: int) -> None:
        """The calls from now on belong to this training step, counted from 1."""
        self.manager.calls.step = step

    def feed(self, inputs: Any, target: str | Answers | None = None, left: bool = False) -> Feed:
        return self.encoder.feed(inputs, self.device, target, left)

    def openings(self, inputs: Any) -> list[list[int]] | None:
        """The tokens that generation starts from. None if the model reads none."""
        return self.encoder.openings(inputs)

    def holds_under(self, inputs: Mapping[str, Any]) -> bool:
        """Whether what trials found out about the model holds in a call with these keywords."""
        return self.adapter.anatomy.holds_under(inputs)

    def checked_opening(self) -> list[int]:
        """A decoder's prompt. It is refused if that leaves the language unstated."""
        return targets.checked_opening(self.adapter, self.encoder.tokenizer)

    def find_sites(self, names: str | Sequence[str], heads_given: bool = False) -> list[Site]:
        return lookup.find_sites(self.adapter, self.added.modules, names, heads_given)

    def find_parameters(
        self, patterns: str | Sequence[str], required: bool = True
    ) -> dict[str, nn.Parameter]:
        return lookup.find_parameters(list(self.named_parameters(False)), patterns, required)

    def named_parameters(self, remove_duplicate: bool = True) -> Iterator[tuple[str, nn.Parameter]]:
        yield from self.adapter.named_parameters(remove_duplicate)
        yield from self.added.modules.named_parameters("added", remove_duplicate=remove_duplicate)

    def modules(self) -> Iterator[nn.Module]:
        return chain([self.module], self.adapter.modules(), self.added.modules.modules())

    @property
    def device(self) -> torch.device:
        bare = next(chain(self.module.parameters(), self.module.buffers()), None) is None
        return device_of(self.added.modules if bare else self.adapter.root)

    def decodes_padded(self, length: int) -> bool:
        """Whether prompts may be padded in a batch that will grow to `length`. Padding between a
        prefix and its prompt would take the place of tokens in a sliding window."""
        adapter, prefix = self.adapter, self.manager.prefix()
        if prefix and adapter.window and prefix.length + length > adapter.window:
            return False
        return adapter.pads(length) and (adapter.pads_left or adapter.decoder_start is not None)

    @restoring
    def remembering_for(self, seed: int | None) -> Iterator[None]:
        """Where seeds share a model, what is remembered for one does not serve another."""
        remembered = self.remembered
        try:
            if remembered is not None and seed is not None:
                self.remembered = remembered.setdefault(("seed", seed), {})
            yield
        finally:
            self.remembered = remembered

    def unedited(self) -> AbstractContextManager[None]:
        """Without the interventions, but for those that own a module."""
        return self.manager.suspended(lambda scope: scope.structural)

    def bare(self) -> AbstractContextManager[None]:
        """Without any intervention or capture."""
        return self.manager.suspended(lambda scope: False)

    def baseline(self) -> AbstractContextManager[None]:
        """Without the interventions, but for those that declare themselves part of the model."""
        return self.manager.suspended(lambda scope: scope.standing is Standing.PART)

    def state(self) -> ModuleState:
        """What the model and its added modules hold now, but for their parameters' values."""
        added = {ADDED + name: module for name, module in self.added.modules.items()}
        return ModuleState({"model": self.adapter.root} | added)

    def leaving_no_trace(self) -> AbstractContextManager[None]:
        """For passes that are not the experiment's own: what the model notes in them is undone."""
        return restored(lambda: self.state().restore)

    @restoring
    def evaluating(self) -> Iterator[None]:
        with self.in_mode(training=False), torch.no_grad():
            yield

    @restoring
    def in_mode(self, training: bool) -> Iterator[None]:
        others = [module for module in self.modules() if module.training != training]
        try:
            for module in others:
                module.training = training
            yield
        finally:
            for module in others:
                module.training = not training

    def require_blind_to_pads(self, feed: Feed, inputs: Mapping[str, Any]) -> None:
        """Refuse padding that changes a row, as it does without a mask if a token looks ahead."""
        if feed.values is not None or not feed.main:
            return
        if self.adapter.takes_mask:
            trains = self.manager.calls.step and torch.is_grad_enabled()
            width = feed.mask.shape[1]
            shifted = (
                width > self.adapter.length_limits.slots and not on_host(feed.mask)[:, 0].all()
            )
            if trains or (self.adapter.pads(width) and not shifted) or on_host(feed.mask).all():
                return
            raise InputError(
                "These inputs differ in length, and padding changes this model's answers in spite of "
                "its mask. Run inputs of one length together, as `model.batches` gives them."
            )
        with self.adapter.ranks.together():  # only some ranks may have padding
            if not self._pads_checked and not feed.mask.all():
                with self.adapter.ranks.apart():
                    self._try_other_pads(feed, inputs)

    def _try_other_pads(self, feed: Feed, inputs: Mapping[str, Any]) -> None:
        other = replace(feed.text, ids=feed.ids.where(feed.mask, (feed.ids == 0).long()))
        repadded = replace(feed, source=other) if feed.source else replace(feed, main=other)
        with self.baseline(), self.evaluating(), self.leaving_no_trace():
            one, two = (self.adapter.logits(self.run(fed, inputs)) for fed in (feed, repadded))
        real = feed.mask if one.shape[:2] == feed.mask.shape and not feed.source else slice(None)
        if torch.allclose(one[real], two[real], atol=1e-5):
            self._pads_checked = True
        elif one.ndim == 3 and one.shape[1] == 1 and not feed.source:
            raise InputError(
                "This model returns logits for only the last position, which is padding in the "
                "shorter of these inputs. Have its forward() return them for every position, as "
                "`next_token` needs too. To read only the last, run inputs of one length together."
            )
        else:
            raise InputError(
                "These inputs differ in length, and padding changes this model's answers. Give its "
                "forward() an `attention_mask` parameter, or run inputs of one length together."
            )
