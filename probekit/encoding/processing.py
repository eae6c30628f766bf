"""Pictures and sound as a model's input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from probekit.data.media import Media
from probekit.data.splits import name_of
from probekit.ground.errors import InputError

_INPUTS = "pixel_values", "input_features", "input_values"


def processed(processor: Any, values: Sequence[Any], inputs: object) -> Tensor:
    """A batch, through the model's own processor. `inputs` name the values in an error."""
    if processor is None:
        raise InputError(
            "This model has no processor to read pictures or sound. Give it `processor`."
        )
    sound = getattr(processor, "feature_extractor", processor)
    hears, parts = hasattr(sound, "sampling_rate"), []
    for index, value in enumerate(values):
        media = Media.of("audio" if hears else "image", value)
        if (media.kind == "audio") != hears:
            raise InputError(
                f"{name_of(inputs, index)} is an {media.kind} file, which this model cannot read."
            )
        if hears:
            samples, rate = media.samples(sound.sampling_rate), sound.sampling_rate
            if len(samples) > (most := getattr(sound, "n_samples", len(samples))):
                raise InputError(
                    f"{name_of(inputs, index)} lasts {len(samples) / rate:.1f} s, and the model hears "
                    f"{most / rate:g} s. Cut it into shorter clips."
                )
            read = sound(samples, sampling_rate=rate, return_tensors="pt")
        else:
            sight = getattr(processor, "image_processor", processor)
            read = sight(media.picture(), return_tensors="pt")
        parts.append(next(read[key] for key in _INPUTS if key in read))
    if len({part.shape for part in parts}) > 1:
        raise InputError(
            "The model's processor gives these inputs different sizes. Make them equal."
        )
    return torch.cat(parts)


def is_media(value: Any) -> bool:
    return isinstance(value, Media) or hasattr(value, "getbands")
