from collections import Counter

import pytest

import probekit as pk
from probekit import kit
from probekit_treeheap.grammar import BilingualGrammar
from probekit_treeheap.parallel import Parallel


def sentences(split):
    return {*split.column("text"), *split.column("reference")}


@pytest.fixture(scope="module")
def grammar():
    return BilingualGrammar().load(None, None)


def test_the_specimens_are_two_of_each_category_in_each_direction(grammar):
    counts = Counter((each["category"], each["direction"]) for each in grammar.split("specimens"))
    assert len(counts) == 10
    assert set(counts.values()) == {2}


def test_no_held_out_sentence_of_the_grammar_is_trained_on(grammar):
    train, test, specimens = (sentences(split) for split in grammar.splits.values())
    assert (len(train), len(test), len(specimens)) == (20_000, 400, 40)
    assert len(train | test | specimens) == 20_440


def test_the_grammars_tokenizer_gives_back_every_sentence(grammar):
    texts, codec = grammar.split("train").column("text")[:3000], kit.Codec.of(grammar.tokenizer)
    assert [codec.decode(ids) for ids in codec.encode(texts)] == [f"{text}</s>" for text in texts]
    assert max(map(len, codec.encode(texts))) <= 32


def test_the_grammar_follows_its_seed():
    one, again, other = (BilingualGrammar(pairs=20, seed=s).load(None, None) for s in (0, 0, 1))
    assert one.digest == again.digest != other.digest


def parallel(tmp_path, lines, **options):
    path = tmp_path / "pairs.tsv"
    path.write_text("\n".join(lines), encoding="utf-8")
    options = {"languages": ["en", "zh"], "test": 5, "specimens": 5, "vocabulary": 300} | options
    return Parallel(path=path, **options).load(None, None)


LINES = [f'Say "{n}" now.\t请说{n}{"啊" * again}。' for n in range(40) for again in (0, 1)]


def test_a_second_translation_of_a_held_out_sentence_is_not_trained_on(tmp_path):
    data = parallel(tmp_path, ["en\tzh", *LINES])
    train, test, specimens = (sentences(split) for split in data.splits.values())
    assert not train & (test | specimens)
    assert len(data.split("train")) == 2 * (80 - 2 * 10)


def test_row_order_repeats_and_a_missing_header_change_nothing(tmp_path):
    clean = parallel(tmp_path, ["en\tzh", *LINES])
    other = parallel(tmp_path, LINES[::-1] + LINES[:3], columns=["en", "zh"])
    assert other.digest == clean.digest
    assert other.tokenizer.to_str() == clean.tokenizer.to_str()


def test_pieces_cover_characters_that_training_never_saw(tmp_path):
    codec = kit.Codec.of(parallel(tmp_path, ["en\tzh", *LINES]).tokenizer)
    assert codec.decode(codec.encode(["鲸鱼 été"], special=False)[0]) == "鲸鱼 été"


def test_a_category_column_chooses_the_specimens(tmp_path):
    lines = [f"{line}\t{'rare' if n < 8 else 'usual'}" for n, line in enumerate(LINES)]
    data = parallel(tmp_path, ["en\tzh\tCategory", *lines], specimens=4)
    assert Counter(data.split("specimens").column("category")) == {"rare": 2, "usual": 2}


def test_too_few_pairs_are_refused_with_the_counts(tmp_path):
    with pytest.raises(pk.InputError, match=r"6 distinct pairs.*none to train on"):
        parallel(tmp_path, ["en\tzh", *LINES[:6]])
