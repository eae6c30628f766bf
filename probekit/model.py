"""What users and plugins hold: the wrapper, and the hooks that an intervention is given.

Both are thin faces over the runner, which keeps its state apart and leaves the module as it was.
"""

import operator
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, nn

from probekit.adapters.discovery.trial import plainly
from probekit.adapters.head_taps import by_head
from probekit.adapters.wildcards import ends_wild
from probekit.data.codec import Codec
from probekit.data.splits import Split, input_column
from probekit.data.token_ids import each_row
from probekit.encoding.answers import Answers, Joined
from probekit.encoding.inputs import as_batch, as_examples, as_inputs
from probekit.ground.contents import contents
from probekit.ground.errors import InputError
from probekit.ground.interrupts import gated, interruptibly, restoring
from probekit.ground.options import Options, as_places, as_tuple, validate
from probekit.hooks.capture import Activations, Pool
from probekit.hooks.scope import Scope, WeightForm
from probekit.runner import building, capturing, decoding, gradients, listing, passes
from probekit.runner.as_module import AsModule
from probekit.runner.as_weights import weight_forms
from probekit.runner.attaching import ScopeHooks
from probekit.runner.batching import batches
from probekit.runner.building import Attachable, builds, name_all
from probekit.runner.forking import Fork
from probekit.runner.loop import Loop, checked_step
from probekit.runner.open_blocks import Opened, note_open
from probekit.runner.preparing import Preparer, require_unscheduled
from probekit.runner.runner import Runner
from probekit.runner.traits import Traits
from probekit.tokens.feed import Feed
from probekit.tokens.positions import ALL, Position, as_positions
from probekit.tokens.sites import Site

T = TypeVar("T")


class Model(AsModule):
    """Made by `wrap`. An attribute that it lacks, such as `config`, is read from the module."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.traits = Traits(runner)
        """What kind of model it is."""
        self._loop = Loop(runner)

    # Experiments

    @restoring
    def intervene(
        self, *items: Attachable, data: Any = None, seed: int = 0, step: int | None = None
    ) -> Iterator["Model"]:
        """Apply interventions, in order, to every call of the module inside the block.

        `data` is for those that prepare something from data: texts, mappings, or token rows. A
        module that one builds stays in `added`, and is found there again by an intervention that
        differs at most in its knobs. Any other change is refused once the module has been trained.

        `step` makes the block that step of a training loop, counted from 1. Then only those act
        whose schedule holds it, and what they prepare lasts for the later steps.
        """
        if wrong := [item for item in items if not hasattr(item, "attach")]:
            raise InputError(
                f"Give interventions one by one, each from pk.intervention(...), not {wrong[0]!r:.60}."
            )
        step = None if step is None else checked_step(step)
        items = tuple(item for item in items if item.enabled)
        given = self._loop.data(data if any(map(builds, items)) else None, step)
        with ExitStack() as stack:
            if step is None:
                require_unscheduled(items)
                ready, scopes = [], []
                for bound in preparer_of(self).in_turn(items, given, seed):
                    ready.append(bound)
                    scopes.append(bound.attach(self._runner, stack))
            else:
                remembered = partial(self._loop.prepared, step)
                ready = preparer_of(self).for_training(items, given, seed, remembered)
                scopes = self._loop.attach(stack, step, ready)
            pairs = zip(ready, items, strict=True)
            opened = [Opened(bound.name, item, given, scopes) for bound, item in pairs]
            stack.callback(note_open(self._runner, opened))
            yield self
            for scope in scopes:
                building.require_effect(scope)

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
        names = [name for given in sites for name in _site_names(given)]
        wild = {name: listing.matched(self._runner, name) for name in filter(ends_wild, names)}
        exact = [name for name in names if not ends_wild(name)]
        find = partial(self._runner.find_sites, heads_given=heads is not None)
        each = (wild[n] if ends_wild(n) else find([n]) for n in names)
        reached = list({site.name: site for sites in each for site in sites}.values())
        chosen = as_positions(positions)
        whole = (chosen or ALL) == ALL and pool is None
        recording = capturing.recording(self._runner, reached, chosen, pool, _heads(heads), grad)
        with recording as recorder:
            scope = self._runner.manager.scopes()[-1]
            scope.sees_packed = chosen is None and pool is None
            yield Activations(recorder, [s.name for s in reached if whole and not s.pattern])
            listing.excuse_silent(scope.fires, wild.values(), exact)

    @restoring
    def attaching(self, name: str = "hooks", *, seed: int = 0) -> Iterator["Hooks"]:
        """Hooks that last for one block, as a probe needs to observe or edit passes of its own.

        They act as those of an intervention of this `name` do: `unedited()` lifts them, and an edit
        that never fires, or that the model ignores, is an error at the block's end.
        """
        [name] = name_all([(None, name)], [scope.name for scope in self._runner.manager.scopes()])
        scope = building.intervention_scope(self._runner, name, None, seed)
        with self._runner.manager.opened(scope):
            yield Hooks(self, scope)
            building.require_effect(scope)

    @restoring
    def trial(self) -> Iterator[Callable[[], Any]]:
        """A block for finding out how the model is built. It gives a function that runs a few tokens.

        The model is in eval mode, with only what is attached inside the block. Whatever it notes in
        itself there, such as a count of its calls, is put back.
        """
        args, named = self._runner.adapter.trial_call()
        plain = plainly(self._runner.adapter)
        with self._runner.bare(), plain, self.evaluating(), self._runner.leaving_no_trace():
            yield partial(interruptibly, self.module, *args, **named)

    def unedited(self) -> AbstractContextManager[None]:
        """Lift all interventions for a block, but for those that added a module to the model."""
        return self._runner.unedited()

    def weight_forms(self) -> dict[str, WeightForm]:
        """By id and in order, what the attached interventions gave to `hooks.as_weights`. One that
        changes the model's output, and has no such form, is an error."""
        return weight_forms(self._runner)

    def evaluating(self) -> AbstractContextManager[None]:
        """Eval mode and no gradients; afterwards every module is in the mode that it was in."""
        return self._runner.evaluating()

    def in_mode(self, training: bool) -> AbstractContextManager[None]:
        """Train or eval mode for a block, which leaves gradients as they are."""
        return self._runner.in_mode(training)

    def fork(self, *others: Any) -> Fork:
        """Copy the model's state, the added modules and the random state, for `restore()`.

        `others` are what else the loop changes: optimizers, schedulers, generators, tensors.
        """
        return Fork(self._runner, others)

    # Running

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        """The module's own output, for texts, chats or a `Split`. A batch that is a tensor passes
        straight through."""
        if len(args) == 1 and args[0] is None and not inputs:
            raise InputError("Give a text, token ids, or a list of them or of rows, not None.")
        if not args or (feed := self._fed(args[0])) is None:
            return interruptibly(self.module, *args, **{**self._runner.inputs, **inputs})
        if len(args) > 1:
            raise InputError("Give the texts as one list, and other inputs by keyword.")
        self._runner.require_blind_to_pads(feed, inputs)
        return self._runner.run(feed, inputs)

    def _fed(self, inputs: Any) -> Feed | None:
        """None for what goes to the module as it is."""
        given = as_batch(inputs)
        reads_ids = getattr(self.traits.root, "main_input_name", None) == "input_ids"
        is_batch = isinstance(given, Feed) or (isinstance(given, Tensor) and given.ndim > 1)
        if reads_ids and given is not None and not is_batch:
            return self._padded(as_inputs(given))
        texts = isinstance(given, list | tuple) and not any(isinstance(x, Tensor) for x in given)
        if not texts and not isinstance(given, Split):
            return given if isinstance(given, Feed) else None
        return self._padded(given)

    def _padded(self, given: Any) -> Feed:
        left = self._runner.adapter.pads_left and self.tokenizer is not None
        return self.feed(given, left=left and self.codec.pads_left)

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

        The other settings are `top_k`, `top_p`, `stop`, `stop_at_eos`, `cache` and `batch_tokens`.
        `seed` may be a list, with one for each prompt.
        """
        outputs = self.generate_ids(prompts, max_new_tokens, seed=seed, inputs=inputs, **settings)
        return [decoding.continuation(self._runner, output) for output in outputs]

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
        settings["max_new_tokens"] = max_new_tokens
        chosen = validate(decoding.Decoding, "generate", settings)
        with self._runner.adapter.ranks.apart():
            return decoding.generate(self._runner, as_inputs(prompts), chosen, seed, inputs or {})

    def activations(
        self,
        examples: Split | Sequence[Any],
        sites: str | Sequence[str],
        *,
        positions: Position | Sequence[Position] | None = None,
        pool: Pool | None = "last",
        inputs: Mapping[str, Any] | None = None,
        batch_tokens: int | None = None,
    ) -> dict[str, Tensor]:
        """`[example, ...]` for each site, on the CPU, for any number of examples.

        Each batch is pooled as it is captured, and skips the unembedding and the layers above.
        Without `pool`, zeros follow each row's last token.
        """
        split, reached = (
            as_examples(examples),
            capturing.under_each_name(self._runner, _site_names(sites)),
        )
        chosen, keywords = as_positions(positions), inputs or {}
        with self._runner.adapter.ranks.apart():
            return capturing.activations(
                self._runner, split, reached, chosen, pool, keywords, batch_tokens
            )

    def gradients(
        self,
        inputs: Any,
        sites: str | Sequence[str],
        metric: Callable[[Tensor], Tensor] | Options,
        **keywords: Any,
    ) -> dict[str, Any]:
        """For each site, the gradient of `metric` there, shaped like a capture of it.

        `metric` turns the logits into one value for each row, or is a `pk.Metric`. The pass is made
        in eval mode, under whatever is attached, and leaves no `.grad` behind.
        """
        if hasattr(metric, "gradients"):
            with gated(), self._runner.adapter.ranks.apart():
                return metric.gradients(self, inputs, sites, **keywords)
        if not callable(metric):
            raise InputError(
                f"`metric` is a function of the logits or a pk.Metric(use=...), not {metric!r:.60}."
            )

        def run() -> Tensor:
            feed = self._fed(inputs)
            output = self(inputs if feed is None else feed, **keywords)
            mask = feed.main.mask if feed is not None and feed.main else None
            return gradients.of_logits(self._runner, metric, output, mask)

        reached = capturing.under_each_name(self._runner, _site_names(sites))
        return gradients.gradients(self._runner, reached, run)

    @property
    def batch_tokens(self) -> int:
        """The most tokens for one pass: the stage's `batch_tokens`, or fewer if memory ran out."""
        return self._runner.budget.tokens()

    def batches(self, examples: Split, tokens: int | None = None) -> Iterator[Split]:
        """Examples of like length together, at most `tokens` at a time and never more than a stage
        allows, and padded only where that leaves their results as they are."""
        return map(examples.take, batches(self._runner, examples, tokens))

    def run_to(self, inputs: Any, sites: str | Sequence[str], **keywords: Any) -> None:
        """Run a batch for the sake of open captures at `sites`: no logits, and no layers above."""
        passes.run_for(self._runner, self.feed(inputs), keywords, self.find_sites(sites))

    def unembed(self, hidden: Tensor) -> Tensor:
        """Float32 logits from the residual stream `[..., width]`, by the final norm and the head."""
        if not isinstance(hidden, Tensor) or not hidden.is_floating_point() or not hidden.ndim:
            raise InputError(f"unembed takes a site's tensor, [..., width], not {hidden!r:.60}.")
        weights = self._runner.adapter.ranks.reading_weights(hidden)
        with self.unedited(), weights, self._runner.manager.opened() as scope:
            passes.unembed_precisely(self._runner, scope)
            try:
                return self._runner.adapter.anatomy.unembed(hidden).to(self.device).float()
            except RuntimeError as error:
                if not re.search("shape|size of tensor", str(error)):
                    raise
                raise InputError(
                    f"The model's final norm and head cannot read a tensor of width {hidden.shape[-1]}. "
                    "Take a site as wide as the residual stream, such as `hook_resid_post`."
                ) from error

    def head_results(self, site: str, z: Tensor) -> Tensor:
        """What each head writes, `[batch, position, head, width]`, for a value `z` of its `hook_z`."""
        if not (reached := self.find_sites(site)[0]).layout.is_whole:
            raise InputError(f'head_results needs a whole `hook_z`, and "{site}" is a part of one.')
        with self._runner.adapter.ranks.reading_weights(z):
            return by_head(reached.module, z)

    # Text

    @property
    def tokenizer(self) -> Any:
        """As it was given or loaded; None for a model without one."""
        return self._runner.encoder.tokenizer

    def encode(self, texts: Sequence[Any], special: bool = True) -> list[list[int]]:
        """For each text, its ids as the model is fed them; with `special=False`, with no BOS, EOS or
        chat template."""
        texts = as_inputs(texts)
        return self._runner.encoder.encode(texts) if special else self.codec.encode(texts, False)

    @property
    def codec(self) -> Codec:
        """The tokenizer, with the same methods whichever library it comes from."""
        return self._runner.encoder.codec

    def prompt_ids(self, inputs: Any, trim: bool = False) -> list[list[int]] | None:
        """Each input's ids, checked against the model's context and vocabulary.

        None if the inputs are tensors, pictures or sound. `trim` drops the spaces at a text's end.
        """
        encoder = self._runner.encoder.trimming() if trim else self._runner.encoder
        return encoder.prompts(as_inputs(inputs))

    @staticmethod
    def examples_of(inputs: Any) -> Split:
        """Whatever the model can be called on, as a split."""
        return as_examples(inputs)

    @staticmethod
    def input_of(example: Mapping[str, Any]) -> Any:
        """What a model reads of an example: its `ids`, else its `input` tensor, else its `text`."""
        return example[input_column(example)]

    def decode(self, ids: Any) -> Any:
        """The text of one token id or of several, special ones included. A batch gives a list."""
        return each_row(ids, self.codec.decode)

    def pieces(self, ids: Any) -> list[Any]:
        """Each token as it reads inside a text: of ids as in `decode`, or of a text as it is fed.
        Without a tokenizer they are the numbers."""
        piece = str if self.tokenizer is None else self.codec.piece
        ids = self.encode([ids])[0] if isinstance(ids, str) else ids
        return each_row(ids, lambda row: [piece(token) for token in row])

    def feed(self, inputs: Any, target: str | Answers | None = None, left: bool = False) -> Feed:
        """A padded batch with `ids`, `mask` and next-token `labels`, which the model can be called on.

        `target` names a column of answers that follow the prompts; then only they are labelled.
        """
        return self._runner.feed(as_inputs(inputs), target, left)

    def logits(self, inputs: Any, **keywords: Any) -> Tensor:
        """Call the model, and take the logits out of whatever it returns."""
        return self._runner.adapter.logits(self(inputs, **keywords))

    @property
    def prefix_length(self) -> int:
        """How many positions a prefix takes. A sliding window may show a pattern fewer of them."""
        prefix = self._runner.manager.prefix()
        return prefix.length if prefix else 0

    # Names

    def sites(self, example: Any = None, **inputs: Any) -> listing.SiteList:
        """The sites that fire on `example` (by default a short text), with their shapes."""
        example = listing.example_for(self._runner) if example is None else example
        return listing.list_sites(self._runner, partial(self, example, **inputs))

    def find_sites(self, names: str | Sequence[str]) -> list[Site]:
        """The sites that names or patterns reach, each tensor once. An unknown name is an error."""
        return self._runner.find_sites(_site_names(names))

    def find_positions(
        self, inputs: Any, positions: Position | Sequence[Position]
    ) -> list[list[int]]:
        """For each input, the numbers of its prompt's tokens at `positions`, in the order written."""
        return self._runner.encoder.find_positions(
            as_inputs(inputs), as_positions(positions) if positions is not None else ALL
        )

    def find_answers(self, examples: Any, answers: str | Answers) -> list[Joined]:
        """For each example, the ids that its `answers` have after its prompt, and whether spaces
        were `trimmed` from the prompt's end for them."""
        return self._runner.encoder.joined(as_examples(examples), answers)

    def find_parameters(
        self, patterns: str | Sequence[str], required: bool = True
    ) -> dict[str, nn.Parameter]:
        """Parameters by pattern. A pattern that names a module covers all beneath it."""
        return self._runner.find_parameters(patterns, required)

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        """Compute something of the unedited model once for all the cells that share its weights."""
        remembered = self._runner.remembered
        if remembered is None:
            return make()
        key = key, repr(contents(self._runner.inputs, id))
        if key not in remembered:
            remembered[key] = make()
        return remembered[key]

    def __repr__(self) -> str:
        count = sum(parameter.numel() for parameter in self.parameters())
        facts = [type(self.traits.root).__name__, f"{count:,} parameters", str(self.device)]
        lines = [f"Model({', '.join(facts)})"]
        dtypes = {str(parameter.dtype).removeprefix("torch.") for parameter in self.parameters()}
        words = "no tokenizer" if self.tokenizer is None else f"{self.codec.size:,} tokens"
        lines.append(f"  {', '.join([*sorted(dtypes), words])}")
        # Only what is known without running the model.
        ends = [name for name in self._runner.adapter.anatomy.stated if name.endswith("resid_post")]
        known = f"{len(ends)} blocks, with sites such as {ends[-1]}. " if ends else ""
        lines.append(f"  {known}`sites()` lists the sites.")
        if active := [scope.name for scope in self._runner.manager.scopes() if scope.intervenes]:
            lines.append(f"  Under {', '.join(active)}.")
        return "\n".join(lines)


def _site_names(given: Any) -> tuple[str, ...]:
    names: tuple[str, ...] = (None,) if given is None else as_tuple(given)  # type: ignore[assignment]
    if not all(isinstance(name, str) for name in names):
        raise InputError(
            f"A site is named by a text, as `sites()` lists them, not by {given!r:.60}."
        )
    return names


def _heads(given: Any) -> tuple[int, ...] | None:
    try:
        return None if given is None else tuple(map(operator.index, as_places(given)))
    except TypeError:
        raise InputError(f"`heads` takes whole numbers, not {given!r:.60}.") from None


def runner_of(model: Model) -> Runner:
    """For the layers of probekit that run a model themselves. Plugins have no need of it."""
    return model._runner  # noqa: SLF001


class Hooks(ScopeHooks):
    """One intervention's changes to a model. Leaving its block undoes them, and no others."""

    def __init__(self, model: Model, scope: Scope) -> None:
        super().__init__(runner_of(model), scope)
        self.model = model
        """The model that they are attached to."""


def loop_of(model: Model) -> Loop:
    return model._loop  # noqa: SLF001


def preparer_of(model: Model) -> Preparer:
    return Preparer(runner_of(model), model, partial(Hooks, model))
