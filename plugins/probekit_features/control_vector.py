"""A direction as a control vector for llama.cpp."""

import re
from os import PathLike
from pathlib import Path

from torch import Tensor

import probekit as pk


def save_control_vector(
    direction: "pk.Artifact | str | PathLike[str]", path: str | PathLike[str]
) -> None:
    """Write a `direction` artifact, or its file, as GGUF for llama.cpp's `--control-vector`.

    llama.cpp adds the tensor `direction.N` to the output of block N, and has none for block 0.
    Two directions that meet between the same blocks are summed, as `add` sums them.
    """
    try:
        import gguf
    except ImportError:
        raise pk.InputError(
            'That needs gguf. In the checkout, run: pip install ".[gguf]"'
        ) from None
    artifact = direction if isinstance(direction, pk.Artifact) else pk.Artifact.load(direction)
    layers: dict[int, Tensor] = {}
    for name, vector in artifact.items():
        site = str(artifact.about.get("site")) if name == "vector" else name
        if not (parts := re.fullmatch(r"blocks\.(\d+)\.hook_resid_(pre|post)", site)):
            raise pk.InputError(
                f'A control vector is added between blocks, and "{site}" is not there.'
            )
        block = int(parts[1]) - 1 if parts[2] == "pre" else int(parts[1])
        if block > 0:
            layers[block] = layers.get(block, 0) + vector.detach().float().cpu()
        else:
            pk.note(
                f'llama.cpp can add nothing before the end of block 1, so "{site}" is left out.'
            )
    if not layers:
        raise pk.InputError(
            "The direction lies before the end of block 1, where llama.cpp adds none."
        )
    writer = gguf.GGUFWriter(Path(path).expanduser(), "controlvector")
    writer.add_string("controlvector.model_hint", artifact.about.get("model_type") or "unknown")
    writer.add_uint32("controlvector.layer_count", len(layers))
    for block, values in sorted(layers.items()):
        writer.add_tensor(f"direction.{block}", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
