"""Joining a Ray cluster, or starting one that talks to nothing beyond this machine."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from probekit.ground.errors import InputError
from probekit.internals import NODE_ADDRESS
from probekit.loading.devices import allotted_gpus

_TOKEN = secrets.token_hex(32)  # Ray reads its token once in a process


def private_environment(home: Path) -> dict[str, str]:
    """Variables under which Ray's processes stay on loopback, share a token and report nothing.

    Even with usage reporting off, a head node asks the cloud providers' metadata addresses where it
    runs, unless it finds a cluster configuration in its home folder. So it gets a home with one.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@contextmanager
def connected(address: str) -> Iterator[Any]:
    """Ray itself. A session that the user has opened is used, and left open."""
    if find_spec("ray") is None:
        raise InputError('--ray needs Ray. In the checkout, run: pip install ".[ray]"')
    with ExitStack() as stack:
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        variables = {"RAY_USAGE_STATS_ENABLED": "0"}
        if address == "local":
            home = stack.enter_context(tempfile.TemporaryDirectory(prefix="probekit-"))
            variables = private_environment(Path(home))
            options |= {
                "include_dashboard": False,
                NODE_ADDRESS: "127.0.0.1",
                "runtime_env": {"env_vars": {"HOME": str(Path.home())}},
            }
            if gpus := allotted_gpus(torch.cuda.device_count()):
                variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        stack.enter_context(_environment(variables))
        import ray

        if not ray.is_initialized():
            try:
                ray.init(address, **options)
            except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
                raise InputError(f'Could not join a Ray cluster at "{address}": {error}') from error
            stack.callback(ray.shutdown)
        yield ray


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Afterwards the whole environment is as it was, since Ray sets variables of its own."""
    before = dict(os.environ)
    try:
        os.environ.update(variables)
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
