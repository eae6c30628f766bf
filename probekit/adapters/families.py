"""TransformerLens's site names on Hugging Face models, as tables. A new family is one more."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True, eq=False)
class Stack:
    """One list of blocks. Paths start at the base model, and a block's at the block."""

    blocks: str
    sites: Mapping[str, str]
    """Each name's path; after a colon may stand its tap (see `taps.TAPS`)."""
    tokenwise: tuple[str, ...]
    """Modules of a block that treat each token alone. The last two follow its attention pattern."""
    embed: str
    final_norm: str | None = None
    name: str = "blocks"
    stream: str = "main"
    skippable: bool = True
    """The blocks follow one another on a single tensor."""
    looks_ahead: bool = False
    """A token attends to those on its right."""
    parallel_if: str | None = None
    """The setting under which a block's branches run side by side, with no `hook_resid_mid`."""


_ENDS = {"hook_resid_pre": ":input", "hook_resid_post": ""}


def _pre_norm(attention: str, output: str, mlp_norm: str, mlp_output: str) -> dict[str, str]:
    """The sites of the usual block. `output` is a module of `attention`, and `mlp_output` of `mlp`."""
    return {
        **_ENDS,
        "attn.hook_pattern": f"{attention}:softmax",
        "attn.hook_z": f"{attention}.{output}:input",
        "hook_attn_out": attention,
        "hook_resid_mid": f"{mlp_norm}:residual",
        "mlp.hook_post": f"mlp.{mlp_output}:input",
        "hook_mlp_out": "mlp",
    }


_GPT2 = Stack(
    blocks="h",
    sites=_pre_norm("attn", "c_proj", "ln_2", "c_proj"),
    tokenwise=("attn.c_attn", "attn.c_proj", "mlp"),
    embed="wte",
    final_norm="ln_f",
)

_LLAMA = Stack(
    blocks="layers",
    sites=_pre_norm("self_attn", "o_proj", "post_attention_layernorm", "down_proj"),
    tokenwise=(*(f"self_attn.{part}_proj" for part in "qkvo"), "mlp"),
    embed="embed_tokens",
    final_norm="norm",
)

# From Gemma 2 on, each branch is normalised again before it is added to the stream.
_GEMMA2 = replace(
    _LLAMA,
    sites={
        **_LLAMA.sites,
        "hook_attn_out": "post_attention_layernorm",
        "hook_resid_mid": "pre_feedforward_layernorm:residual",
        "hook_mlp_out": "post_feedforward_layernorm",
    },
)

_NEOX = Stack(
    blocks="layers",
    sites=_pre_norm("attention", "dense", "post_attention_layernorm", "dense_4h_to_h"),
    tokenwise=("attention.query_key_value", "attention.dense", "mlp"),
    embed="embed_in",
    final_norm="final_layer_norm",
    parallel_if="use_parallel_residual",
)

_BERT = Stack(
    blocks="encoder.layer",
    sites={
        **_ENDS,
        "attn.hook_pattern": "attention.self:softmax",
        "attn.hook_z": "attention.output.dense:input",
        "hook_attn_out": "attention.output.dropout",
        "hook_resid_mid": "attention",
        "mlp.hook_post": "intermediate",
        "hook_mlp_out": "output.dropout",
    },
    tokenwise=(),  # every token attends to every other, so an edit soon changes them all
    embed="embeddings.word_embeddings",
    looks_ahead=True,
)

_T5_ENCODER = Stack(
    blocks="encoder.block",
    sites={
        **_ENDS,
        "attn.hook_pattern": "layer.0.SelfAttention:softmax",
        "attn.hook_z": "layer.0.SelfAttention.o:input",
        "hook_attn_out": "layer.0.SelfAttention",
        "hook_resid_mid": "layer.0",
        "mlp.hook_post": "layer.1.DenseReluDense.wo:input",
        "hook_mlp_out": "layer.1.DenseReluDense",
    },
    tokenwise=(*(f"layer.0.SelfAttention.{part}" for part in "qkvo"), "layer.1"),
    embed="encoder.embed_tokens",
    name="encoder_blocks",
    skippable=False,  # each block hands its position bias to the next
    stream="source",
    looks_ahead=True,
)

_T5_DECODER = Stack(
    blocks="decoder.block",
    sites={
        **_T5_ENCODER.sites,
        "self_attn.hook_pattern": "layer.0.SelfAttention:softmax",
        "self_attn.hook_z": "layer.0.SelfAttention.o:input",
        "cross_attn.hook_pattern": "layer.1.EncDecAttention:softmax",
        "cross_attn.hook_z": "layer.1.EncDecAttention.o:input",
        "hook_cross_attn_out": "layer.1.EncDecAttention",
        "hook_resid_mid2": "layer.1",
        "mlp.hook_post": "layer.2.DenseReluDense.wo:input",
        "hook_mlp_out": "layer.2.DenseReluDense",
    },
    tokenwise=(*_T5_ENCODER.tokenwise[:4], "layer.2"),
    embed="decoder.embed_tokens",
    name="decoder_blocks",
    skippable=False,
)

FAMILIES: Mapping[str, tuple[Stack, ...]] = {
    "gpt2": (_GPT2,),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma"), (_LLAMA,)),
    **dict.fromkeys(("gemma2", "gemma3_text"), (_GEMMA2,)),
    "gpt_neox": (_NEOX,),
    "bert": (_BERT,),
    "t5": (_T5_ENCODER, _T5_DECODER),
}
"""By the `model_type` of the model's configuration."""

CROSS_KEYS = re.compile(r"(EncDecAttention|encoder_attn|crossattention)\.[kv](_proj)?$")
"""The paths of the modules of a decoder that compute keys and values of the encoder's tokens."""
