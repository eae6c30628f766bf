"""A result folder on a file system whose `flock` fails."""

import errno
import fcntl
import os

import pytest

import probekit as pk
from probekit.ground.errors import StorageError
from probekit.results import lock


def without_flock(monkeypatch, code=errno.ENOLCK):
    def flock(*arguments):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 1.0)


def run(out, meanwhile=lambda: None, value=1):
    def probe(cell):
        meanwhile()
        yield {"metric": "m", "value": value}

    return pk.run({"stages": {"s": {"probes": [probe]}}, "analyses": []}, out, replace=True)


@pytest.mark.slow
@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_it_holds_one_run_after_another(tmp_path, monkeypatch, code):
    run(tmp_path)
    without_flock(monkeypatch, code)
    for value in (2, 3):
        run(tmp_path, value=value)
        assert pk.load(tmp_path).metrics["value"].item() == value


@pytest.mark.parametrize("second_has_flock", [False, True])
def test_a_second_run_is_refused(tmp_path, monkeypatch, second_has_flock):
    flock = fcntl.flock
    without_flock(monkeypatch)
    with lock.locked(tmp_path):
        if second_has_flock:
            monkeypatch.setattr(fcntl, "flock", flock)
        with pytest.raises(pk.InputError, match="Another run"):
            run(tmp_path)


@pytest.mark.slow
def test_the_lease_of_a_run_that_died_on_another_machine_runs_out(tmp_path, monkeypatch):
    without_flock(monkeypatch)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr("socket.gethostname", lambda: "elsewhere")
        with lock.locked(tmp_path):
            left = (tmp_path / ".lease").read_text()
    assert "elsewhere" in left
    (tmp_path / ".lease").write_text(left)
    assert run(tmp_path).metrics["value"].item() == 1


def test_a_run_that_has_lost_its_lease_leaves_the_others_result(tmp_path, monkeypatch):
    def overtaken():
        (tmp_path / ".lease").unlink()
        run(tmp_path, value=2)

    without_flock(monkeypatch)
    with pytest.raises(StorageError, match="took over"):
        run(tmp_path, overtaken)
    assert pk.load(tmp_path).metrics["value"].item() == 2
