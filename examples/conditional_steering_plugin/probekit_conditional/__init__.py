"""Conditional activation steering (Lee et al., arXiv 2409.05907): steer only some prompts."""

from typing import ClassVar, Literal

import torch
from torch import Tensor

import probekit as pk

FROM_THE_PROMPTS_END = (-1, "generated")


class ConditionalSteering(pk.Intervention):
    """Add `behavior` at `site`, from the prompt's last token on, if the prompt meets a condition.

    With h the prompt's mean at `condition_site`, and P the projection on `condition`, the condition
    is that cos(h, tanh(Ph)) is above `threshold`, or below it.
    """

    state_metrics = ("fired", "similarity")
    metric_scales: ClassVar = {"similarity": pk.Scale(-1, 1)}
    metric_definitions: ClassVar = {
        "fired": "1 where the prompt met the condition, so that the vector was added, and else 0.",
        "similarity": "How near the prompt is to the condition, as the cosine that is tested.",
    }

    condition_site: str
    """Where the prompt is read. It must come before `site`."""
    condition: pk.ArtifactSource
    threshold: float
    fires: Literal["above", "below"] = "above"
    site: str
    behavior: pk.ArtifactSource
    strength: float = 1

    def build(self, model: pk.Model, data: pk.Data, generator: torch.Generator) -> tuple:
        [read] = model.find_sites(self.condition_site)
        steered = [site.name for site in model.find_sites(self.site)]
        condition = self.condition.by_site(model, [read.name])[read.name].float()
        return condition / condition.norm(), self.behavior.by_site(model, steered)

    def attach(self, hooks: pk.Hooks) -> None:
        hooks.observe(self.condition_site, self.decide)
        hooks.edit(self.site, self.steer, FROM_THE_PROMPTS_END)

    def decide(self, x: Tensor, context: pk.Context) -> None:
        state, unit = context.state, context.built[0].to(x.device)
        prompt = context.where(context.chosen("prompt"), x, torch.zeros_like(x))
        # A prompt may come in several parts, and later steps of decoding hold none of it.
        state["total"] = state.get("total", 0) + prompt.float().sum(1)
        mean = state["total"] / context.prompt_lengths[:, None].to(x.device)
        projected = (mean @ unit)[:, None] * unit
        state["similarity"] = torch.cosine_similarity(mean, projected.tanh(), dim=1)
        above = state["similarity"] > self.threshold
        state["fired"] = above if self.fires == "above" else ~above

    def steer(self, x: Tensor, context: pk.Context) -> Tensor:
        behavior = context.built[1][context.site].to(x)
        fired = context.state["fired"].to(x.device)[:, None, None]
        return torch.where(fired, x + self.strength * behavior, x)
