import gc
import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch

import browsers


def pytest_collection_finish():
    """The libraries' millions of objects would be walked again at every full collection."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def own_cache_and_one_thread(tmp_path_factory):
    os.environ["PROBEKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def no_module_outlives_its_folder(request):
    """One that stayed imported would stand in for a later test's module of its name, and switch off
    the reuse of work for any code that names it."""
    folder = request.getfixturevalue("tmp_path") if "tmp_path" in request.fixturenames else None
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
        if folder and str(folder) in str(spec):
            del sys.modules[name]


@pytest.fixture(scope="session")
def outside_data():
    """The folder of data that is not part of this repository."""
    if not os.environ.get("PROBEKIT_TEST_DATA"):
        pytest.skip("PROBEKIT_TEST_DATA is unset, so there is no outside data")
    return Path(os.environ["PROBEKIT_TEST_DATA"])


@pytest.fixture
def browse():
    """`with browse(file) as page`: the file in Chromium. It may log no error and fetch nothing."""

    @contextmanager
    def opened(file):
        with browsers.chromium() as (page, faults):
            page.goto(Path(file).resolve().as_uri())
            yield page
        assert faults == []

    return opened


@pytest.fixture(scope="session")
def firefox(tmp_path_factory):
    """It takes seconds to start, so the tests share one."""
    with browsers.firefox(tmp_path_factory.mktemp("firefox")) as driver:
        yield driver


@pytest.fixture(params=["chromium", "firefox"])
def visit(request):
    """`with visit(file) as tab`: the file in a `browsers.Tab`, which may log no error. The test runs
    once in each browser."""

    @contextmanager
    def opened(file):
        with ExitStack() as stack:
            if request.param == "firefox":
                tab = browsers.FirefoxTab(request.getfixturevalue("firefox"))
            else:
                tab = browsers.ChromiumTab(*stack.enter_context(browsers.chromium()))
            tab.open(Path(file).resolve().as_uri())
            yield tab
            assert tab.errors() == []

    return opened


@pytest.fixture
def probekit(tmp_path, monkeypatch):
    """`probekit("run", ...)`: the command in this process, in an empty folder."""
    from click.testing import CliRunner

    from probekit.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    return lambda *words: CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def events(tmp_path, monkeypatch):
    """`events()`: what `small.Watch` has measured since it was last asked. The cache starts empty."""
    log = tmp_path / "log"
    monkeypatch.setenv("SMALL_LOG", str(log))
    monkeypatch.setenv("PROBEKIT_CACHE", str(tmp_path / "cache"))

    def taken():
        lines = log.read_text().splitlines() if log.exists() else []
        log.write_text("")
        return lines

    return taken
