"""A checkpoint is one safetensors file, with the rest of the state as JSON.

The model's changed tensors go by their own names, and optimizer state by `<parameter>/<key>`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from probekit.ground.errors import StorageError
from probekit.ground.tensor_files import open_tensors, save_tensors
from probekit.stages.record import Record

FORMAT = 1


@dataclass
class Checkpoint:
    step: int
    record: Record
    """What was measured up to that step."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    optimizer: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By parameter."""
    tied: dict[str, str] = field(default_factory=dict)
    """Further names of tensors in `weights`."""
    learning: bool = True
    """Some parameter has had a gradient, or was frozen on purpose."""
    attributes: dict[str, Any] = field(default_factory=dict)
    """What else the model has changed in itself, such as a count of its steps."""
    as_saved: dict[str, Tensor] = field(default_factory=dict)
    """What `state_dict` gives in place of some `weights` under the last step's interventions. The
    file has these by their names, and the run's own beside them."""
    gradients: dict[str, int] = field(default_factory=dict)
    """See `Learning.gradients`."""

    def save(self, path: Path) -> None:
        state = {f"{n}/{key}": v for n, held in self.optimizer.items() for key, v in held.items()}
        own = {name: f"{name}/own" for name in self.as_saved}
        tensors = {own.get(name, name): x for name, x in self.weights.items()} | self.as_saved
        tensors |= {k: v for k, v in state.items() if isinstance(v, Tensor)}
        header = {
            "format": FORMAT,
            "step": self.step,
            "record": vars(self.record),
            "tied": self.tied,
            "own": own,
            "learning": self.learning,
            "gradients": self.gradients,
            "attributes": self.attributes,
            "numbers": {key: value for key, value in state.items() if key not in tensors},
            "devices": {key: tensors[key].device.type for key in state if key in tensors},
        }
        save_tensors(path, tensors, header)

    @classmethod
    def load(cls, path: Path, device: Any = "cpu") -> "Checkpoint":
        """Optimizer state goes to `device`, but for what was kept on the CPU, such as step counts."""
        try:
            with open_tensors(path) as file:
                header, state = file.header, dict(file.header["numbers"])
                loaded = cls(header["step"], Record(**header["record"]))
                loaded.learning, loaded.attributes = header["learning"], header["attributes"]
                loaded.gradients = header.get("gradients", {})
                for name in file.names:
                    if name in header["devices"]:
                        home = "cpu" if header["devices"][name] == "cpu" else device
                        state[name] = file.tensor(name).to(home, copy=True)
                    else:
                        loaded.weights[name] = file.tensor(name)
        except OSError as error:
            raise StorageError(f"Could not read {path}: {error}. Run the command again.") from error
        for name, own in header.get("own", {}).items():
            loaded.weights[name] = loaded.weights.pop(own)
        for name, value in state.items():
            parameter, _, key = name.rpartition("/")
            loaded.optimizer.setdefault(parameter, {})[key] = value
        return loaded


def stored_record(path: Path) -> Record | None:
    """The record in a checkpoint; None if the file is absent, damaged or another's."""
    try:
        with open_tensors(path) as file:
            return Record(**file.header["record"]) if file.is_intact(path.name) else None
    except (OSError, StorageError):
        return None
