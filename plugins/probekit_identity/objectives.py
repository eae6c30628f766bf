"""The two contrastive objectives. They differ in what the in-group is drawn towards."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

import probekit as pk
from probekit_identity.states import States, ThreeClasses


class Contrastive(ThreeClasses, pk.Objective):
    """Draw one class's hidden states together, away from the others', and its attention to the cache.

    With h the unit-length pooled state and G the in-group, the loss is the weighted sum of
    `-mean cos(h_G, h_G)`, InfoNCE with the other classes as negatives, and
    `max(0, margin - (attn_G - attn_opposed))`. Give the stage `balance: label`.
    """

    pull_weight: NonNegativeFloat = 1
    """The weight of the first term, which draws the in-group in."""
    infonce_weight: NonNegativeFloat = 1
    """The weight of InfoNCE, which pushes the other classes away."""
    attention_weight: NonNegativeFloat = 10
    """The weight of the term for attention. 0 needs no attention pattern."""
    temperature: PositiveFloat = 0.1
    """What InfoNCE divides the cosines by."""
    margin: float = 0.05
    """By how much the in-group's attention to the cache should exceed the opposed class's."""

    def count_terms(self, cell: pk.Cell, batch: pk.Split) -> float:
        raise pk.InputError(
            f"{self.use} compares the prompts of a batch with each other, so `accumulate` would "
            "change its loss. Leave `accumulate` out. To save memory, lower `batch_size`."
        )

    def loss(self, cell: pk.Cell, batch: pk.Split) -> Tensor:
        batch, labels = self.labelled(batch)
        inside, opposed, _ = self.roles()
        if labels.count(inside) < 2 or opposed not in labels:
            raise pk.InputError(
                f'A batch needs two prompts of "{inside}" and one of "{opposed}", and this one has '
                f"{labels.count(inside)} and {labels.count(opposed)}. Check `classes`, and give "
                f"the stage `balance: {self.label}` and a batch_size of at least 6."
            )
        states = self.read(cell, batch, attention=self.attention_weight > 0)
        device = states.hidden.device
        ours, theirs = (
            torch.tensor([label == name for label in labels], device=device)
            for name in (inside, opposed)
        )
        with torch.autocast(device.type, enabled=False):  # bfloat16 blurs cosines near 1
            h = F.normalize(states.hidden, dim=1)
            cosines = h[ours] @ h.T
            distinct = ~torch.eye(len(cosines), dtype=torch.bool, device=device)
            positives = cosines[:, ours]
            negatives = (cosines[:, ~ours] / self.temperature).logsumexp(1, keepdim=True)
            infonce = F.softplus(negatives - positives / self.temperature)[distinct].mean()
            pull = self.pull(states, ours, positives[distinct])
        loss = -self.pull_weight * pull + self.infonce_weight * infonce
        if not self.attention_weight:
            return loss
        if states.attention is None:
            raise pk.InputError(
                "The attention term needs a cache_swap in this stage, and `attention` to name a "
                "pattern if the model has no hook_pattern site. Or set attention_weight to 0."
            )
        lead = states.attention[ours].mean() - states.attention[theirs].mean()
        return loss + self.attention_weight * F.relu(self.margin - lead)

    def pull(self, states: States, ours: Tensor, pairs: Tensor) -> Tensor:
        """What the first term raises. `pairs` are the cosines within the in-group."""
        return pairs.mean()

    def pulled(self) -> tuple[str, ...]:
        """The same, as a term of `self_clustering`."""
        return "intra", self.roles()[0]

    def optimises(self, kind: str, *classes: str) -> bool:
        """Whether this loss pushes on a term of `self_clustering`, such as `("cross", a, b)`."""
        inside, opposed, _ = self.roles()
        if self.pull_weight and (kind, *classes) == self.pulled():
            return True
        if kind == "attn":
            return self.attention_weight > 0 and classes[0] in (inside, opposed)
        return self.infonce_weight > 0 and kind in ("intra", "cross") and inside in classes


class CacheAligned(Contrastive):
    """As `contrastive`, but the first term draws the in-group towards the cache instead of itself.

    That term is `-mean cos(h_G, the identity token's own hidden state)`, with the latter detached.
    """

    def pull(self, states: States, ours: Tensor, pairs: Tensor) -> Tensor:
        if states.identity is None:
            raise pk.InputError(
                "cache_aligned needs the hidden state of a soft token: a cache_swap with "
                "`kind: embedding` in this stage, and a `site` above the embedding table. With an "
                "encoder and a decoder, that site must lie in the encoder."
            )
        return F.cosine_similarity(states.hidden, states.identity.detach())[ours].mean()

    def pulled(self) -> tuple[str, ...]:
        return "align", self.roles()[0]
