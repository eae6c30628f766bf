"""The adapter for TransformerLens models, whose hook points are ordinary modules."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from torch import Tensor, nn

from probekit.hooks.sites import Side, Site
from probekit.models.adapter import Adapter


class LensAdapter(Adapter):
    def __init__(self, root: Any) -> None:
        super().__init__(root)
        self.model, self.config = root, getattr(root, "cfg", None)

    @cached_property
    def _points(self) -> dict[str, nn.Module]:
        return dict(self.model.hook_dict)

    @property
    def context_length(self) -> int | None:
        return getattr(self.config, "n_ctx", None)

    def modules(self) -> Iterator[nn.Module]:
        original = getattr(self.model, "original_model", self.root)
        return iter(dict.fromkeys(chain(self.root.modules(), original.modules())))

    def site_names(self) -> Sequence[str]:
        return self._points.keys()  # type: ignore[return-value]

    def site(self, name: str) -> Site:
        point, last = self._points[name], name.rpartition(".")[2]
        # A bridge's hook_resid_mid is only the second norm's input: what it returns never reaches
        # the skip connection.
        norm_input = self._points.get(name.replace("hook_resid_mid", "ln2.hook_in"))
        side: Side = "residual" if last == "hook_resid_mid" and point is norm_input else "output"
        heads = last in ("hook_q", "hook_k", "hook_v", "hook_z")
        return Site(
            name,
            point,
            side,
            head_width=getattr(self.config, "d_head", None) if heads else None,
            pattern=last in ("hook_pattern", "hook_attn_scores"),
            known=heads or last in ("hook_pattern", "hook_attn_scores"),
        )

    def unembed(self, hidden: Tensor) -> Tensor:
        if not hasattr(self.model, "ln_final"):
            return super().unembed(hidden)
        logits: Tensor = self.model.unembed(self.model.ln_final(hidden))
        cap = getattr(self.config, "output_logits_soft_cap", None) or 0
        return cap * (logits / cap).tanh() if cap > 0 else logits
