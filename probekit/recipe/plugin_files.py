"""A recipe's own `plugins` files. They are loaded only when the user trusts the recipe's code."""

import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from probekit.ground.digests import digest, digest_bytes
from probekit.ground.errors import InputError, cause
from probekit.ground.options import Component
from probekit.usercode.importing import OwnCode
from probekit.usercode.reach import modules_in
from probekit.usercode.snapshot import current


@dataclass(frozen=True)
class PluginFile:
    path: Path

    def load(self) -> list[type[Component]]:
        """The plugin classes that it defines. Each run executes it anew, from its snapshot."""
        snapshot = current()
        if str(self.path) not in snapshot.files and not self.path.is_file():
            raise InputError(f"There is no plugin file {self.path}.")
        text = snapshot.read(self.path)
        name = f"probekit_file_{digest(digest_bytes(text), self.path.name)}"
        if getattr(sys.modules.get(name), "__snapshot__", None) != (snapshot.id, self.path):
            code = OwnCode((), modules_in(text), self.path.parent, text=text)
            module = sys.modules[name] = ModuleType(name)
            vars(module).update(__file__=str(self.path), __own_code__=code)
            try:
                with code.running():
                    exec(compile(text, self.path, "exec"), vars(module))
            except Exception as error:  # whatever the user's code raises
                del sys.modules[name]
                raise InputError(
                    f"The plugin file {self.path} is broken. {cause(error)}"
                ) from error
            vars(module)["__snapshot__"] = snapshot.id, self.path
        classes = filter(inspect.isclass, vars(sys.modules[name]).values())
        return [cls for cls in classes if issubclass(cls, Component) and cls.__module__ == name]


def own_code(module: str) -> OwnCode | None:
    """What a plugin file's module imports; None for any other module. Its name stands for its code."""
    return getattr(sys.modules[module], "__own_code__", None)
