"""What users and plugins hold: the wrapper, and the hooks that an intervention is given.

Both are thin faces over the runner, which keeps its state apart and leaves the module as it was.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import chain
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn

from probekit.adapters import lookup
from probekit.adapters.head_taps import by_head
from probekit.adapters.placement import keeping_float32
from probekit.data.codec import Codec
from probekit.data.data import Data, LatestData
from probekit.data.splits import Split, input_column
from probekit.encoding.answers import Answers, Joined
from probekit.encoding.inputs import as_batch, as_examples
from probekit.ground.changes import Undo, assign
from probekit.ground.contents import contents
from probekit.ground.errors import InputError
from probekit.ground.interrupts import gated, interruptibly, restoring, uninterrupted
from probekit.ground.options import as_tuple
from probekit.ground.randomness import generator
from probekit.hooks.call import Prefix
from probekit.hooks.capture import Activations, Pool
from probekit.hooks.context import Context
from probekit.hooks.scope import Scope
from probekit.runner import (
    attaching,
    capturing,
    decoding,
    donors,
    gradients,
    listing,
    passes,
    state,
)
from probekit.runner.batching import BATCH_TOKENS, batches
from probekit.runner.building import (
    Attachable,
    BuiltIntervention,
    build,
    builds,
    name_all,
    origin_of,
    require_fired,
    scheduled,
    supplied,
)
from probekit.runner.forking import Fork
from probekit.runner.runner import Runner
from probekit.runner.traits import Traits
from probekit.tokens.feed import Feed
from probekit.tokens.positions import ALL, Position, as_positions
from probekit.tokens.sites import Site

T = TypeVar("T")


@runtime_checkable
class HasGradients(Protocol):
    """A `pk.Metric`, as a model knows one."""

    def gradients(
        self, model: "Model", examples: Any, sites: str | Sequence[str], **keywords: Any
    ) -> dict[str, Any]: ...


class Model:
    """Made by `wrap`. An attribute that it lacks, such as `config`, is read from the module."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self.module = runner, runner.module
        self.added = runner.added.modules
        """Modules that interventions built, by the intervention's id."""
        self.traits = Traits(runner)
        self._data = LatestData()

    # Experiments

    @restoring
    def intervene(self, *items: Attachable, data: Any = None, seed: int = 0) -> Iterator["Model"]:
        """Apply interventions, in order, to every call of the module inside the block.

        `data` is for those that prepare something from data: texts, mappings, or token rows. A
        module that one builds stays in `added`, and an equal intervention finds it there again.
        """
        items = tuple(item for item in items if item.enabled)
        given = self._data.read(data if any(map(builds, items)) else None)
        taken = [scope.name for scope in self._runner.manager.scopes()]
        names = name_all([(item.id, item.use) for item in items], taken)
        with ExitStack() as stack:
            scopes = []
            for item, name in zip(items, names, strict=True):
                if scheduled(item) or item.during:
                    raise InputError(
                        f"{name} has a schedule, which only a recipe's stages follow. In your own "
                        "loop, enter model.intervene() at the step where it should start."
                    )
                bound = bind(self, item, name, given, seed, keep=True)
                scopes.append(bound.attach(self._runner, stack))
            yield self
            for scope in scopes:
                _require_effect(scope)

    @restoring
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
        names = chain.from_iterable([each] if isinstance(each, str) else each for each in sites)
        found, chosen = (
            capturing.under_each_name(self._runner, list(names)),
            as_positions(positions),
        )
        whole = (chosen or ALL) == ALL and pool is None
        with capturing.recording(
            self._runner, found, positions=chosen, heads=as_tuple(heads), pool=pool, grad=grad
        ) as recorder:
            yield Activations(recorder, [s.name for s in found if whole and not s.pattern])

    @restoring
    def attaching(self, name: str = "hooks") -> Iterator["Hooks"]:
        """Hooks that last for one block, as a probe needs for passes of its own."""
        scope = Scope(name, intervenes=True, donor=partial(donors.donor, self._runner))
        with self._runner.manager.opened(scope):
            yield Hooks(self, scope)
            _require_effect(scope)

    @restoring
    def trial(self) -> Iterator[Callable[[], Any]]:
        """Eval mode with every intervention off. It gives a function that runs a few tokens."""
        args, named = self._runner.adapter.trial_call()
        with self._runner.bare(), self.evaluating():
            yield partial(interruptibly, self.module, *args, **named)

    def unedited(self) -> AbstractContextManager[None]:
        """Lift all interventions for a block, but for those that added a module to the model."""
        return self._runner.unedited()

    def evaluating(self) -> AbstractContextManager[None]:
        """Eval mode and no gradients; afterwards every module is in the mode that it was in."""
        return self._runner.evaluating()

    def in_mode(self, training: bool) -> AbstractContextManager[None]:
        return self._runner.in_mode(training)

    def fork(self, *others: Any) -> Fork:
        """Copy the model's state, the added modules and the random state, for `restore()`.

        `others` are what else the loop changes: optimizers, schedulers, generators, tensors.
        """
        return Fork(self._runner, others)

    # Running

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        """The module's own output, for texts, chats or a `Split`. Tensors pass straight through."""
        if not args or (feed := self._fed(args[0])) is None:
            return interruptibly(self.module, *args, **{**self._runner.inputs, **inputs})
        if len(args) > 1:
            raise InputError("Give the texts as one list, and other inputs by keyword.")
        self._runner.require_blind_to_pads(feed, inputs)
        return self._runner.run(feed, inputs)

    def _fed(self, inputs: Any) -> Feed | None:
        """None for what goes to the module as it is."""
        given = as_batch(inputs)
        texts = isinstance(given, list | tuple) and not any(isinstance(x, Tensor) for x in given)
        if not texts and not isinstance(given, Split):
            return given if isinstance(given, Feed) else None
        left = (
            self._runner.adapter.pads_left
            and self.tokenizer is not None
            and self._runner.encoder.codec.pads_left
        )
        return self.feed(given, left=left)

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

        The other settings are `top_k`, `top_p`, `stop`, `stop_at_eos` and `cache`. `seed` may be a list,
        with one for each prompt.
        """
        found = self.generate_ids(prompts, max_new_tokens, seed=seed, inputs=inputs, **settings)
        return [decoding.continuation(self._runner, each) for each in found]

    def generate_ids(
        self,
        prompts: str | Sequence[Any] | Split,
        max_new_tokens: int = 32,
        *,
        seed: int | Sequence[int] = 0,
        inputs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> list[decoding.Generation]:
        """As `generate`, giving lists of token ids. It needs no tokenizer if the prompts are ids."""
        chosen = decoding.settings_of(max_new_tokens=max_new_tokens, **settings)
        return decoding.generate(self._runner, prompts, chosen, seed, inputs or {})

    def activations(
        self,
        examples: Split | Sequence[Any],
        sites: str | Sequence[str],
        *,
        positions: Position | Sequence[Position] | None = None,
        pool: Pool | None = "last",
        inputs: Mapping[str, Any] | None = None,
        batch_tokens: int = BATCH_TOKENS,
    ) -> dict[str, Tensor]:
        """`[example, ...]` for each site, on the CPU, for any number of examples.

        Each batch is pooled as it is captured, and skips the unembedding and the layers above.
        Without `pool`, zeros follow each row's last token.
        """
        split, found = as_examples(examples), capturing.under_each_name(self._runner, sites)
        return capturing.activations(
            self._runner, split, found, as_positions(positions), pool, inputs or {}, batch_tokens
        )

    def gradients(
        self,
        inputs: Any,
        sites: str | Sequence[str],
        metric: Callable[[Tensor], Tensor] | HasGradients,
        **keywords: Any,
    ) -> dict[str, Any]:
        """For each site, the gradient of `metric` there, shaped like a capture of it.

        `metric` turns the logits into one value for each row, or is a `pk.Metric`. The pass is made
        in eval mode, under whatever is attached, and leaves no `.grad` behind.
        """
        if isinstance(metric, HasGradients):
            with gated():
                return metric.gradients(self, inputs, sites, **keywords)
        if not callable(metric):
            raise InputError(
                f'`metric` is a function of the logits, or pk.Metric(use="logit_diff"), not {metric!r:.60}.'
            )

        def run() -> Tensor:
            feed = self._fed(inputs)
            output = self(inputs if feed is None else feed, **keywords)
            mask = feed.main.mask if feed is not None and feed.main else None
            return gradients.of_logits(self._runner, metric, output, mask)

        return gradients.gradients(
            self._runner, capturing.under_each_name(self._runner, sites), run
        )

    def batches(self, examples: Split, tokens: int = BATCH_TOKENS) -> Iterator[Split]:
        """Examples of like length together, at most `tokens` at a time, and padded only where that
        leaves their results as they are."""
        return map(examples.take, batches(self._runner, examples, tokens))

    def run_to(self, inputs: Any, sites: str | Sequence[str], **keywords: Any) -> None:
        """Run a batch for the sake of open captures at `sites`: no logits, and no layers above."""
        passes.run_for(self._runner, self.feed(inputs), keywords, self.find_sites(sites))

    def unembed(self, hidden: Tensor) -> Tensor:
        """Float32 logits from the residual stream `[..., width]`, by the final norm and the head."""
        with self.unedited(), self._runner.manager.opened() as scope:
            passes.unembed_precisely(self._runner, scope)
            return self._runner.adapter.unembed(hidden).float()

    def head_results(self, site: str, z: Tensor) -> Tensor:
        """What each head writes, `[batch, position, head, width]`, for a value `z` of its `hook_z`."""
        return by_head(self.find_sites(site)[0].module, z)

    # Text

    @property
    def tokenizer(self) -> Any:
        return self._runner.encoder.tokenizer

    def encode(self, texts: Sequence[Any], special: bool = True) -> list[list[int]]:
        """For each text, its ids as the model is fed them; with `special=False`, with no BOS, EOS or
        chat template."""
        texts = [texts] if isinstance(texts, str) else texts
        return (
            self._runner.encoder.encode(texts)
            if special
            else self._runner.encoder.codec.encode(texts, False)
        )

    @property
    def codec(self) -> Codec:
        """The tokenizer, with the same methods whichever library it comes from."""
        return self._runner.encoder.codec

    def prompt_ids(self, inputs: Any, trim: bool = False) -> list[list[int]] | None:
        """Each input's ids, checked against the model's context and vocabulary.

        None if the inputs are tensors, pictures or sound. `trim` drops the spaces at a text's end.
        """
        return self._runner.encoder.prompts(inputs, trim)

    @staticmethod
    def examples_of(inputs: Any) -> Split:
        """Whatever the model can be called on, as a split."""
        return as_examples(inputs)

    @staticmethod
    def input_of(example: Mapping[str, Any]) -> Any:
        """What a model reads of an example: its `ids`, else its `input` tensor, else its `text`."""
        return example[input_column(example)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._runner.encoder.codec.decode(ids)

    def feed(self, inputs: Any, target: str | Answers | None = None, left: bool = False) -> Feed:
        """A padded batch with `ids`, `mask` and next-token `labels`, which the model can be called on.

        `target` names a column of answers that follow the prompts; then only they are labelled.
        """
        return self._runner.feed(inputs, target, left)

    def logits(self, inputs: Any, **keywords: Any) -> Tensor:
        """Call the model, and take the logits out of whatever it returns."""
        return self._runner.adapter.logits(self(inputs, **keywords))

    @property
    def prefix_length(self) -> int:
        """How many keys of an attention pattern belong to a prefix, at their start."""
        prefix = self._runner.manager.prefix()
        return prefix.length if prefix else 0

    # Names

    def sites(self, example: Any = None, **inputs: Any) -> listing.SiteList:
        """The sites that fire on `example` (by default a short text), with their shapes."""
        example = listing.example_for(self._runner) if example is None else example
        return listing.list_sites(self._runner, partial(self, example, **inputs))

    def find_sites(self, names: str | Sequence[str]) -> list[Site]:
        return self._runner.find_sites(names)

    def find_positions(
        self, inputs: Any, positions: Position | Sequence[Position]
    ) -> list[list[int]]:
        """For each input, the numbers of its prompt's tokens at `positions`, in the order written."""
        return self._runner.find_positions(inputs, as_positions(positions))

    def find_answers(self, examples: Any, answers: str | Answers) -> list[Joined]:
        """For each example, the ids that its `answers` have after its prompt, and whether spaces
        were `trimmed` from the prompt's end for them."""
        return self._runner.encoder.joined(as_examples(examples), answers)

    def find_parameters(
        self, patterns: str | Sequence[str], required: bool = True
    ) -> dict[str, nn.Parameter]:
        """Parameters by pattern. A pattern that names a module covers all beneath it."""
        return lookup.find_parameters(list(self.named_parameters(False)), patterns, required)

    # As a module, with the added ones

    def named_parameters(self, remove_duplicate: bool = True) -> Iterator[tuple[str, nn.Parameter]]:
        return self._runner.named_parameters(remove_duplicate)

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    @property
    def device(self) -> torch.device:
        return self._runner.device

    @uninterrupted
    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        self.added.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def state_dict(self, *args: Any, added: bool = False, **options: Any) -> dict[str, Any]:
        """The module's own. With `added`, also the added modules', as `added.<id>.<name>`."""
        return state.state_dict(self._runner, added, *args, **options)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **options: Any) -> Any:
        """Either kind of `state_dict`. An added module must have been built first."""
        return state.load_state_dict(self._runner, state_dict, *args, **options)

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute something of the unedited model once for all the cells that share its weights."""
        remembered = self._runner.remembered
        if remembered is None:
            return make()
        key = key, repr(contents(self._runner.inputs, id))
        if key not in remembered:
            remembered[key] = make()
        return remembered[key]

    def __getattr__(self, name: str) -> Any:
        if name == "module" or name.startswith("_"):
            raise AttributeError(name)
        if name in state.FOR_ADDED_TOO:
            return partial(self._on_all, name)
        return getattr(self.module, name)

    def _on_all(self, method: str, /, *args: Any, **options: Any) -> Self | None:
        getattr(self.added, method)(*args, **options)
        with nullcontext() if "grad" in method else keeping_float32(self.module):
            return None if getattr(self.module, method)(*args, **options) is None else self

    def __repr__(self) -> str:
        count = sum(parameter.numel() for parameter in self.parameters())
        return f"Model({type(self._runner.adapter.root).__name__}, {count:,} parameters, {self.device})"


def _require_effect(scope: Scope) -> None:
    if scope.passes:
        require_fired(scope.name, scope.counts())
    scope.require_heeded()


def runner_of(model: Model) -> Runner:
    """For the layers of probekit that run a model themselves. Plugins have no need of it."""
    return model._runner  # noqa: SLF001


class Hooks:
    """One intervention's changes to a model. Leaving its block undoes them, and no others."""

    def __init__(self, model: Model, scope: Scope) -> None:
        self._model, self._scope, self._runner = model, scope, runner_of(model)
        self._manager = self._runner.manager

    @property
    def model(self) -> Model:
        return self._model

    name: str
    built: Any
    """What the intervention's `build` returned."""
    seed: int
    stage: str
    structural: bool
    """It stays on in `model.unedited()`, as an intervention that owns a module does. Setting it to
    True declares it part of the model, which `kl`'s baseline keeps too."""
    write: Callable[[Tensor, Tensor], None] | None
    """In a `train` stage an overwrite is for good, and the trainer makes it."""

    def __getattr__(self, name: str) -> Any:
        if name not in Hooks.__annotations__:
            raise AttributeError(f"Hooks has no attribute {name!r}")
        return getattr(self._scope, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in Hooks.__annotations__:
            return super().__setattr__(name, value)
        setattr(self._scope, name, value)
        if name == "structural":
            self._scope.declared = value

    def generator(self) -> torch.Generator:
        """A generator of the seed and the intervention's id: the same in every stage and fork."""
        return generator(self.seed, "attach", self.name)

    def edit(
        self,
        site: str | Sequence[str],
        function: Callable[[Tensor, Context], Tensor],
        positions: Position | Sequence[Position] = ALL,
        heads: int | Sequence[int] | None = None,
        copies: bool = True,
    ) -> None:
        """Replace a site's tensor with `function(x, context)`, at every call of its module.

        `function` gets a copy of the whole tensor; only the chosen positions and heads are kept.
        Without `copies` it gets the model's own, must not write into it, and must not keep its result.
        """
        where = as_positions(positions), as_tuple(heads)
        attaching.edit(self._runner, self._scope, site, function, *where, copies)

    def edited(self, sites: str | Sequence[str]) -> list[str]:
        """Those of the sites that an intervention of this cell edits at present."""
        found = self._model.find_sites(sites)
        return [site.name for site in found if self._manager.edits(site, self._scope.rows)]

    def observe(
        self,
        site: str | Sequence[str],
        function: Callable[[Tensor, Context], object],
        replayed: bool = False,
    ) -> None:
        """Show `function` a site's tensor after all edits. It must copy what it keeps.

        One that feeds an edit must be `replayed`: shown it again when checkpointing recomputes.
        """
        sites = self._model.find_sites(site)
        attaching.observe(self._runner, self._scope, sites, function, replayed)

    def edit_inputs(self, function: Callable[[dict[str, Any], Context], dict[str, Any]]) -> None:
        """Replace the arguments of each call of the model, which `function` gets by name."""
        attaching.edit_inputs(self._runner, self._scope, function)

    def prepend(self, prefix: Prefix) -> None:
        """Put a prefix before every prompt. Positions and logits still refer to the prompt."""
        self._scope.require_alone()
        if self._manager.prefix():
            raise InputError(f"{self.name} cannot add a prefix: the model already has one.")
        self._scope.prefix = prefix

    def freeze(self, parameters: str | Iterable[str | nn.Parameter]) -> None:
        """Take the gradient from parameters, given as patterns or as themselves, so that an
        optimizer skips them. Tied parameters are one parameter, and freeze together."""
        self._scope.require_alone()
        for each in [parameters] if isinstance(parameters, str) else parameters:
            found = self._model.find_parameters(each).values() if isinstance(each, str) else [each]
            for parameter in found:
                self.set(parameter, "requires_grad", False, lifts=False)
                self.set(parameter, "grad", None, lifts=False)

    def overwrite(self, tensor: Tensor, value: Tensor) -> None:
        """Give a parameter or buffer another value."""
        self._scope.require_alone()
        if self.write:
            return self.write(tensor, value)
        held = [value.detach().to(tensor).expand_as(tensor).clone()]

        def swap() -> Undo:
            tensor.data, held[0] = held[0], tensor.data
            return swap

        self.change(swap)

    def set(self, target: object, name: str, value: object, lifts: bool = True) -> None:
        """Set an attribute of any object."""
        self.change(lambda: assign(target, name, value), lifts)

    def change(self, do: Callable[[], Undo], lifts: bool = True) -> None:
        """Any other reversible change: `do` makes it and returns the function that undoes it."""
        self._scope.require_alone()
        self._manager.change(self._scope, do, lifts)


def bind(
    model: Model, item: Attachable, name: str, data: Data, seed: int, keep: bool = False
) -> BuiltIntervention:
    """Run an intervention's `build`. With `keep`, a module that it built before may serve again."""
    runner = runner_of(model)
    item = supplied(runner, item)
    made = partial(build, runner, partial(item.build, model, data), name, seed)
    built = None
    if builds(item) and keep:
        built = runner.added.kept_or_built(name, item, origin_of(item, data, seed), made)
    elif builds(item):
        built = made()
    return attachable(model, item, name, seed, built)


def attachable(
    model: Model, item: Attachable, name: str, seed: int = 0, built: Any = None
) -> BuiltIntervention:
    return BuiltIntervention(
        name, item, built, seed, lambda scope: item.attach(Hooks(model, scope))
    )
