"""A tiny random model of the same architecture, for what can be learnt without the weights."""

import copy
from typing import Any

import torch
from torch import nn

from probekit.ground.errors import ProbekitError

_WIDTH, _HEADS, _HEAD_WIDTH, _TOKENS, _MOST_PARAMETERS = 64, 4, 16, 128, 30_000_000
_SIZES = {  # the most that a configuration's value of one of these names keeps
    "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim dim lru_width "
    "word_embed_proj_dim attention_hidden_size input_embedding_size output_embedding_size "
    "d_embed mamba_d_ssm": _WIDTH,
    "intermediate_size ffn_dim n_inner d_ff d_inner dff decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size dim_ff hidden_dim "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size feed_forward_size "
    "moe_shared_expert_intermediate_size dense_intermediate_size": 48,
    "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads "
    "linear_num_key_heads linear_num_value_heads index_n_heads swa_num_attention_heads "
    "mamba_n_heads mamba_num_heads": _HEADS,
    "head_dim d_kv d_head dim_head kv_channels v_head_dim attention_head_size mamba_d_head "
    "linear_key_head_dim linear_value_head_dim global_head_dim swa_head_dim index_head_dim "
    "state_size mamba_d_state ssm_state_size hidden_size_per_layer_input mamba_head_dim "
    "kv_lora_rank q_lora_rank chunk_size mamba_chunk_size": _HEAD_WIDTH,
    "qk_rope_head_dim qk_nope_head_dim rotary_dim": _HEAD_WIDTH // 2,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts": 2,
    "n_group topk_group n_groups mamba_n_groups expand mamba_expand": 1,
    "vocab_size vocab_size_per_layer_input": _TOKENS,
}
_SMALL = {name: size for names, size in _SIZES.items() for name in names.split()}
_NEEDED = ("head_dim", "num_key_value_heads")  # some classes do not work these out when unset
_DEPTHS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    *("decoder_layers", "encoder_layers", "num_decoder_layers"),
)


def shrunken(cls: type, config: Any, layers: int | None = None) -> nn.Module:
    """It keeps the number of layers, unless `layers` is given. Whatever the class raises at a
    configuration that it cannot take so small is passed on."""
    small = _shrunk(config, layers)
    with torch.device("meta"):
        size = sum(parameter.numel() for parameter in cls(copy.deepcopy(small)).parameters())
    if size > _MOST_PARAMETERS:
        raise ProbekitError(f"A shrunken {cls.__name__} still has {size:,} parameters.")
    with torch.device("cpu"):
        module: nn.Module = cls(small)
    return module.float().eval()


def _shrunk(config: Any, layers: int | None) -> Any:
    config = copy.deepcopy(config)
    values = vars(config)
    heads = next((values[n] for n in ("num_attention_heads", "n_heads") if n in values), None)
    depth = next((values[name] for name in _DEPTHS if type(values.get(name)) is int), None)
    for name, value in list(values.items()):
        if hasattr(value, "model_type"):
            values[name] = _shrunk(value, layers)
        elif name in _SMALL and type(value) is int:
            values[name] = min(value, _SMALL[name])
        elif name in _NEEDED and value is None:
            values[name] = _SMALL.get(name, _HEADS)
        elif name.endswith(("key_value_heads", "kv_heads", "kv_n_heads")) and type(value) is int:
            values[name] = _HEADS if value == heads else min(value, _HEADS // 2)
        elif name.endswith(("_token_id", "_index")) and type(value) is int and value >= _TOKENS:
            values[name] = 1 if name.startswith("pad") else 2
        elif name.endswith("_token_id") and isinstance(value, list):
            values[name] = [2]
        elif layers and name in _DEPTHS and type(value) is int:
            values[name] = min(value, layers)
        elif layers and depth and isinstance(value, list | tuple) and len(value) == depth:
            values[name] = value[:layers]
    if "qk_head_dim" in values:
        values["qk_head_dim"] = config.qk_rope_head_dim + config.qk_nope_head_dim
    if "qk_rope_head_dim" in values and "head_dim" in values:
        values["head_dim"] = config.qk_rope_head_dim
    return config
