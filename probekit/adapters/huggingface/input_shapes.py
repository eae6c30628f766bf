"""The shape of the picture or sound that a Hugging Face model reads."""

from typing import Any


def media_shape(model: Any) -> tuple[int, ...] | None:
    """Of one input. None for a model that reads tokens."""
    config, reads = model.config, model.main_input_name
    if reads == "pixel_values":
        config = getattr(config, "encoder", config)
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        return getattr(config, "num_channels", 3), *sides
    if reads == "input_features" and hasattr(config, "max_source_positions"):
        return getattr(config, "num_mel_bins", 80), 2 * config.max_source_positions
    return (8000,) if reads == "input_values" else None
