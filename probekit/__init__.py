"""Controlled experiments on PyTorch models: change one thing, hold the rest, and measure.

`__init__.pyi` lists the public names. Each is imported when it is first used, so that
`import probekit` does not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
