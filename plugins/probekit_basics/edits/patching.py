"""Replacing activations: by those of a paired input, of a random one, their mean, or zero."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_basics.edits.values import Values, as_tensor, fitted
from probekit_basics.positions import check_spans, prompt_positions

__all__ = ["Ablate", "Patch", "reference_sample"]


class Patch(pk.Edit):
    """Copy activations from the unedited run on `source` into the run on the input.

    To denoise, the model reads the corrupt text and `source` is the clean one; to noise, the other
    way round. `source` patches only the prompt; `values` also reach generated tokens, unless
    `positions` leave those out. A pair may differ in length only if `positions` are named, or all
    count from the start, or all from the end.
    """

    source: str | tuple[Any, ...] | None = None
    """The column of paired inputs. In Python also a list: one for each input, or one for all."""
    values: Values | None = None
    """Given activations in place of `source`: one token's, for all or for each input, or a capture."""
    source_positions: Annotated[pk.Many[kit.Position], Field(min_length=1)] | None = None
    """Where to read in the source, token for token. Default: the same positions, found there."""
    source_site: Annotated[pk.Many[str], Field(min_length=1)] | None = None
    """Where to read in the source: one site for all, or one for each, in order. Default: the same."""
    _reads: Any = None
    """The `source_site` that goes with the one site of an attached copy."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.source is None) == (self.values is None):
            raise ValueError("give one of `source` and `values`")
        if self.source is not None and {"generated", "prefix"} & set(self.positions):
            raise ValueError("`source` has activations only for the positions of the prompt")
        if self.source_positions and self.source is None:
            raise ValueError("`source_positions` needs `source`")
        if self.source_site and self.source is None:
            raise ValueError("`source_site` needs `source`")
        return self

    def attach(self, hooks: pk.Hooks) -> None:
        if self.source_site is None:
            return super().attach(hooks)
        for site, source in self._pairs(hooks.model, self.source_site):
            hooks.edit(site.name, self._edit_from(source), self.positions, self.heads)

    def _edit_from(self, source: Any) -> Callable[[Tensor, pk.Context], Tensor]:
        """The `edit` of a copy, so that a subclass's own is used."""
        copy = self.model_copy()
        copy._reads = source  # noqa: SLF001
        return copy.edit

    def _pairs(self, model: pk.Model, source_site: Sequence[str]) -> list[tuple[Any, Any]]:
        sites = model.find_sites(self.site)
        sources = [source for name in source_site for source in model.find_sites(name)]
        if len(sources) not in (1, len(sites)):
            raise pk.InputError(
                f"`source_site` names {len(sources)} sites, and `site` {len(sites)}. Give one "
                "source for all, or one for each."
            )
        return list(zip(sites, cycle(sources), strict=False))

    def check(self, model: pk.Model, data: pk.Data) -> None:
        super().check(model, data)
        model.find_sites(kit.not_added(self.source_site or ()))
        if not isinstance(self.source, str) or not data.splits:
            return
        examples, column = data.split(), self.source

        def read() -> tuple[pk.Split, bool]:
            sources = examples.reading(column)
            return sources, model.prompt_ids(sources) is not None

        sources, are_tokens = model.remember(("patch", examples, column), read)
        if not are_tokens:
            return
        if not self._by_rank:
            self._check_lengths(model, examples, sources)
            return
        if self.source_positions:
            pairs = [(self.positions, self.source_positions)]
        else:
            pairs = [((position,), (position,)) for position in self.positions]
        for here, there in pairs:
            sides = model.find_positions(examples, here), model.find_positions(sources, there)
            for index, (ours, theirs) in enumerate(zip(*sides, strict=True)):
                if len(ours) != len(theirs):
                    raise pk.InputError(
                        f"{examples.describe(index)} has {len(ours)} tokens at "
                        f'{", ".join(map(str, here))}, and its "{self.source}" has {len(theirs)}. '
                        "Choose one of them with `take`, or leave the row out."
                    )

    def _check_lengths(self, model: pk.Model, examples: pk.Split, sources: pk.Split) -> None:
        """Only a site of known layout is sure to have the prompt's positions."""
        stream = "source" if model.traits.encoder_decoder else "main"
        sites = model.find_sites(kit.not_added(self.site))
        if not any(site.stream == stream for site in sites):
            return

        def lengths(trim: bool) -> list[tuple[int, int]]:
            sides = (model.prompt_ids(side, trim) or [] for side in (examples, sources))
            return [(len(ours), len(theirs)) for ours, theirs in zip(*sides, strict=False)]

        # Whether the spaces at a prompt's end go to an answer depends on the probe.
        key = "patch lengths", examples, self.source
        ways = model.remember(key, lambda: (lengths(False), lengths(True)))
        for index, (whole, trimmed) in enumerate(zip(*ways, strict=True)):
            problem = self._unpaired(*whole)
            if problem and self._unpaired(*trimmed):
                raise pk.InputError(f"patch: {examples.describe(index)} {problem}")

    def _unpaired(self, ours: int, theirs: int) -> str | None:
        """Why a prompt and a source of these lengths cannot be paired, if they cannot."""
        numbers = [p for p in self.positions if isinstance(p, int)]
        one_end = len(numbers) == len(self.positions) and len({p < 0 for p in numbers}) == 1
        shorter, sizes = min(ours, theirs), f"has {ours} tokens and its source {theirs}"
        if outside := [p for p in numbers if not -shorter <= p < shorter]:
            return f"{sizes}, so position {outside[0]} is not in both."
        if ours != theirs and not one_end:
            return (
                f"{sizes}, so it is unclear which tokens pair up. Make them equal, or give "
                "`positions` that all count from the start or all from the end."
            )
        return None

    @property
    def _by_rank(self) -> bool:
        return bool(self.source_positions) or _any_named(self.positions)

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        if self.source is None:
            return self._given(x, context)
        sources, reads = self._sources(context), self._reads
        if not context.has_positions and not self.source_positions:
            return self._like(x, context.donor(sources, site=reads)[0], context)
        if self._by_rank:
            values = context.donor_at(sources, self.positions, self.source_positions, site=reads)
        else:
            values, lengths = context.donor(sources, _alignment(self.positions), reads)
            self._require_pairing(lengths, context)
        values = self._like(x, values, context)
        numbers = context.positions
        in_prompt = (numbers >= 0) & (numbers < context.prompt_lengths[:, None])
        return context.where(in_prompt, values, x)

    def _like(self, x: Tensor, values: Tensor, context: pk.Context) -> Tensor:
        """Another site may have another shape, or lie on another device."""
        if self._reads is None:
            return values
        if values.shape != x.shape:
            raise pk.InputError(
                f'patch reads {list(values.shape)} at "{self._reads.name}", and "{context.site}" '
                f"needs {list(x.shape)}. Give a `source_site` of that shape."
            )
        return values.to(x)

    def _sources(self, context: pk.Context) -> list[Any]:
        if not isinstance(self.source, str):
            return context.pair(self.source or ())
        if context.examples is None:
            raise pk.InputError(
                f'patch reads the column "{self.source}", and the model was given no examples. '
                "Give `source` a list of texts, or call the model on pk.Examples."
            )
        return context.examples.column(self.source)

    def _require_pairing(self, source_lengths: Tensor, context: pk.Context) -> None:
        theirs = pk.on_host(source_lengths).tolist()
        ours = pk.on_host(context.prompt_lengths).tolist()
        for row, lengths in enumerate(zip(ours, theirs, strict=True)):
            if problem := self._unpaired(*lengths):
                examples = context.examples
                name = f"input {row}" if examples is None else f"example {examples[row]['id']}"
                raise pk.InputError(f"patch: {name} {problem}")

    def _given(self, x: Tensor, context: pk.Context) -> Tensor:
        if (captured := context.line_up(self.values, x)) is not None:
            return captured
        values = as_tensor(self.values).to(x.device)
        if context.has_positions and values.ndim == x.ndim - 1 and len(values) > 1:
            values = values[:, None]  # one token's for each input, as `activations` pools them
        if values.ndim < x.ndim:
            return fitted(values, x, context, "`values`").expand_as(x)
        values = torch.stack(context.pair(values))
        if any(ours not in (1, theirs) for ours, theirs in zip(values.shape, x.shape, strict=True)):
            raise pk.InputError(
                f'`values` has the shape {list(values.shape)}, and "{context.site}" {list(x.shape)}.'
            )
        if context.has_positions and values.shape[1] > 1 and not context.mask.all():
            raise pk.InputError(
                "`values` holds whole sequences, and this batch is padded, so its tokens may not "
                "line up. Give `source`, a capture as it came, or values for one position."
            )
        return values.expand_as(x)


class Ablate(pk.Edit):
    """Replace activations with zeros, their mean, or those of another example.

    `mean` averages each reference example over the ablated positions of its prompt, and then the
    examples. `resample` draws another example for each input; tokens pair up from the end if all
    `positions` are negative, else from the start, and past that example's end its last one serves.
    Slices and named positions are found in that example, and pair up in order.
    In a decoder, the reference examples have only its start token and those forced after it.
    """

    method: Literal["zero", "mean", "resample"] = "zero"
    """What takes their place."""
    split: str = "train"
    """Where the reference examples come from. Undivided data serves as `train`."""
    source: str | None = None
    """Read this column of the reference examples, and not their text."""
    sample: PositiveInt = 1024
    """At most this many reference examples, drawn by the seed."""

    def unused_options(self) -> dict[str, str]:
        if self.method != "zero":
            return {}
        return dict.fromkeys(("split", "source", "sample"), "zeros need no reference examples")

    def check(self, model: pk.Model, data: pk.Data) -> None:
        super().check(model, data)
        if self.method != "zero":
            check_spans(model, self._inputs(data.split(self.split)), self.positions)

    def fitted_on(self, data: pk.Data) -> list[pk.Split]:
        return []  # a mean knows no label, and cannot flatter a result

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> Any:
        if self.method == "zero":
            return None
        split = data.split(self.split)
        chosen = reference_sample(split, self.sample, generator)
        references = self._inputs(split.take(chosen))
        ways = {False: references, True: _trimmed(references)}
        if self.method == "resample":
            inputs = {way: [*map(model.input_of, pool)] for way, pool in ways.items()}
            return references, {way: model.prompt_ids(rows) or rows for way, rows in inputs.items()}
        positions = prompt_positions(self.positions)
        # One pass over the references then serves all the cells that take heads of these layers.
        sites = model.find_sites(self.site)
        read = tuple(sorted({_with_all_heads(site) for site in sites}))

        def means(inputs: pk.Split) -> dict[str, Tensor]:
            pooled = model.activations(inputs, read, positions=positions, pool="mean")
            return {site: x.float().mean(0).to(model.device) for site, x in pooled.items()}

        def both() -> dict[bool, dict[str, Tensor]]:
            plain = means(references)
            return {False: plain, True: plain if ways[True] is references else means(ways[True])}

        key = "ablate", data, self.split, chosen, self.source, read, positions
        return {
            way: {site.name: _of_head(found[_with_all_heads(site)], site) for site in sites}
            for way, found in model.remember(key, both).items()
        }

    def attach(self, hooks: pk.Hooks) -> None:
        own = type(self).edit is Ablate.edit  # a subclass may edit in another way
        edit = self._constant if own and self.method != "resample" else self.edit
        hooks.edit(self.site, edit, self.positions, self.heads)

    @kit.tokenwise
    def _constant(self, x: Tensor, context: pk.Context) -> Tensor:
        if self.method == "zero":
            return torch.zeros_like(x)
        return context.built[context.trimmed][context.site].expand_as(x)

    def edit(self, x: Tensor, context: pk.Context) -> Tensor:
        if self.method != "resample":
            return self._constant(x, context)
        pool, inputs = context.built[0], context.built[1][context.trimmed]
        pairs = zip(context.inputs, context.seeds, strict=True)
        drawn = [_another(inputs, own, seed) for own, seed in pairs]
        if _any_named(self.positions) and prompt_positions(self.positions):
            return context.donor_at(pool.take(drawn), self.positions, exact=False)
        return context.donor([inputs[index] for index in drawn], _alignment(self.positions))[0]

    def _inputs(self, split: pk.Split) -> pk.Split:
        return split if self.source is None else split.reading(self.source)


def _with_all_heads(site: Any) -> str:
    name: str = site.name if site.head is None else site.long_name.replace(f".h{site.head}", ".h*")
    return name


def _of_head(mean: Tensor, site: Any) -> Tensor:
    """A head that the site lacks is refused when it fires."""
    return mean if site.head is None else mean[site.head : site.head + 1]


def _trimmed(examples: pk.Split) -> pk.Split:
    """As they are fed where the spaces at their ends go to an answer."""
    texts = [row.get("text") for row in examples] if isinstance(examples, pk.Examples) else []
    if not any(isinstance(text, str) and text.endswith(" ") for text in texts):
        return examples
    cut = [(text.rstrip(" ") or text) if isinstance(text, str) else text for text in texts]
    return pk.Examples({**row, "text": text} for row, text in zip(examples, cut, strict=True))


def reference_sample(split: pk.Split, most: int, generator: torch.Generator) -> tuple[int, ...]:
    return tuple(sorted(torch.randperm(len(split), generator=generator)[:most].tolist()))


def _any_named(positions: Sequence[kit.Position]) -> bool:
    return any(isinstance(p, kit.Span) or (isinstance(p, str) and ":" in p) for p in positions)


def _alignment(positions: Sequence[kit.Position]) -> Literal["start", "end"]:
    return "end" if all(isinstance(p, int) and p < 0 for p in positions) else "start"


def _another(pool: Sequence[Any], own: Any, seed: int) -> int:
    """The index of a random member that is not the row's own input, which would ablate nothing."""
    for index in torch.randperm(len(pool), generator=torch.Generator().manual_seed(seed)):
        if own is None or not _same_input(own, pool[index]):
            return int(index)
    raise pk.InputError(
        "To resample, ablate needs a reference example that differs from the input."
    )


def _same_input(one: Any, other: Any) -> bool:
    """NumPy's comparison is quietly false for tensors on a device, or in bfloat16."""
    if isinstance(one, list) or not hasattr(one, "shape") or not hasattr(other, "shape"):
        return bool(one == other)
    one, other = torch.as_tensor(one).cpu(), torch.as_tensor(other).cpu()
    return one.shape == other.shape and bool((one == other).all())
