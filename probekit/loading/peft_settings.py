"""Which of PEFT's methods and settings probekit can run. All others are refused by name."""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from torch import nn

from probekit.ground.errors import InputError

# Each changes what a layer computes from one token, or puts fixed tokens before every input.
_METHODS = """
    ADALORA ADAMSS BEFT BOFT C3A CARTRIDGE CPT DEFT DELORA FOURIERFT FROD GLORA GRALORA HIRA HRA IA3
    LILY LN_TUNING LOHA LOKR LORA MISS OFT OSF PACA PEANUT PREFIX_TUNING PROMPT_TUNING PSOFT PVERA
    P_TUNING RANDLORA ROAD SHIRA SUPERTUNING TINYLORA TRAINABLE_TOKENS UNILORA VBLORA VERA WAVEFT
"""
# PEFT applies these by itself, or `peft_folders.py` does. None changes how the model is called.
_FOLLOWED = """
    ab_svd_init act_fn alpha alpha_pattern apply_GS asa_importance_beta asa_schedule_exponent
    asa_target_subspaces asa_uncertainty_beta astra_config auto_mapping base_model_name_or_path
    beta1 beta2 bias block_share block_size block_size_pattern boft_block_num boft_block_size
    boft_dropout boft_n_butterfly_factor cayley_neumann_eps coft config_A_B config_C config_D_E
    corda_config cpt_mask cpt_token_ids cpt_tokens_type_mask d_initial decompose_both
    decompose_factor decomposition_method deft_dropout delora_lambda deltaT depth effective_rank
    encoder_dropout encoder_hidden_size encoder_num_layers encoder_reparameterization_type
    ensure_weight_tying eps eva_config exclude_modules fan_in_fan_out feedforward_modules
    final_warmup frod_dropout generator_seed gralora_dropout gralora_k group_size hira_dropout
    hybrid_r inference_mode init_ia3_weights init_logits_std init_lora_weights init_r init_scale
    init_theta_d_bound init_v_bound init_vector_bank_bound init_warmup init_weights kasa_config
    lambda_pattern layer_replication layers_pattern layers_to_transform loftq_config lora_alpha
    lora_bias lora_dropout lora_ga_config mask_interval mask_type megatron_core mini_r miss_dropout
    module_dropout modules_to_save monteclora_config n_frequency n_frequency_pattern num_B
    num_attention_heads num_cayley_neumann_terms num_frozen_tokens num_layers num_subspaces
    num_transformer_submodules num_vectors num_virtual_tokens oft_block_size opt_loss_decay_factor
    opt_projection_epsilon opt_projection_format_epsilon opt_weighted_loss_type orth_reg_weight
    paca_alpha paca_indices_pattern para peft_type peft_version prefix_projection progressbar
    proj_seed projection_prng_key projection_seed prompt_tuning_init prompt_tuning_init_text
    proportional_parameters psoft_alpha psoft_dropout psoft_mag_a psoft_mag_b psoft_orth psoft_svd
    psoft_svd_lowrank_niter pvera_dropout qalora_group_size r randlora_alpha randlora_dropout
    random_loc_seed random_seed rank_dropout rank_dropout_scale rank_pattern regularization_alpha
    revision runtime_config runtime_offload_base_weight save_indices save_only_topk_weights
    save_precomputed_indices save_projection scaling select_top sparse sparse_rate sparsity stride_A
    subspace_rank svd_threshold target_modules target_parameters target_r target_svd_config
    task_type tfinal theta_d_length tinit tinylora_dropout token_dim token_indices tokenizer_kwargs
    tokenizer_name_or_path topk total_step trainable_token_indices u unilora_dropout use_asa
    use_bdlora use_cayley_neumann use_dora use_dynamic_rank use_effective_conv2d use_idwt use_qalora
    use_rslora variant vblora_dropout vector_length velora_config vera_dropout very_sparse
    wavelet_family weight_tying
"""
_REASONS = {
    "alora_invocation_tokens": "later tokens decide where it acts, which a cache cannot follow",
    "arrow_config": "it routes tokens among other adapters",
    "megatron_config": "its layers are Megatron's",
    "sample_at_inference": "it gives another output at each call",
}
# These starts leave the base weights alone, or change them in the same way at each loading.
_REPEATABLE = "gaussian", "eva", "orthogonal", "mica", "nora", "olora", "pissa", "loftq"


def check_adapters(root: nn.Module) -> None:
    """PEFT and transformers both keep the configurations of a model's adapters in `peft_config`."""
    for module in root.modules():
        # Not by `hasattr`: a wrapper would pass the question on to the module inside it.
        has_configs = "peft_config" in vars(module) or hasattr(type(module), "peft_config")
        if has_configs and isinstance(configs := getattr(module, "peft_config", None), Mapping):
            for name, config in configs.items():
                check_settings(config, name)


def check_settings(config: Any, name: str) -> None:
    method = getattr(config.peft_type, "value", config.peft_type)
    if method not in _METHODS.split():
        raise InputError(
            f'The adapter "{name}" has the `peft_type` {method}, which probekit cannot run. It '
            "takes methods that change the weights of layers, such as LoRA, and prompt tuning."
        )
    if config.is_prompt_learning and config.task_type != "CAUSAL_LM":
        raise InputError(
            f'The adapter "{name}" is {method} with a `task_type` other than CAUSAL_LM. probekit '
            "runs learnt prompts only on causal language models."
        )
    followed = _FOLLOWED.split()
    for field in fields(config):
        if field.name in followed:
            continue
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if getattr(config, field.name) != default:
            reason = _REASONS.get(field.name, "it does not know what that changes")
            raise InputError(
                f'probekit cannot run the adapter "{name}", which sets `{field.name}`: {reason}. '
                "Use an adapter without that setting."
            )


def check_saved(config: Any, saved: Mapping[str, Any], name: str) -> None:
    """Refuse a file that PEFT would load as another model than the one that was trained."""
    check_settings(config, name)
    read = {field.name for field in fields(config)}
    for key, value in saved.items():
        if key not in read and value:
            raise InputError(
                f'The adapter "{name}" sets `{key}`, which the installed PEFT would ignore. '
                "Upgrade PEFT, or remove that key from adapter_config.json if it changes nothing."
            )
    start = getattr(config, "init_lora_weights", True)
    if start not in (True, False, *_REPEATABLE):
        raise InputError(
            f'The adapter "{name}" has `init_lora_weights: {start}`, so it was trained on changed '
            "base weights, which loading may not bring back. Save it as a plain LoRA, with PEFT's "
            "`path_initial_model_for_weight_conversion`, or load it yourself and use `pk.wrap`."
        )
