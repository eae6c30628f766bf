"""Real installs with pip, outside the checkout."""

import os
import shutil
import site
import subprocess
import sys

import pytest

import probekit as pk
from places import ROOT

pytestmark = pytest.mark.slow
SMALL = ["--set", "seeds=[0]", "--set", "model.rows=512", "--set", "data.train_tokens=4096"]


def call(*words, cwd=None, status=0):
    ended = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended.stdout + ended.stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the files as they are now, committed or not."""
    copy = tmp_path_factory.mktemp("source")
    for name in call(
        "git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    call("git", "init", cwd=copy)
    call("git", "add", ".", cwd=copy)
    call(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-m",
        "Copy",
        cwd=copy,
    )
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_into_an_empty_environment_runs_a_shipped_recipe(repository, tmp_path, source):
    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        call(
            sys.executable, "-m", "build", "--outdir", tmp_path / "dist", repository
        )  # by way of the sdist
        [target] = (tmp_path / "dist").glob("*.whl")
    call(sys.executable, "-m", "venv", tmp_path / "env")
    scripts = tmp_path / "env" / "bin"
    try:
        call(scripts / "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", target)
        assert call(scripts / "probekit", "--version") == f"probekit {pk.__version__}\n"
        call(scripts / "probekit", "run", "mask_low", "--out", "out", *SMALL, cwd=tmp_path)
        assert "cells" in call(
            scripts / "probekit", "check", "ioi_patching", cwd=tmp_path
        )  # needs its data
        call(scripts / "probekit", "new", "plugin", "mine", cwd=tmp_path)
        assert len(list((tmp_path / "env").glob("lib/*/site-packages/probekit*/py.typed"))) == 8
    finally:
        shutil.rmtree(tmp_path / "env")
    assert set(pk.load(tmp_path / "out").cells["status"]) == {"ok"}
    assert "<svg" in (tmp_path / "out" / "report.html").read_text()


@pytest.fixture
def python(tmp_path):
    """An environment to install plugins into, which sees this one's packages."""
    call(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r}){os.linesep}"
    )
    return lambda *words: call(tmp_path / "env" / "bin" / "python", "-m", *words, cwd=tmp_path)


def test_a_new_plugin_installs_and_passes_its_own_test(python):
    python("probekit", "new", "plugin", "soft_clamp")
    python("pip", "install", "-e", "./soft_clamp[test]")
    assert "1 passed" in python("pytest", "soft_clamp")
    assert "from probekit-soft-clamp" in python("probekit", "plugins", "soft_clamp")


def test_the_example_of_conditional_steering_installs_and_works_from_a_recipe(python, tmp_path):
    example = shutil.copytree(ROOT / "examples/conditional_steering_plugin", tmp_path / "example")
    python("pip", "install", example)
    assert "1 passed" in python("pytest", example / "tests")
    python("probekit", "run", example / "weather.yaml", "--out", "out")
    fired = pk.load(tmp_path / "out").rows("fired").groupby(["threshold", "topic"])["value"].mean()
    assert fired.to_dict() == {
        (0.016, "weather"): 1,
        (0.016, "money"): 0,
        (1, "weather"): 0,
        (1, "money"): 0,
    }


def test_the_example_package_installs_and_works_from_a_recipe(python, tmp_path):
    example = shutil.copytree(ROOT / "examples" / "topk_plugin", tmp_path / "example")
    python("pip", "install", example)
    assert "1 passed" in python("pytest", example / "tests")
    python("probekit", "run", example / "sparsity.yaml", "--out", "out")
    shares = pk.load(tmp_path / "out").rows("active_share").groupby("k")["value"].mean()
    assert shares.to_dict() == pytest.approx({k: k / 3072 for k in (12, 48, 192, 768)})


def test_the_example_of_a_trained_edit_installs_and_works_from_a_recipe(python, tmp_path):
    example = shutil.copytree(ROOT / "examples" / "loreft_plugin", tmp_path / "example")
    python("pip", "install", example)
    assert "2 passed" in python("pytest", example / "tests")
    python("probekit", "run", example / "opposites.yaml", "--out", "out")
    result = pk.load(tmp_path / "out")
    losses = result.rows("loss", stage="read").groupby("strength")["value"].mean()
    assert max(losses[0.5], losses[1]) < losses[0] - 2
    assert len(result.run["artifacts"]) == 1  # it was trained once
