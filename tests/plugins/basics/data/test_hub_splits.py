"""Of a Hugging Face data set, only the splits that are used are fetched and read."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

import probekit as pk
import tiny
from probekit_basics.data.corpora.hub import HubText
from probekit_basics.data.tables import HubData


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Its split `validation` cannot be read, so whatever touches it fails."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "set").mkdir()
    files = {"train": lines(*tiny.TEXTS), "test": lines(*tiny.PAIRED), "validation": "{oops"}
    for name, content in files.items():
        (tmp_path / f"set/{name}.jsonl").write_text(content)
    return tmp_path / "set"


def test_a_run_reads_only_the_splits_that_it_uses(folder):
    stages = {"read": {"use": "forward", "probes": ["loss"]}}
    data = {"use": "hf", "name": str(folder)}
    result = pk.run({"model": tiny.model(), "data": data, "stages": stages, "analyses": []})
    assert result.rows("loss")["example"].tolist() == ["test-0", "test-1", "test-2"]
    assert result.run["data"][0]["splits"] == {"test": 3}
    with pytest.raises(pk.InputError, match="Could not load"):
        HubData(name=str(folder)).load(None, None).split("validation")


def test_the_digest_follows_files_and_options_that_are_not_read_yet(folder):
    def digest(**options):
        return HubData(name=str(folder), **options).load(None, None).digest

    first = digest()
    assert digest(note="mine") == first != digest(limit=1)
    (folder / "test.jsonl").write_text(lines("a dog"))
    assert digest() != first


def test_shots_come_from_train_though_it_is_not_among_the_splits(folder):
    derive = {"prompt": {"shots": 3, "of": "{text}|", "then": "{text}"}}
    data = HubData(name=str(folder), splits="test", derive=derive).load(None, None)
    assert list(data.splits) == ["test"]
    assert [sorted(p.split("|")[:3]) for p in data.split().column("prompt")] == [
        sorted(tiny.TEXTS)
    ] * 3


def test_a_corpus_reads_one_split_or_a_slice_of_it(folder):
    assert HubText(name=str(folder), split="train[1:]", length=4).read() == tiny.TEXTS[1:]


COMMIT = "a" * 40
CARD = """---
dataset_info:
  features: [{name: text, dtype: string}]
  splits: [{name: train, num_examples: 1, num_bytes: 9}, {name: test, num_examples: 1, num_bytes: 9}]
  download_size: 1000000000000000
  dataset_size: 1000000000000000
---
"""
FILES = {"README.md": CARD, "train.jsonl": lines("a cat"), "test.jsonl": lines("a dog")}
READER = """
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # which has a server of its own
from probekit_basics.data.tables import HubData
data = HubData(name="someone/pets").load(None, None)
print(list(data.splits), data.split().column("text"), data.digest)
"""


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's protocol as `datasets` uses. It notes the files that are fetched."""

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path).rstrip("/")
        name = path.partition("/resolve/")[2].partition("/")[2]
        entries = [
            {"type": "file", "path": file, "size": len(text), "oid": COMMIT}
            for file, text in FILES.items()
        ]
        body = FILES.get(name)
        if path.endswith((f"/tree/{COMMIT}", f"/paths-info/{COMMIT}")):
            body = json.dumps(entries)
        elif path.startswith("/api/datasets/") and "/tree/" not in path:
            body = json.dumps({"id": "someone/pets", "sha": COMMIT})
        content = (body or "").encode()
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.server.fetched.add(name)
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_only_the_used_split_is_downloaded_and_it_opens_again_without_a_network(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.fetched = set()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        own |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        outputs = []
        for offline in "01":
            variables = own | {"HF_HUB_OFFLINE": offline, "no_proxy": "127.0.0.1"}
            done = subprocess.run(
                [sys.executable, "-c", READER], env=variables, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            outputs.append(done.stdout)
        hub.shutdown()
    assert outputs[0].startswith("['train', 'test'] ['a dog']") and outputs[1] == outputs[0]
    assert hub.fetched & {*FILES} == {"README.md", "test.jsonl"}
