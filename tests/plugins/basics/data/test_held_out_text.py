"""Shards are read as they were written, and no corpus has one document on both sides."""

import random

import numpy as np
import pytest

import probekit as pk
import tiny
from probekit import kit
from probekit_basics.data.corpora.files import Text
from probekit_basics.data.corpora.hub import HubText
from probekit_basics.data.corpora.shards import TokenShards

IDS = np.arange(1000, 1401)
END = tiny.VOCABULARY.index("</s>")
DOCUMENTS = [random.Random(n).choices(range(5, 25), k=30) for n in range(20)]


def shards(path, tokenizer=None, **options):
    return TokenShards(path=path, length=4, **options).load(tokenizer, None)


def rows(*splits):
    return sorted(row for split in splits for row in split.tokens().tolist())


def cut(ids):
    return sorted(list(ids[start : start + 5]) for start in range(0, len(ids) - 4, 4))


def joined(documents):
    return np.array([token for document in documents for token in (*document, END)], "uint16")


@pytest.mark.parametrize("dtype", ["uint16", "int32", "uint32", "int64"])
def test_ids_of_any_width_are_read_as_written(tmp_path, dtype):
    IDS.astype(dtype).tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", IDS.astype(dtype))
    for data in (shards(tmp_path / "a.bin", dtype=dtype), shards(tmp_path / "b.npy")):
        assert rows(*data.splits.values()) == cut(IDS)


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        (IDS, {}, "dtype: int64"),
        (IDS, {"dtype": "uint32"}, "dtype: int64"),
        ((IDS % 4).astype("int32"), {}, "dtype: uint32"),
        (IDS[1:].astype("uint16"), {"dtype": "uint32"}, "no vocabulary has"),
        (-IDS, {"dtype": "int64"}, "no token id"),
    ],
)
def test_ids_of_another_width_are_refused(tmp_path, ids, options, message):
    ids.tofile(tmp_path / "a.bin")
    with pytest.raises(pk.InputError, match=message):
        shards(tmp_path / "a.bin", **options)


@pytest.mark.parametrize("name", ["eval", "held_out", "wikiVal", "devset0"])
def test_a_held_out_shard_is_not_trained_on(tmp_path, name):
    IDS.astype("uint16").tofile(tmp_path / "wiki.bin")
    (IDS + 1000).astype("uint16").tofile(tmp_path / f"{name}.bin")
    data = shards(tmp_path)
    assert (rows(data.split("train")), rows(data.split())) == (cut(IDS), cut(IDS + 1000))
    with pytest.raises(pk.InputError, match="Take `held_out` out"):
        shards(tmp_path, held_out=0.2)


def test_a_shard_of_no_split_is_refused_beside_one_for_training(tmp_path):
    for name in ("train", "probe"):
        IDS.astype("uint16").tofile(tmp_path / f"{name}.bin")
    with pytest.raises(pk.InputError, match="does not say its split"):
        shards(tmp_path)


def test_a_copied_shard_is_read_once_and_cannot_be_the_validation(tmp_path):
    for name in ("a", "b"):
        IDS.astype("uint16").tofile(tmp_path / f"{name}.bin")
    assert rows(*shards(tmp_path).splits.values()) == cut(IDS)
    (tmp_path / "b.bin").rename(tmp_path / "val.bin")
    with pytest.raises(pk.InputError, match="also in the training files"):
        shards(tmp_path)


def test_a_document_that_shards_repeat_is_on_one_side(tmp_path):
    joined(DOCUMENTS[:9] + DOCUMENTS[2:4] + DOCUMENTS[9:15]).tofile(tmp_path / "train.bin")
    alone = shards(tmp_path, tiny.tokenizer())
    assert rows(*alone.splits.values()) == cut(joined(DOCUMENTS[:15]))
    joined([DOCUMENTS[n] for n in (3, 15, 0, 16, 17, 5)]).tofile(tmp_path / "val.bin")
    assert rows(shards(tmp_path, tiny.tokenizer()).split()) == cut(joined(DOCUMENTS[15:18]))


def test_a_duplicated_file_gives_the_corpus_without_it(tmp_path):
    texts = [" ".join(tiny.VOCABULARY[token] for token in ids * 4) for ids in DOCUMENTS]
    folders = {"once": texts, "copied": texts + texts[:12], "one file": ["</s>".join(texts * 2)]}
    found = []
    for name, documents in folders.items():
        (tmp_path / name).mkdir()
        for number, text in enumerate(documents):
            (tmp_path / name / f"{number:02}.txt").write_text(text)
        corpus = Text(path=tmp_path / name, length=4)
        found.append(corpus.load(tiny.tokenizer(), kit.Cache(tmp_path / "cache")))
    assert len({data.digest for data in found}) == 1
    assert found[1].note.endswith("left out: 12.")


def test_a_data_set_that_needs_a_script_is_bad_input(tmp_path):
    (tmp_path / "books").mkdir()
    (tmp_path / "books/books.py").touch()
    with pytest.raises(pk.InputError, match="Could not load"):
        HubText(name=str(tmp_path / "books")).read()
