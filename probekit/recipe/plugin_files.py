"""A recipe's own `plugins` files. They are loaded only when the user trusts the recipe's code."""

import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from probekit.digests import digest
from probekit.errors import InputError, cause
from probekit.options import Component


@dataclass(frozen=True)
class PluginFile:
    """It holds its source, so that a worker on any machine runs the same code."""

    path: str
    source: bytes

    @classmethod
    def read(cls, path: Path) -> "PluginFile":
        if not path.is_file():
            raise InputError(f"There is no plugin file {path}.")
        return cls(str(path), path.read_bytes())

    def load(self) -> list[type[Component]]:
        """The plugin classes that it defines. An edited file becomes a new module."""
        name = f"probekit_file_{digest(self.source.hex())}"
        if name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            vars(module).update(__file__=self.path, __source_digest__=name)
            try:
                exec(compile(self.source, self.path, "exec"), vars(module))
            except Exception as error:  # whatever the user's code raises
                del sys.modules[name]
                raise InputError(
                    f"The plugin file {self.path} is broken. {cause(error)}"
                ) from error
        classes = (each for each in vars(sys.modules[name]).values() if inspect.isclass(each))
        return [cls for cls in classes if issubclass(cls, Component) and cls.__module__ == name]
