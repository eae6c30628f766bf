"""How many blocks and heads a model has."""

from typing import Any

_SETTINGS = {
    "blocks": ("num_hidden_layers", "n_layers", "num_decoder_layers", "decoder_layers"),
    "heads": ("num_attention_heads", "n_heads", "decoder_attention_heads"),
}
COUNTED = tuple(_SETTINGS)


def stated_counts(config: Any) -> dict[str, int]:
    """The `blocks` and `heads` that a configuration of transformers or TransformerLens states.

    A number that differs between layers, or between an encoder and a decoder, is left out.
    """
    if hasattr(config, "get_text_config"):
        config = config.get_text_config()
    counts = {}
    for word, settings in _SETTINGS.items():
        values = [getattr(config, setting, None) for setting in settings]
        stated = [value for value in values if value is not None]
        if stated and isinstance(stated[0], int) and all(n == stated[0] for n in stated):
            counts[word] = stated[0]
    return counts
