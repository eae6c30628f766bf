"""What a model's configuration says of how it decodes.

Each field of a generation config is honoured, refused by name, or a preference that the recipe states
instead.
"""

import math
from dataclasses import dataclass
from typing import Any

from probekit.ground.errors import InputError

_HONOURED = """
    bos_token_id eos_token_id pad_token_id decoder_start_token_id forced_bos_token_id stop_strings
    suppress_tokens begin_suppress_tokens bad_words_ids
    forced_decoder_ids language task lang_to_id task_to_id is_multilingual no_timestamps_token_id
"""
_LENGTH = """
    max_length max_new_tokens min_length min_new_tokens max_time early_stopping length_penalty
    exponential_decay_length_penalty forced_eos_token_id
"""
_SEARCH = """
    do_sample temperature top_k top_p min_p top_h typical_p epsilon_cutoff eta_cutoff
    num_beams num_beam_groups diversity_penalty num_return_sequences penalty_alpha dola_layers
    repetition_penalty encoder_repetition_penalty presence_penalty frequency_penalty
    no_repeat_ngram_size encoder_no_repeat_ngram_size renormalize_logits remove_invalid_values
    guidance_scale token_healing watermarking_config
    condition_on_prev_tokens prompt_condition_type prev_sot_token_id max_initial_timestamp_index
    no_speech_threshold logprob_threshold compression_ratio_threshold
"""
_SPEED = """
    use_cache cache_implementation cache_config max_cache_len return_legacy_cache low_memory
    prefill_chunk_size compile_config disable_compile continuous_batching_config use_mtp
    is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight
    speculation_type prompt_lookup_num_tokens max_matching_ngram_size force_unique_generate_call
"""
_REPORTING = """
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    return_token_timestamps alignment_heads num_frames transformers_version
"""
_KNOWN = frozenset(f"{_HONOURED} {_LENGTH} {_SEARCH} {_SPEED} {_REPORTING}".split())


@dataclass(frozen=True)
class Limits:
    """What the model may not write."""

    banned: tuple[int, ...] = ()
    banned_first: tuple[int, ...] = ()
    """Only as the first new token."""
    stop: tuple[str, ...] = ()
    """Texts that end an output."""


@dataclass(frozen=True)
class LengthLimits:
    """The lengths past which a model computes in another way, which no short trial would show."""

    slots: float = math.inf
    """In a wider batch, padding on the left changes a row: its slots count as its positions."""
    switches: tuple[int, ...] = ()
    """A sequence that outgrows one of these has all its positions encoded anew."""
    complete: bool = False
    """Its family is known to have no others."""


def limits_of(config: Any) -> Limits:
    """`config` is a generation config, or None."""
    require_understood(config)
    words = getattr(config, "bad_words_ids", None) or ()
    if any(len(word) != 1 for word in words):
        raise refusal("bad_words_ids", "bans a sequence of several tokens")
    ends = listed(config, "eos_token_id")  # transformers never bans these as words
    banned = *listed(config, "suppress_tokens"), *(word[0] for word in words if word[0] not in ends)
    return Limits(banned, listed(config, "begin_suppress_tokens"), listed(config, "stop_strings"))


def start_token(config: Any, model_config: Any) -> int:
    """A decoder's first token. As in transformers, the BOS serves where none is named."""
    name = "decoder_start_token_id"
    found = listed(config, name) or listed(model_config, name) or listed(config, "bos_token_id")
    if len(found) != 1:
        raise InputError(f"The model's configuration must name one `{name}`.")
    return int(found[0])


def require_understood(config: Any) -> None:
    """transformers reads an absent field, None, False and an empty list alike."""
    for name, value in getattr(config, "__dict__", {}).items():
        unset = value is None or value is False or value in ([], {})
        if not unset and not name.startswith("_") and name not in _KNOWN:
            raise refusal(name, f"is {value!r:.60}")


def refusal(name: str, what: str) -> InputError:
    return InputError(
        f"`{name}` in the model's generation config {what}, which may change what the model writes, "
        "and probekit does not apply it. To go on without it, remove it from generation_config.json, "
        f"or in Python set `generation_config.{name} = None`."
    )


def listed(config: Any, name: str) -> tuple[Any, ...]:
    """A field that holds one value or several."""
    value = getattr(config, name, None)
    if value is None:
        return ()
    return (value,) if isinstance(value, int | str) else tuple(value)
