"""What an edit is told about the tensor in its hands."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from probekit.data.naming import by_content
from probekit.data.splits import Split, input_column
from probekit.ground.digests import derive_seed
from probekit.ground.errors import InputError
from probekit.ground.randomness import generator
from probekit.hooks import pairing
from probekit.hooks.firing import Firing
from probekit.tokens.mirrors import on_host
from probekit.tokens.positions import Position, as_positions, spread


class Context:
    """Its tensors line up with the edit's `x`: one row for each row, one column for each position."""

    def __init__(self, firing: Firing, common_name: Callable[[], str] | None = None) -> None:
        self._firing, self._scope, self._call = firing, firing.scope, firing.call
        self._common_name = common_name

    @property
    def site(self) -> str:
        """The site's name; empty in an edit of the model's inputs."""
        return self._firing.site.name

    @property
    def step(self) -> int:
        """The training step, from 1; 0 outside training."""
        return self._call.step

    @property
    def call(self) -> int:
        """How often the site has fired before in this pass. Most modules run once, so 0."""
        return self._firing.index

    @property
    def built(self) -> Any:
        """What the intervention's `build` returned."""
        return self._scope.built

    @property
    def state(self) -> MutableMapping[str, Tensor]:
        """The intervention's own tensors `[batch, ...]` by name, which follow each sequence.

        They last from site to site, and from one step of decoding to the next as the key/value
        cache does. A forward pass that reads its sequences from their start begins with none.
        """
        return self._firing.open_state()

    @property
    def has_positions(self) -> bool:
        """Whether the site is laid out as `[batch, position, ...]`."""
        return self._firing.aligned

    @property
    def ids(self) -> Tensor:
        """`[batch, position]` token ids; -1 at soft tokens."""
        return self.align(self.history[0], -1)

    @property
    def mask(self) -> Tensor:
        """`[batch, position]`, false at padding."""
        return self.align(self._firing.known.mask, True)

    @property
    def positions(self) -> Tensor:
        """`[batch, position]`: each token's number in its row; -1 at padding and soft tokens."""
        return self.align(self._firing.known.numbers, -1)

    def chosen(self, positions: Position | Sequence[Position]) -> Tensor:
        """`[batch, position]`, true at `positions`."""
        chosen, slots = self._firing.known.select(as_positions(positions)), self._firing.slots
        return chosen if slots is None else chosen[:, slots]

    @property
    def prompt_lengths(self) -> Tensor:
        """`[batch]` tokens in each prompt."""
        return self._firing.known.prompt

    @property
    def history(self) -> tuple[Tensor, Tensor]:
        """Ids and mask `[batch, slots]` of the whole sequence so far, cached tokens included."""
        tokens = self._firing.known
        if tokens.ids is None:
            raise InputError(f"{self._scope.name} needs token ids, and this call has none.")
        return tokens.ids, tokens.mask

    def align(self, values: Tensor, fill: int) -> Tensor:
        """Cut `[batch, slots]`, computed from `history`, to `x`. Soft tokens get `fill`."""
        return self._firing.align(values, fill)

    @property
    def examples(self) -> Split | None:
        """The example of each row, when the model was given examples and not bare inputs."""
        return self._firing.examples

    @property
    def inputs(self) -> list[Any]:
        """Each row's prompt as a list of ids; without tokens, its example's `input`, or None."""
        self._firing.require_followed()
        if (examples := self.examples) is not None and input_column(examples[0]) == "input":
            return [example["input"] for example in examples]
        stream = "source" if "source" in self._call.streams else "main"
        if stream in self._call.streams and (tokens := self._firing.stream(stream)).ids is not None:
            lengths = on_host(tokens.prompt).tolist()
            rows = zip(tokens.ids.cpu(), on_host(tokens.mask), lengths, strict=True)
            prompts = [ids[mask][:length].tolist() for ids, mask, length in rows]
            if list(map(len, prompts)) != lengths:
                raise InputError(
                    f"{self._scope.name} needs whole prompts, and `prefill_chunk_size` feeds parts."
                )
            return prompts
        if examples is not None:
            return [example.get("input") for example in examples]
        return [None] * (self._call.rows or 1) if self._firing.row is None else [None]

    @property
    def keywords(self) -> Mapping[str, Any]:
        """What the model was called with beside its input: a stage's `inputs`."""
        return self._call.inputs

    @property
    def trimmed(self) -> bool:
        """Whether spaces that ended the prompts have moved to their answers."""
        return self._call.feed.trimmed

    def pair(self, values: Sequence[Any] | Tensor) -> list[Any]:
        """Each row's member of `values`, which hold one for each input of the call, or one for all."""
        scope, row = self._scope, self._firing.row
        rows = scope.rows.stop - scope.rows.start if scope.rows else self._call.rows or 1
        indices, total = self._call.place_of(scope.rows) or (range(rows), rows)
        if len(values) > 1:
            self._firing.require_followed()
        if len(values) > 1 and scope.stage and not self._call.place:
            raise InputError(
                f"{scope.name} has a value for each input, and this stage chooses its own "
                "batches. Put the values in a column of the data."
            )
        if len(values) not in (1, total):
            raise InputError(f"{scope.name} has {len(values)} values for {total} inputs.")
        indices = indices if row is None else [indices[row]]
        return [values[index % len(values)] for index in indices]

    @property
    def seeds(self) -> list[int]:
        """For each row a seed of the run's seed, the stage, the intervention, the step and the example."""
        scope, row, examples = self._scope, self._firing.row, self.examples
        names: Sequence[object] = self.inputs if examples is None else examples.column("id")
        if examples is not None and not scope.stage:  # a list's numbers differ from rank to rank
            names = [examples.identity(index) for index in range(len(examples))]
        if examples is None and None in names:
            names = self._row_names() if row is None else [self._row_names()[row]]
        return [derive_seed(scope.seed, scope.stage, scope.name, self.step, n) for n in names]

    def _row_names(self) -> Sequence[object]:
        call = self._call
        if call.given is None or call.given.shape[:1] != (call.rows,):
            return range(call.rows or 1)
        call.names = call.names or by_content(call.given.cpu())
        return call.names

    @property
    def generator(self) -> torch.Generator:
        """A seeded CPU generator. An edit that uses it is called one row at a time, so that its
        draws depend on neither batch mates, padding, the key/value cache nor its site's name."""
        firing = self._firing
        if firing.generator is None:
            site = self._common_name() if self._common_name else self.site
            firing.generator = generator(self.seeds[0], site, firing.index, firing.first_position)
        return firing.generator

    def donor(
        self, inputs: Sequence[Any] | Tensor, align: Literal["start", "end"] = "start"
    ) -> tuple[Tensor, Tensor]:
        """This site's value when the unedited model reads `inputs`, one for each row.

        Returns the values, laid out like `x`, and the `[batch]` token counts of `inputs`. Tokens
        pair up from the `start` or from the prompt's `end`; past the donor's, its nearest serves.
        """
        pair = partial(pairing.by_number, self._firing, align == "end")
        return pairing.donated(self._firing, inputs, pair)

    def donor_at(
        self,
        inputs: Sequence[Any] | Split,
        positions: Position | Sequence[Position],
        source_positions: Position | Sequence[Position] | None = None,
        exact: bool = True,
    ) -> Tensor:
        """As `donor`, but the prompt's tokens at `positions` pair up, in order, with those at
        `source_positions` of `inputs`; by default the same positions, found there.

        Unequal numbers of them are an error. Without `exact`, the source's last one serves again.
        """
        here, there = as_positions(positions), as_positions(source_positions)
        pair = partial(pairing.by_rank, self._firing, here, there, exact)
        return pairing.donated(self._firing, inputs, pair)[0]

    def line_up(self, captured: Any, x: Tensor) -> Tensor | None:
        """`x` with each token's value from a capture of whole sequences, however either is padded.

        None if `captured` is not such a capture itself, so that its padding is unknown.
        """
        if not isinstance(captured, Tensor) or captured not in pairing.CAPTURED_MASKS:
            return None
        return pairing.lined_up(self._firing, captured, self.pair(range(len(captured))), x)

    def where(self, chosen: Tensor, edited: Tensor, x: Tensor) -> Tensor:
        """`edited` at the `[batch, position]` places that are `chosen`, and `x` elsewhere."""
        return torch.where(spread(chosen, x, self._firing.site.layout.position_axis), edited, x)
