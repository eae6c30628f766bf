"""The adapter for TransformerLens models, whose hook points are ordinary modules."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from typing import Any

from torch import Tensor, nn

from probekit.adapters import generation
from probekit.adapters.adapter import Adapter
from probekit.adapters.anatomy import Anatomy
from probekit.adapters.convention import PlainConvention
from probekit.adapters.discovery.axes import TimeFirst
from probekit.adapters.discovery.trial import CallArguments
from probekit.adapters.shortcuts import Shortcuts
from probekit.adapters.taps import Output, Residual
from probekit.ground.changes import Undo
from probekit.ground.errors import InputError
from probekit.hooks.call import Call, Prefix
from probekit.hooks.tracking import Arguments, Finish
from probekit.internals import BRIDGED_PART, LOST_EDIT_WARNING
from probekit.tokens.feed import Feed
from probekit.tokens.sites import Layout, Site


class LensAdapter(Adapter):
    def __init__(self, root: Any) -> None:
        super().__init__(root)
        self.config = getattr(root, "cfg", None)
        self.anatomy, self.time_first = _LensAnatomy(self), TimeFirst()
        self._original: Any = getattr(root, "original_model", root)
        """The model inside a bridge."""
        self.causal = getattr(self.config, "attention_dir", "causal") == "causal"
        if hasattr(self._original, "can_generate"):
            self.causal = self._original.can_generate()

    @property
    def decoder_start(self) -> int | None:
        config = getattr(self._original, "config", None)
        if not getattr(config, "is_encoder_decoder", False):
            return None
        return generation.start_token(self.generation_config, config)

    @cached_property
    def last_state(self) -> str | None:
        name = "unembed.hook_in"
        return name if name in self.anatomy.stated else super().last_state

    def stream(self, path: str) -> str:
        inside = path.startswith("encoder") or ".cross_attn.k" in path or ".cross_attn.v" in path
        return "source" if inside and self.decoder_start is not None else "main"

    def named_parameters(self, remove_duplicate: bool) -> Iterator[tuple[str, nn.Parameter]]:
        """A bridge's parameters also answer to the names of its state dict: `blocks.0.mlp.in.weight`."""
        yield from super().named_parameters(remove_duplicate)
        if not remove_duplicate and self._original is not self.root:
            named = nn.Module.named_parameters(self.root, remove_duplicate=False)
            yield from ((name.replace(BRIDGED_PART, ""), p) for name, p in named)

    @property
    def context_length(self) -> int | None:
        return getattr(self.config, "n_ctx", None)

    def modules(self) -> Iterator[nn.Module]:
        return iter(dict.fromkeys(chain(self.root.modules(), self._original.modules())))

    @property
    def generation_config(self) -> Any:
        return getattr(self._original, "generation_config", None)

    def call(
        self, feed: Feed, inputs: Mapping[str, Any], cache: dict[str, Any] | None = None
    ) -> CallArguments:
        args, named = super().call(feed, inputs, cache)
        fills_cache = getattr(getattr(self._original, "config", None), "use_cache", False)
        return args, {"use_cache": False} | named if fills_cache else named


class _LensAnatomy(Anatomy):
    """The model names its own sites, and no others are looked for."""

    _model: Any

    @cached_property
    def _points(self) -> dict[str, nn.Module]:
        return dict(self._model.root.hook_dict)

    @property
    def stated(self) -> Collection[str]:
        return self._points.keys()

    def stated_site(self, name: str) -> Site:
        point, last = self._points[name], name.rpartition(".")[2]
        # A bridge's hook_resid_mid is only the second norm's input: what it returns never reaches
        # the skip connection.
        norm_input = self._points.get(name.replace("hook_resid_mid", "ln2.hook_in"))
        tap = Residual if last == "hook_resid_mid" and point is norm_input else Output
        heads = last in ("hook_q", "hook_k", "hook_v", "hook_z")
        pattern = last in ("hook_pattern", "hook_attn_scores")
        head_width = getattr(self._model.config, "d_head", None) if heads else None
        layout = Layout(self._model.stream(name), head_width, pattern)
        return Site(name, tap(point), layout, known=heads or pattern)

    def discovered(self, inner: bool) -> Mapping[str, Site]:
        return {}

    def shortcuts(self) -> Shortcuts:
        return Shortcuts()

    def unembed(self, hidden: Tensor) -> Tensor:
        if not hasattr(self._model.root, "ln_final"):
            return super().unembed(hidden)
        logits: Tensor = self._model.root.unembed(self._model.root.ln_final(hidden))
        cap = getattr(self._model.config, "output_logits_soft_cap", None) or 0
        return cap * (logits / cap).tanh() if cap > 0 else logits


class LensConvention(PlainConvention):
    def preparations(self, site: Site, edits: bool) -> Sequence[Callable[[], Undo]]:
        return [_fail_on_lost_edits] if site.pattern and edits else []

    def prepend(
        self, named: Arguments, prefix: Prefix, call: Call, stack: ExitStack
    ) -> tuple[Arguments, Finish]:
        if named.get("return_type", "logits") not in ("logits", None):
            raise InputError(
                f'`return_type="{named["return_type"]}"` would count the tokens of the prefix. '
                "Ask for the logits."
            )
        return super().prepend(named, prefix, call, stack)


def _fail_on_lost_edits() -> Undo:
    """Some bridges show a pattern only after it was used, and merely warn of a lost edit."""
    stack = ExitStack()
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("error", LOST_EDIT_WARNING)
    return stack.close
