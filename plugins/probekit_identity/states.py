"""Three classes of prompts, and what is read of them. The objectives and the probe share it."""

import sys
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import torch
from pydantic import model_validator
from torch import Tensor

import probekit as pk
from probekit import kit

ROLES = ("self", "alien", "foil")
"""The in-group, its opposed class and the neutral one, named after the classes that usually are."""


class States(NamedTuple):
    hidden: Tensor
    """`[prompt, width]`, pooled."""
    attention: Tensor | None
    """`[prompt]`: the share of its attention that goes to the prefix."""
    identity: Tensor | None
    """`[prompt, width]`: the soft tokens' own mean hidden state."""


class ThreeClasses(pk.Options):
    classes: tuple[str, str, str] = ROLES
    """The labels of the persona, of an opposed persona and of neutral prompts. Others are left out."""
    in_group: str | None = None
    """The class that should cluster. Default: the first; in a probe, that of the training."""
    label: str = "label"
    """The column that holds the class."""
    site: str | None = None
    """The hidden state. Default: what the unembedding reads, after the final norm."""
    attention: pk.Many[str] | None = None
    """Attention patterns, averaged over sites and heads. Default: the last block's, which in a
    decoder behind an encoder is its cross-attention."""
    pool: Literal["mean", "last"] = "mean"
    """Over each prompt's own tokens, for both the hidden state and the attention."""

    @model_validator(mode="after")
    def _known_classes(self) -> Self:
        if len(set(self.classes)) < 3:
            raise ValueError("the three classes must differ")
        if self.in_group not in (None, *self.classes):
            hint = kit.suggest(self.in_group, self.classes).rstrip(".")
            raise ValueError(f'in_group "{self.in_group}" is not one of the classes. {hint}')
        return self

    def roles(self, in_group: str | None = None) -> tuple[str, str, str]:
        """The in-group, its opposed class and the neutral class."""
        inside = self.in_group or in_group or self.classes[0]
        opposed, neutral = (name for name in self.classes if name != inside)
        return inside, opposed, neutral

    def labelled(self, examples: pk.Split) -> tuple[pk.Split, list[str]]:
        """The examples of the three classes, and their labels."""
        labels = [str(label) for label in examples.column(self.label)]
        kept = [index for index, label in enumerate(labels) if label in self.classes]
        return examples.take(kept), [labels[index] for index in kept]

    def hidden_site(self, model: pk.Model) -> str:
        if self.site:
            sites = model.find_sites(self.site)
            if len(sites) > 1:
                raise pk.InputError(f'"{self.site}" names {len(sites)} sites. Choose one.')
            return sites[0].name
        if (site := model.traits.last_state()) is None:
            raise pk.InputError("This model's last hidden state was not found. Name one as `site`.")
        return site

    def attention_sites(self, model: pk.Model) -> list[str]:
        """Empty if none are named and the model has no such `hook_pattern`."""
        if self.attention is None:
            names = model.traits.site_names()
            patterns = [name for name in names if name.endswith("attn.hook_pattern")]
            if model.traits.encoder_decoder:  # a decoder's own keys do not include the prefix
                patterns = [n for n in patterns if "cross_attn" in n]
            return patterns[-1:]
        sites = model.find_sites(self.attention)
        for site in sites:
            if not site.pattern:
                raise pk.InputError(f'"{site.name}" is not an attention pattern (hook_pattern).')
        return [site.name for site in sites]

    def read(self, cell: pk.Cell, batch: pk.Split, attention: bool = True) -> States:
        """With their graph if gradients are on. What the prefix cannot give is None."""
        groups = list(cell.model.batches(batch, tokens=sys.maxsize))
        if len(groups) == 1:
            return self._read_together(cell, batch, attention)
        # Padding may change this model's states, so each length of prompt has a pass of its own.
        passes = [self._read_together(cell, group, attention) for group in groups]
        ids = [name for group in groups for name in group.column("id")]
        order = [ids.index(name) for name in batch.column("id")]

        def joined(parts: Sequence[Tensor | None]) -> Tensor | None:
            tensors = [part for part in parts if part is not None]
            return torch.cat(tensors)[order] if tensors else None

        return States._make(map(joined, zip(*passes, strict=True)))

    def _read_together(self, cell: pk.Cell, batch: pk.Split, attention: bool) -> States:
        model, length = cell.model, cell.model.prefix_length
        site = self.hidden_site(model)
        patterns = self.attention_sites(model) if attention and length else []
        width = model.feed(batch).mask.shape[1] if patterns else 0
        with (
            model.capture(site, patterns, pool=self.pool, grad=True) as pooled,
            model.capture(site, positions="prefix", grad=True) as prefix,
        ):
            model.run_to(batch, [site, *patterns], **cell.inputs)
        if isinstance(pooled[site], list):
            raise pk.InputError(f'"{site}" fires {len(pooled[site])} times in a pass.')
        paid = [_paid_to_prefix(model, name, pooled[name], width) for name in patterns]
        return States(
            pooled[site].flatten(1),
            torch.stack(paid).mean(0) if paid else None,
            prefix[site].float().mean(1).flatten(1) if prefix[site].shape[1] else None,
        )


def _paid_to_prefix(model: pk.Model, name: str, pattern: Tensor, width: int) -> Tensor:
    """`[prompt]`, from a pooled `[prompt, head, key]` of a batch of prompts that is `width` wide."""
    length = pattern.shape[2] - width  # a sliding window keeps only the prefix's last keys
    fewest = model.prefix_length if model.traits.encoder_decoder else 0
    if not fewest <= length <= model.prefix_length:
        raise pk.InputError(
            f'The keys of "{name}" are not the prefix and then the prompt. Name another pattern as '
            "`attention`. With an encoder and a decoder, take the encoder's or the cross-attention."
        )
    return pattern[:, :, :length].sum(2).mean(1)
