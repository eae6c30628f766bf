"""A site's tensor as an autoencoder saw it in training, when TransformerLens had processed the weights."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import probekit as pk
from probekit_features.autoencoders.locating import Located, find, on_trial, path_of, same_tensor
from probekit_features.autoencoders.settings import Settings, refusal

_CENTRED = (
    *("hook_resid_pre", "hook_resid_mid", "hook_resid_post", "hook_attn_out", "hook_mlp_out"),
    *("hook_embed", "hook_pos_embed", "hook_result", "hook_mlp_in", "hook_attn_in"),
    *("hook_q_input", "hook_k_input", "hook_v_input", "hook_attn_branch_in"),
)
"""What `center_writing_weights` changes: the stream, and all that is added to it."""
_WITH_VALUE_BIAS = "hook_z", "hook_v", "hook_result"
_IN_BLOCKS = *_CENTRED[:5], "attn.hook_z", "attn.hook_v"
_WITH_PATHS = "hook_embed", *(f"blocks.*.{name}" for name in _IN_BLOCKS)


@dataclass(frozen=True)
class View:
    site: str
    width: int | None
    head: int | None = None
    bias: Tensor | None = None
    """To take off first."""
    centred: bool = False
    epsilon: float | None = None
    """That of a norm, to divide by the root mean square as it does."""

    def read(self, x: Tensor, context: pk.Context) -> Tensor:
        """`[batch, position, width]`, in float32 or better."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.bias is not None:
            x = x - self.bias.to(x).view(x.shape[2:])
        if self.centred:
            x = x - x.mean(-1, keepdim=True)
        if self.epsilon is not None:
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon)
        flat = x.flatten(2) if context.has_positions else x
        if self.head is not None:
            flat = flat[..., self._columns(x, flat.shape[-1])]
        if self.width not in (None, flat.shape[-1]):
            raise pk.InputError(
                f'The autoencoder has a width of {self.width}, and "{self.site}" has '
                f"{flat.shape[-1]}."
            )
        return flat

    def add(self, x: Tensor, change: Tensor) -> Tensor:
        """`change` is shaped like what `read` gives."""
        if self.head is not None:
            total = x[0, 0].numel()
            columns = self._columns(x, total)
            change = F.pad(change, (columns.start, total - columns.stop))
        return x + change.to(x.device).reshape(x.shape)

    def _columns(self, x: Tensor, total: int) -> slice:
        assert self.head is not None and self.width is not None
        width = x.shape[-1] if x.ndim == 4 else self.width
        if total % width or not 0 <= self.head < total // width:
            raise pk.InputError(
                f'The autoencoder is of head {self.head}, which "{self.site}" lacks.'
            )
        return slice(self.head * width, (self.head + 1) * width)


def view_of(
    model: pk.Model, where: Located, settings: Settings, centre: bool | None, writes: bool = False
) -> View:
    """`writes`: the output of a transcoder."""
    width = settings.get("d_out", settings["d_in"]) if writes else settings["d_in"]
    head = settings.get("hook_head_index_out" if writes else "hook_head_index")
    if where.norm is not None:
        centres = _centres(model) if centre is None else centre
        return View(where.site, width, head, centred=centres, epsilon=_epsilon(where.norm))
    centring, folding = settings.get("center_writing_weights"), settings.get("fold_value_biases")
    name = _anatomical(model, where.site) if centring or folding else ""
    if centre is None:
        centre = bool(centring) and name.endswith(_CENTRED) and _centres(model)
    bias = None
    if folding and name.endswith(_WITH_VALUE_BIAS):
        bias = _value_bias(model, name, bool(settings.get("fold_ln")))
    return View(where.site, width, head, bias, centre)


def _anatomical(model: pk.Model, site: str) -> str:
    """TransformerLens's name for the tensor, if it has one."""
    if site.endswith((*_CENTRED, *_WITH_VALUE_BIAS)):
        return site
    names = [other.name for pattern in _WITH_PATHS for other in find(model, pattern)]
    return same_tensor(model, site, names) or ""


def _centres(model: pk.Model) -> bool:
    """Whether the model's norms take off the stream's mean. TransformerLens centres no other."""
    stream, branch = "blocks.0.hook_resid_pre", "blocks.0.hook_attn_out"
    if not find(model, stream) or not find(model, branch):
        raise pk.InputError(
            "It is unknown whether this model's norms centre the stream, as the autoencoder's "
            "`center_writing_weights` assumes. Give sae `centre: true` or `centre: false`."
        )
    zeros, ones = (on_trial(model, [branch], _filled(stream, value))[branch] for value in (0, 1))
    return torch.allclose(zeros, ones, rtol=1e-3, atol=1e-5)


def _value_bias(model: pk.Model, site: str, with_norm: bool) -> Tensor:
    """The site's value where each value is its bias alone: attention's weights sum to 1.

    Under `fold_ln` that bias includes what the norm's own bias becomes.
    """
    block = site.partition(".attn.")[0]
    silenced = f"{block}.hook_resid_pre"
    if not with_norm:
        values = find(model, f"{block}.attn.hook_v")
        if not values or next(values[0].module.parameters(), None) is None:
            raise refusal(
                "fold_value_biases",
                f"The autoencoder states `fold_value_biases`, and that bias of {block} is not found.",
            )
        silenced = path_of(model, values[0].module) + ":input"
    return on_trial(model, [site], _filled(silenced, 0))[site][0, 0]


def _filled(site: str, value: float) -> pk.Intervention:
    return pk.intervention(lambda x, _: torch.full_like(x, value), site=site)


def _epsilon(norm: nn.Module) -> float:
    stated = getattr(norm, "eps", None) or getattr(norm, "variance_epsilon", None)
    if stated is None:
        raise pk.InputError(
            f"The transcoder reads inside a {type(norm).__name__}, whose epsilon is unknown."
        )
    return float(stated)
