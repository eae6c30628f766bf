"""The variables under which a local Ray cluster starts, with a module of our own in Ray's place."""

import os
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import pytest

from probekit.execution.ray_session import connected


def test_ray_starts_under_private_variables_and_leaves_the_environment_as_it_was(monkeypatch):
    seen = {}

    def init(address, **options):
        seen.update(os.environ, address=options["_node_ip_address"])
        assert Path(os.environ["HOME"], "ray_bootstrap_config.yaml").exists()
        os.environ["SET_BY_RAY"] = "1"

    ray = module_from_spec(ModuleSpec("ray", None))
    vars(ray).update(init=init, is_initialized=lambda: False, shutdown=lambda: None)
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    before = dict(os.environ)
    with pytest.raises(KeyboardInterrupt), connected("local"):
        raise KeyboardInterrupt
    assert (seen["address"], seen["RAY_AUTH_MODE"]) == ("127.0.0.1", "token")
    assert seen["RAY_USAGE_STATS_ENABLED"] == seen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert dict(os.environ) == before
