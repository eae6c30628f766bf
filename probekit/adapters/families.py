"""TransformerLens's site names on Hugging Face models, as tables. A new family is one more."""

from collections.abc import Mapping
from dataclasses import replace

from probekit.adapters.anatomy import Stack

_ENDS = {"hook_resid_pre": ":input", "hook_resid_post": ""}

_GPT2 = Stack(
    blocks="h",
    sites={
        **_ENDS,
        "attn.hook_pattern": "attn:softmax",
        "attn.hook_z": "attn.c_proj:input",
        "hook_attn_out": "attn",
        "hook_resid_mid": "ln_2:residual",
        "mlp.hook_post": "mlp.c_proj:input",
        "hook_mlp_out": "mlp",
    },
    tokenwise=("attn.c_attn", "attn.c_proj", "mlp"),
    embed="wte",
    final_norm="ln_f",
)

_LLAMA = Stack(
    blocks="layers",
    sites={
        **_ENDS,
        "attn.hook_pattern": "self_attn:softmax",
        "attn.hook_z": "self_attn.o_proj:input",
        "hook_attn_out": "self_attn",
        "hook_resid_mid": "post_attention_layernorm:residual",
        "mlp.hook_post": "mlp.down_proj:input",
        "hook_mlp_out": "mlp",
    },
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
    sites={
        **_ENDS,
        "attn.hook_pattern": "attention:softmax",
        "attn.hook_z": "attention.dense:input",
        "hook_attn_out": "attention",
        "hook_resid_mid": "post_attention_layernorm:residual",
        "mlp.hook_post": "mlp.dense_4h_to_h:input",
        "hook_mlp_out": "mlp",
    },
    tokenwise=("attention.query_key_value", "attention.dense", "mlp"),
    embed="embed_in",
    final_norm="final_layer_norm",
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
