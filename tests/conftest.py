import gc
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch


def pytest_collection_finish():
    """The libraries' millions of objects would be walked again at every full collection."""
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def own_cache_and_one_thread(tmp_path_factory):
    os.environ["PROBEKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def outside_data():
    """The folder of data that is not part of this repository."""
    if not os.environ.get("PROBEKIT_TEST_DATA"):
        pytest.skip("PROBEKIT_TEST_DATA is unset, so there is no outside data")
    return Path(os.environ["PROBEKIT_TEST_DATA"])


@pytest.fixture
def browse():
    """`with browse(file) as page`: the file in Chromium. It may log no error and fetch nothing."""
    from playwright.sync_api import sync_playwright

    @contextmanager
    def opened(file):
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        with sync_playwright() as driver:
            browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            faults = []
            page.on("pageerror", lambda error: faults.append(str(error)))
            page.on(
                "console", lambda message: message.type == "error" and faults.append(message.text)
            )
            page.on("request", lambda sent: sent.url.startswith("http") and faults.append(sent.url))
            page.goto(Path(file).resolve().as_uri())
            yield page
            browser.close()
        assert faults == []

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
