"""The cache beside other people's files and other runs."""

import os

import probekit as pk
import small
from probekit import kit

FIT = {"use": "train", "steps": 1, "batch_size": 4}
RECIPE = small.recipe(stages={"fit": FIT, "read": {"probes": [small.Watch]}})


def test_only_probekits_own_files_are_listed_and_cleared(tmp_path, events, probekit):
    cache, name = tmp_path / "cache", "0123456789abcdef" * 2
    pk.run(RECIPE, tmp_path / "out")
    kit.Cache(cache).file("a.txt", 0, lambda path: path.write_text("ours"))
    mine = {cache / "data" / f"{name}-a.txt", cache / "checkpoints" / f"{name}.safetensors"}
    mine |= {cache / "data/.unfinished-survey", cache / "checkpoints/run7/model.safetensors"}
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
        os.utime(file, (0, 0))
    assert len(probekit("cache", "list").output.splitlines()) == 2 + 1
    assert "Deleted 2 files" in probekit("cache", "clear").output
    assert {file for file in cache.rglob("*") if file.is_file()} == mine


def test_neither_clear_nor_fresh_touches_what_a_run_is_using(
    tmp_path, events, probekit, monkeypatch
):
    seen = []

    def neighbours(event):
        monkeypatch.setattr(small, "note", lambda event: None)
        [file] = tmp_path.glob("cache/checkpoints/*")
        before = file.stat().st_ino
        seen.append(probekit("cache", "clear").output)
        pk.run(RECIPE, tmp_path / "other", fresh=True)
        seen.append(file.stat().st_ino == before)

    monkeypatch.setattr(small, "note", neighbours)
    pk.run(RECIPE, tmp_path / "out")
    assert "Left 1" in seen[0] and seen[1]
    [file] = tmp_path.glob("cache/checkpoints/*")
    before = file.stat().st_ino
    pk.run(RECIPE, tmp_path / "other", fresh=True)
    assert file.stat().st_ino != before
    assert "Deleted 1" in probekit("cache", "clear").output


def test_files_follow_the_umask(tmp_path, events):
    before = os.umask(0o002)
    try:
        pk.run(RECIPE, tmp_path / "out", set={"stages.fit.save_weights": True})
    finally:
        os.umask(before)
    assert [file.stat().st_mode & 0o777 for file in tmp_path.rglob("*.safetensors")] == [0o664] * 2
