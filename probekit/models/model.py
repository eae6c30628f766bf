"""The wrapper that users hold. It keeps its own state apart, and leaves the module as it was."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor, nn

from probekit.data.data import Data
from probekit.data.splits import Split
from probekit.errors import InputError
from probekit.hooks.capture import Activations, Pool
from probekit.hooks.frame import Frame
from probekit.hooks.manager import Manager
from probekit.hooks.positions import Position, Tokens, as_tuple
from probekit.hooks.scope import Hooks, require_fired
from probekit.hooks.sites import Site
from probekit.models import decoding, listing, lookup, passes
from probekit.models.binding import Bound, bind, name_all
from probekit.models.feed import Feed
from probekit.models.reader import Reader, as_batch, as_examples, input_column

if TYPE_CHECKING:
    from probekit.components.interventions import Intervention

T = TypeVar("T")


class Model:
    """Made by `wrap`. An attribute that it lacks, such as `config`, is read from the module."""

    def __init__(self, module: nn.Module, reader: Reader) -> None:
        self.module = module
        self.added = nn.ModuleDict()
        """Modules that interventions built, by the intervention's id."""
        self.reader, self.adapter = reader, reader.adapter
        self._manager = Manager(self)
        self._remembered: dict[Hashable, Any] | None = None
        self._kept: dict[str, tuple[object, Bound]] = {}
        self._data: tuple[object, Data] = None, Data({})
        self._pads_checked = False

    # Experiments

    @contextmanager
    def intervene(
        self, *items: "Intervention", data: Any = None, seed: int = 0
    ) -> Iterator["Model"]:
        """Apply interventions, in order, to every call of the module inside the block.

        `data` is for those that prepare something from data: texts, mappings, or token rows. A
        module that one builds stays in `added`, and an equal intervention finds it there again.
        """
        items = tuple(item for item in items if item.enabled)
        if data is not self._data[0]:
            self._data = data, Data({}) if data is None else Data.of(data)
        taken = [hooks.name for hooks in self._manager.scopes()]
        names = name_all([(item.id, item.use) for item in items], taken)
        with ExitStack() as stack:
            scopes = [
                self._bind(item, name, seed).attach(self, stack)
                for item, name in zip(items, names, strict=True)
            ]
            yield self
            for hooks in scopes:
                if hooks._passes:
                    require_fired(hooks.name, hooks._fires())

    def _bind(self, item: "Intervention", name: str, seed: int) -> Bound:
        if item._scheduled or item.during:
            raise InputError(
                f"{name} has a schedule, which only a recipe's stages follow. In your own loop, "
                "enter model.intervene() at the step where it should start."
            )
        key = item._describe(), seed
        if name in self._kept and self._kept[name][0] == key and name in self.added:
            return self._kept[name][1]
        bound = bind(self, item, name, self._data[1], seed)
        if bound.adds_module:
            self._kept[name] = key, bound
        return bound

    @contextmanager
    def capture(
        self,
        *sites: str | Sequence[str],
        positions: Position | Sequence[Position] | None = None,
        heads: int | Sequence[int] | None = None,
        pool: Pool | None = None,
        grad: bool = False,
    ) -> Iterator[Activations]:
        """Keep copies of sites' tensors, as they are after all edits.

        `positions` and `heads` keep their axes. `pool` removes the position axis, by each row's
        real tokens and in float32. `grad=True` keeps the graph, for use in a loss.
        """
        if pool not in (None, "mean", "last"):
            raise InputError(f'pool must be "mean" or "last", not {pool!r}.')
        found = Activations(as_tuple(positions), as_tuple(heads), pool, grad)  # type: ignore[arg-type]
        with Hooks(self._manager) as hooks:
            names = chain.from_iterable([each] if isinstance(each, str) else each for each in sites)
            hooks.observe(list(names), found.record)
            yield found
            if hooks._passes:
                require_fired("The capture", hooks._fires())

    def unedited(self) -> AbstractContextManager[None]:
        """Lift all interventions for a block, but for those that added a module to the model."""
        return self._manager.suspended()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode and no gradients; afterwards every module is in the mode that it was in."""
        with self.in_mode(training=False), torch.no_grad():
            yield

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        modules = chain([self.module], self.adapter.modules(), self.added.modules())
        others = [module for module in modules if module.training != training]
        try:
            for module in others:
                module.training = training
            yield
        finally:
            for module in others:
                module.training = not training

    # Running

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        """The module's own output, for texts, chats or a `Split`. Tensors pass straight through."""
        given = as_batch(args[0]) if args else None
        texts = isinstance(given, list | tuple) and not any(isinstance(x, Tensor) for x in given)
        if not texts and not isinstance(given, Split | Feed):
            return self.module(*args, **inputs)
        if len(args) > 1:
            raise InputError("Give the texts as one list, and other inputs by keyword.")
        left = self.adapter.pads_left and self.tokenizer is not None and self.reader.codec.pads_left
        feed = given if isinstance(given, Feed) else self.feed(given, left=left)
        self._require_blind_to_pads(feed, inputs)
        return passes.run(self, feed, inputs)

    def _require_blind_to_pads(self, feed: Feed, inputs: Mapping[str, Any]) -> None:
        """Without a mask, padding on the right is harmless only if no token looks ahead."""
        if self._pads_checked or not feed.main or self.adapter.takes_mask or feed.mask.all():
            return
        other = replace(feed.text, ids=feed.ids.where(feed.mask, (feed.ids == 0).long()))
        feeds = feed, replace(feed, **{"source" if feed.source else "main": other})  # type: ignore[arg-type]
        with self.unedited(), self.evaluating():
            one, two = (self.adapter.logits(passes.run(self, each, inputs)) for each in feeds)
        real = feed.mask if one.shape[:2] == feed.mask.shape and not feed.source else slice(None)
        if not torch.allclose(one[real], two[real], atol=1e-5):
            raise InputError(
                "These inputs differ in length, and padding changes this model's answers. Give its "
                "forward() an `attention_mask` parameter, or run inputs of one length together."
            )
        self._pads_checked = True

    def generate(
        self,
        prompts: str | Sequence[Any] | Split,
        max_new_tokens: int = 32,
        *,
        seed: int | Sequence[int] = 0,
        inputs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> list[str]:
        """Each prompt's continuation. Greedy unless `temperature` is above 0.

        The other settings are `top_k`, `top_p`, `stop_at_eos` and `cache`. `seed` may be a list,
        with one for each prompt.
        """
        found = self.generate_ids(prompts, max_new_tokens, seed=seed, inputs=inputs, **settings)
        return [decoding.continuation(self, each) for each in found]

    def generate_ids(
        self,
        prompts: str | Sequence[Any] | Split,
        max_new_tokens: int = 32,
        *,
        seed: int | Sequence[int] = 0,
        inputs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> list[decoding.Generation]:
        """As `generate`, giving token ids. It needs no tokenizer if the prompts are ids."""
        chosen = decoding.settings_of(max_new_tokens=max_new_tokens, **settings)
        prompts = as_batch(prompts)
        rows = self.reader.prompts(prompts)
        if rows is None:
            raise InputError("Only a model that reads tokens can generate.")
        seeds = decoding.row_seeds(seed, rows)
        groups: dict[int, list[int]] = {}
        for index, row in enumerate(rows):
            groups.setdefault(0 if self._decodes_padded else len(row), []).append(index)
        found: dict[int, decoding.Generation] = {}
        with self.evaluating():
            for group in groups.values():
                part = (
                    prompts.take(group) if isinstance(prompts, Split) else [rows[i] for i in group]
                )
                feed = self.feed(part, left=True)
                feed.place = group, len(rows)
                made = decoding.decode(self, feed, chosen, [seeds[i] for i in group], inputs or {})
                found.update(zip(group, made, strict=True))
        return [found[index] for index in range(len(rows))]

    def activations(
        self,
        examples: Split | Sequence[Any],
        sites: str | Sequence[str],
        *,
        positions: Position | Sequence[Position] | None = None,
        pool: Pool | None = "last",
        inputs: Mapping[str, Any] | None = None,
        batch_tokens: int = passes.BATCH_TOKENS,
    ) -> dict[str, Tensor]:
        """`[example, ...]` for each site, on the CPU, for any number of examples.

        Each batch is pooled as it is captured, and skips the unembedding and the layers above.
        """
        split = as_examples(examples)
        found = self.find_sites(sites)
        if patterns := [site.name for site in found if site.pattern]:
            raise InputError(f'"{patterns[0]}" is a pattern, whose shape differs between examples.')
        parts: dict[str, list[Tensor]] = {site.name: [] for site in found}
        order: list[int] = []
        with self.evaluating():
            for indices in passes.batches(self, split, batch_tokens):
                feed = self.feed(split.take(indices))
                feed.place = indices, len(split)
                pooling = pool if feed.main else None
                with self.capture(list(parts), positions=positions, pool=pooling) as captured:
                    passes.run_for(self, feed, inputs or {}, found)
                for name, value in captured.items():
                    if isinstance(value, list):
                        raise InputError(f'"{name}" fires {len(value)} times in a pass.')
                    parts[name].append(value.cpu())
                order += indices
        back = torch.tensor(order).argsort()
        return {name: torch.cat(parts.pop(name))[back] for name in list(parts)}

    def run_to(self, inputs: Any, sites: str | Sequence[str], **keywords: Any) -> None:
        """Run a batch for the sake of open captures at `sites`: no logits, and no layers above."""
        passes.run_for(self, self.feed(inputs), keywords, self.find_sites(sites))

    def unembed(self, hidden: Tensor) -> Tensor:
        """Float32 logits from the residual stream `[..., width]`, by the final norm and the head."""
        with self.unedited():
            return self.adapter.unembed(hidden).float()

    # Text

    @property
    def tokenizer(self) -> Any:
        return self.reader.tokenizer

    def encode(self, texts: Sequence[Any], special: bool = True) -> list[list[int]]:
        """Ids as the model is fed them; with `special=False`, with no BOS, EOS or chat template."""
        return self.reader.encode(texts) if special else self.reader.codec.encode(texts, False)

    @staticmethod
    def input_of(example: Mapping[str, Any]) -> Any:
        """What a model reads of an example: its `ids`, else its `input` tensor, else its `text`."""
        return example[input_column(example)]

    def decode(self, ids: Sequence[int]) -> str:
        return self.reader.codec.decode(ids)

    def feed(self, inputs: Any, target: str | None = None, left: bool = False) -> Feed:
        """A padded batch with `ids`, `mask` and next-token `labels`, which the model can be called on.

        `target` names a column of answers that follow the prompts; then only they are labelled.
        """
        return self.reader.feed(as_batch(inputs), self.device, target, left)

    def logits(self, inputs: Any, **keywords: Any) -> Tensor:
        """Call the model, and take the logits out of whatever it returns."""
        return self.adapter.logits(self(inputs, **keywords))

    @property
    def _decodes_padded(self) -> bool:
        adapter = self.adapter
        return adapter.takes_mask and (adapter.pads_left or adapter.decoder_start is not None)

    @property
    def prefix_length(self) -> int:
        """How many keys of an attention pattern belong to a prefix, at their start."""
        prefix = self._manager.prefix()
        return prefix.length if prefix else 0

    # Names

    def sites(self, example: Any = None, **inputs: Any) -> listing.SiteList:
        """The sites that fire on `example` (by default a short text), with their shapes."""
        example = listing.example_for(self) if example is None else example
        return listing.list_sites(self, example, inputs)

    def find_sites(self, names: str | Sequence[str]) -> list[Site]:
        return lookup.find_sites(self.adapter, self.added, names)

    def find_parameters(
        self, patterns: str | Sequence[str], required: bool = True
    ) -> dict[str, nn.Parameter]:
        """Parameters by pattern. A pattern that names a module covers all beneath it."""
        return lookup.find_parameters(list(self.named_parameters(False)), patterns, required)

    def named_parameters(self, remove_duplicate: bool = True) -> Iterator[tuple[str, nn.Parameter]]:
        yield from self.adapter.named_parameters(remove_duplicate)
        yield from self.added.named_parameters("added", remove_duplicate=remove_duplicate)

    def parameters(self) -> Iterator[nn.Parameter]:
        """The module's and the added ones."""
        return (parameter for _, parameter in self.named_parameters())

    @property
    def device(self) -> torch.device:
        return next(chain(self.parameters(), self.module.buffers()), torch.empty(0)).device

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        self.added.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute something of the unedited model once for all the cells that share its weights."""
        if self._remembered is None:
            return make()
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def _donor(
        self, frame: Frame, site: Site, inputs: Sequence[Any] | Tensor
    ) -> tuple[list[Tensor], dict[str, Tokens]]:
        return passes.donor(self, frame, site, inputs)

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def __repr__(self) -> str:
        count = sum(parameter.numel() for parameter in self.parameters())
        return f"Model({type(self.adapter.root).__name__}, {count:,} parameters, {self.device})"
