import json
import random

import numpy as np
import pytest

import probekit as pk
import tiny
from probekit import kit
from probekit_basics.data.corpora.files import PythonStdlib, Text
from probekit_basics.data.corpora.shards import TokenShards

WORDS = tiny.WORDS.split()
LINES = [f"{n} " + " ".join(random.Random(n).choices(WORDS, k=6)) for n in range(400)]
CLEAN = "\n".join(LINES) + "\n"


@pytest.fixture
def load(tmp_path):
    def load(content=CLEAN, of_model=None, **options):
        (tmp_path / "a.txt").write_bytes(content.encode() if isinstance(content, str) else content)
        if of_model is None and "tokenizer" not in options:
            options = {"vocabulary": 300} | options
        corpus = Text(**{"path": tmp_path / "a.txt", "length": 8} | options)
        return corpus.load(of_model, kit.Cache(tmp_path / ".cache"))

    return load


def test_every_row_is_unbroken_text_of_its_own_side(load, tmp_path):
    data = load()
    sides = Text(path=tmp_path, length=8).divide(CLEAN.strip())
    assert sorted("".join(sides["train"] + sides["validation"]).split("\n")) == sorted(LINES)
    assert 0.05 < sum(map(len, sides["validation"])) / len(CLEAN) < 0.15
    for side, stretches in sides.items():
        for text in data.tokenizer.decode_batch(data.split(side).tokens().tolist()):
            assert any(text in stretch for stretch in stretches)


def test_the_tokenizer_never_sees_the_validation_side(load, tmp_path):
    marked = CLEAN
    for stretch in Text(path=tmp_path, length=8).divide(CLEAN.strip())["validation"]:
        marked = marked.replace(stretch, "".join("Z" if c.isalpha() else c for c in stretch))
    assert marked.count("ZZ") > 200 and load(marked).tokenizer.to_str() == load().tokenizer.to_str()


@pytest.mark.parametrize(
    "saved", ["\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), CLEAN.strip(), CLEAN + "\n\n"]
)
def test_a_file_as_editors_save_it_gives_the_clean_result(load, saved):
    assert load(saved).digest == load().digest


def test_a_smaller_pool_is_part_of_a_larger_with_the_same_validation(load):
    small, large = load(train_tokens=85), load(train_tokens=800)
    assert small.split("train").tokens().tolist() == large.split("train").tokens()[:10].tolist()
    assert small.split().digest() == large.split().digest()


def test_the_cache_is_used_again_and_follows_the_text(load, tmp_path):
    first = load()
    stored = {file: file.stat().st_mtime_ns for file in (tmp_path / ".cache/data").iterdir()}
    assert load().digest == first.digest
    assert stored == {file: file.stat().st_mtime_ns for file in stored} and len(stored) == 6
    assert load(CLEAN.replace("cat", "cow")).digest != first.digest


def test_the_models_or_the_users_tokenizer_is_used(load, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(tmp_path / "saved")
    found = [
        load(of_model=tokenizer),
        load(tokenizer=str(tmp_path / "saved")),
        load(tokenizer=str(tmp_path / "saved/tokenizer.json")),
    ]
    assert {data.vocab_size for data in found} == {len(tiny.VOCABULARY)}
    assert len({data.digest for data in found}) == 1
    with pytest.raises(pk.InputError, match="another tokenizer"):
        load(of_model=tokenizer, tokenizer=load().tokenizer)
    with pytest.raises(pk.InputError, match="Take `vocabulary` out"):
        load(of_model=tokenizer, vocabulary=300)


def test_a_folder_and_a_hugging_face_data_set_give_the_same_documents(tmp_path):
    from probekit_basics.data.corpora.hub import HubText

    documents = ["\n".join(LINES[start : start + 50]) for start in range(0, 400, 50)]
    for name in ("texts", "set"):
        (tmp_path / name).mkdir()
    for number, text in enumerate(documents):
        (tmp_path / f"texts/{number}.txt").write_text(text)
    (tmp_path / "texts/.DS_Store").write_bytes(b"\0\xff")
    (tmp_path / "set/train.jsonl").write_text("\n".join(json.dumps({"body": d}) for d in documents))
    cache, hub = kit.Cache(tmp_path / "cache"), {"name": str(tmp_path / "set"), "documents": 8}
    files = Text(path=tmp_path / "texts", length=8).load(None, cache)
    assert HubText(text="body", length=8, **hub).load(None, cache).digest == files.digest
    with pytest.raises(pk.InputError, match='Did you mean "body"'):
        HubText(text="bod", **hub).load(None, cache)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (" \n", {}, "corpus is empty"),
        ("A few words.", {}, "too small"),
        (CLEAN, {"train_tokens": 10**6}, "train_tokens is 1,000,000"),
        (CLEAN, {"train_tokens": 7}, "one row"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        (CLEAN.encode("utf-16-le"), {}, "NUL"),
    ],
    ids=range(6),
)
def test_an_unusable_corpus_is_refused_with_the_cause(load, content, options, message):
    with pytest.raises(pk.InputError, match=message):
        load(content, **options)


def test_the_standard_library_is_read_without_its_tests():
    text = "".join(PythonStdlib().read())
    assert "def namedtuple(" in text and "class TestNamedTuple(" not in text


@pytest.mark.parametrize(
    ("dtype", "magic"), [("uint16", 0), ("uint16", 20240520), ("uint32", 20240801)]
)
def test_shards_are_cut_into_rows_that_stay_within_a_file(tmp_path, dtype, magic):
    files = {"x_train_1": (0, 10), "x_train_2": (10, 15), "x_val_0": (20, 25), "test": (30, 39)}
    for name, (start, end) in files.items():
        header = np.array([magic, 1, end - start] + [0] * 253, "<i4").tobytes() if magic else b""
        (tmp_path / f"{name}.bin").write_bytes(
            header + np.arange(start, end, dtype=dtype).tobytes()
        )
    data = TokenShards(path=tmp_path, length=4).load(None, kit.Cache(tmp_path))
    rows = {name: sorted(split.tokens().tolist()) for name, split in data.splits.items()}
    assert rows["train"] == [list(range(start, start + 5)) for start in (0, 4, 10)]
    assert rows["validation"] == [[20, 21, 22, 23, 24]] and data.vocab_size == 25


def test_one_shard_is_divided_and_wrong_ids_are_refused(tmp_path):
    def load(**options):
        return TokenShards(path=tmp_path / "a.bin", length=4, **options).load(
            None, kit.Cache(tmp_path)
        )

    np.arange(150_000, 150_401, dtype="uint32").tofile(tmp_path / "a.bin")
    train, validation = (
        set(s.tokens()[:, 0].tolist()) for s in load(dtype="uint32").splits.values()
    )
    assert (len(train), len(validation), len(train | validation)) == (90, 10, 100)
    with pytest.raises(pk.InputError, match="dtype: uint32"):
        load()
    with pytest.raises(pk.InputError, match="id 150,400"):
        load(dtype="uint32", vocabulary=50257)
