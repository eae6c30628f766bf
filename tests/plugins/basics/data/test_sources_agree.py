"""A column means the same from every source, or an error names the option that settles it."""

import csv
import json
import pickle

import datasets
import pandas as pd
import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification

import probekit as pk
import tiny
from probekit import kit
from probekit_basics.data.tables import HubData, Table
from probekit_basics.readouts.classifying import class_numbers

SOURCES = ["csv", "jsonl", "parquet", "hf csv", "hf saved", "frame", "dataset", "list"]


@pytest.fixture(autouse=True)
def own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)


@pytest.fixture(params=SOURCES)
def read(request, tmp_path):
    """`read(records, **options)`: their examples, by way of each source."""

    def examples(records, **options):
        kind, folder = request.param, tmp_path / "set"
        folder.mkdir(exist_ok=True)
        path = folder / f"test.{kind.split()[-1]}"
        if kind.endswith("csv"):
            pd.DataFrame(records, dtype=object).to_csv(path, index=False)
        elif kind == "jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
        elif kind in ("parquet", "frame"):
            pd.DataFrame(records).to_parquet(path)
        elif kind == "hf saved":
            datasets.Dataset.from_list(records).save_to_disk(folder)
        if kind.startswith("hf"):
            source = HubData(name=str(folder), **options)
        elif kind == "frame":
            source = Table(rows=pd.read_parquet(path), **options)
        elif kind in ("dataset", "list"):
            rows = records if kind == "list" else datasets.Dataset.from_list(records)
            source = Table(rows=rows, **options)
        else:
            source = Table(path=path, **options)
        return source.load(None, None).split()

    return examples


@pytest.fixture(scope="module")
def model():
    tokenizer = kit.Pretrained("distilbert/distilgpt2").tokenizer()
    return pk.wrap(tiny.module(vocab_size=50257), tokenizer)


def answers(model, examples, **how):
    return [row.answers for row in model.find_answers(examples, kit.Answers("answer", **how))]


def table(folder, content, name="a.csv", **options):
    (folder / name).write_text(content)
    return Table(path=folder / name, **options).load(None, None).split()


def test_texts_that_look_like_other_things_stay_as_written(read):
    written = ["007", "NA", "1e3", "true"]
    examples = read([{"text": text, "code": f"0{n}"} for n, text in enumerate(written)])
    assert examples.column("text") == written
    assert examples.column("code") == ["00", "01", "02", "03"]


def test_answers_that_are_numbers_need_the_option(read, model):
    examples = read([{"text": "Two and two:", "answer": 4}])
    with pytest.raises(pk.InputError, match="`answers: ids` or `answers: text`"):
        answers(model, examples)
    assert answers(model, examples, stored="ids") == [[[4]]]
    assert answers(model, examples, stored="text", join="space") == [[model.tokenizer.encode(" 4")]]


def test_a_set_of_answers_is_one_set(read, model):
    examples = read([{"text": "The keys", "answer": [" are", " were"]}])
    assert answers(model, examples, sets=True) == [[[389], [547]]]
    with pytest.raises(pk.InputError, match="`probability`"):
        answers(model, examples)


def test_the_column_named_as_text_is_read_beside_one_called_ids(read):
    examples = read([{"prompt": "a dog", "ids": [5, 6, 7]}], text="prompt")
    assert tiny.model().feed(examples).ids.tolist() == tiny.ids("a dog").tolist()


def test_a_set_as_numpy_writes_it_is_not_run_together(tmp_path, model):
    examples = table(tmp_path, "text,answer\nThe keys,[' are' ' were']\n")
    assert answers(model, examples, sets=True) == [[[389], [547]]]


def test_a_number_among_words_needs_the_option_too(tmp_path, model):
    examples = table(tmp_path, "text,answer\nIt was in,1945\nIt was in,Paris\n")
    with pytest.warns(UserWarning, match="A space was put"):
        found = answers(model, examples, stored="text")
    assert found == [[model.tokenizer.encode(text)] for text in (" 1945", " Paris")]
    with pytest.raises(pk.InputError, match="`answers: text`"):
        answers(model, examples)
    with pytest.raises(pk.InputError, match="`answers: text`"):
        answers(model, [{"text": "It was in", "answer": a} for a in (" Paris", 1945)])


@pytest.mark.parametrize("other", [("capital of", " Italy"), ("It is Par", "is"), ("np.", "array")])
def test_a_column_that_joins_in_two_ways_needs_the_option(model, other):
    rows = [{"text": t, "answer": a} for t, a in [("capital of", "Spain")] * 3 + [other]]
    with pytest.raises(pk.InputError, match="`join: space`"):
        answers(model, rows)
    for join, text in (("space", " Spain"), ("none", "Spain")):
        assert answers(model, rows, join=join)[0] == [model.tokenizer.encode(text)]


def test_a_script_without_spaces_gets_none_from_its_neighbours(model):
    rows = [{"text": "capital of", "answer": "Spain"}] * 2 + [{"text": "首都是", "answer": "巴黎"}]
    with pytest.warns(UserWarning, match="A space was put"):
        found = answers(model, rows)
    assert [model.tokenizer.decode(ids) for [ids] in found] == [" Spain", " Spain", "巴黎"]


def test_a_mistyped_member_of_where_is_refused(read):
    rows = [{"text": "a", "kind": "cat", "size": "big"}, {"text": "b", "kind": "dog", "size": "no"}]
    with pytest.raises(pk.InputError, match=r'"dgo" in "kind"'):
        read(rows, where={"kind": ["cat", "dgo"]})
    assert read(rows, where={"size": "big", "kind": ["cat", "dog"]}).column("text") == ["a"]


def test_a_value_of_where_need_not_be_in_every_split(tmp_path):
    parts = {"train": ["a", "b", "c"], "test": ["a", "c"]}
    saved = {name: datasets.Dataset.from_dict({"text": texts}) for name, texts in parts.items()}
    datasets.DatasetDict(saved).save_to_disk(tmp_path)
    data = HubData(name=str(tmp_path), where={"text": ["a", "b"]}).load(None, None)
    assert [split.column("text") for split in data.splits.values()] == [["a", "b"], ["a"]]


@pytest.mark.parametrize("content", [",text\n0,a\n1,text\n", "text,\na,x\ntext,y\n"])
def test_a_row_of_data_is_not_taken_for_the_header(tmp_path, content):
    assert table(tmp_path, content).column("text") == ["a", "text"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("word,kind\nx,text\ny,code\n", {}, 'no column "text"'),
        (",word\n0,text\n1,cat\n", {}, 'no column "text"'),
        ("text\ncat\ntext\ndog\n", {}, r"`columns: \[text\]`"),
        ("text\n\"[{'role': 'user', 'content': 'Hi'}]\"\n", {}, "looks like a chat"),
        ('text\tzh\n"Go."\t走。\n', {"name": "a.tsv"}, "`quoted: false`"),
        ("text\na\n", {"field": "rows"}, "`field` does not apply"),
        ('[{"text": "a"}]', {"name": "a.json", "field": "rows"}, "no `field`"),
        ('{"text": "a"}', {"name": "a.jsonl", "columns": ["text"]}, "`columns` names"),
    ],
)
def test_what_is_ambiguous_or_would_be_ignored_is_refused(tmp_path, content, options, message):
    with pytest.raises(pk.InputError, match=message):
        table(tmp_path, content, **options)


@pytest.mark.parametrize(("quoted", "text"), [(True, "Go."), (False, '"Go."')])
def test_quoted_settles_a_tsv(tmp_path, quoted, text):
    assert table(tmp_path, 'text\tzh\n"Go."\t走。\n', "a.tsv", quoted=quoted)[0]["text"] == text


def test_a_model_reads_one_column():
    with pytest.raises(ValueError, match="`ids` or `text`"):
        Table(rows=[], ids="tokens", text="prompt")
    with pytest.raises(pk.InputError, match='both "ids" and "text"'):
        pk.Examples([{"text": "a"}, {"text": "b", "ids": [1]}])


def test_a_cell_may_be_long_and_the_limit_of_csv_is_put_back(tmp_path):
    limit = csv.field_size_limit()
    assert len(table(tmp_path, "text\n" + "a" * 200_000)[0]["text"]) == 200_000
    assert csv.field_size_limit() == limit


def test_a_frame_gives_what_its_parquet_file_gives(tmp_path):
    frame = pd.DataFrame({"id": ["q"], "text": ["a"], "more": [{"lists": [[1, 2], [3]]}]})
    frame.set_index("id").to_parquet(tmp_path / "a.parquet")
    expected = [{"id": "q", "text": "a", "more": {"lists": [[1, 2], [3]]}}]
    assert kit.as_rows(pd.read_parquet(tmp_path / "a.parquet")) == expected
    assert list(Table(path=tmp_path / "a.parquet").load(None, None).split()) == expected


def test_dates_that_datasets_respells_are_not_put_into_a_prompt(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/test.jsonl").write_text('{"day": "2020-01-02"}')
    with pytest.raises(pk.InputError, match="`use: table`"):
        HubData(name=str(tmp_path / "set"), text="On {day}").load(None, None)


def test_the_features_and_the_transform_of_a_dataset_are_honoured(tmp_path):
    kind = datasets.ClassLabel(names=["noun", "verb"])
    features = {"text": datasets.Value("string"), "tags": datasets.Sequence(kind), "a": {"b": kind}}
    columns = {"text": ["go"], "tags": [[1, 0]], "a": [{"b": 1}]}
    rows = datasets.Dataset.from_dict(columns, datasets.Features(features))
    rows.to_parquet(tmp_path / "a.parquet")
    for source in ({"rows": rows}, {"path": tmp_path / "a.parquet"}):
        [row] = Table(**source).load(None, None).split()
        assert (row["tags"], row["a"]) == (["verb", "noun"], {"b": "verb"})
    shouted = rows.with_transform(lambda batch: {"text": [t.upper() for t in batch["text"]]})
    assert kit.as_rows(shouted) == [{"text": "GO"}]


def classifier(*names):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    classes = {"id2label": dict(enumerate(names))} if names else {"num_labels": 3}
    return pk.wrap(
        BertForSequenceClassification(BertConfig(intermediate_size=4, **sizes | classes))
    )


def labelled(*names):
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, 2]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=list(names)))
    return pickle.loads(pickle.dumps(Table(rows=rows).load(None, None).split()))


def test_a_class_label_counts_by_name_if_the_model_has_names_and_else_by_number():
    numerals = labelled("0", "10", "2")
    assert class_numbers(classifier(), numerals, "label").tolist() == [0, 1, 2]
    named = classifier("C", "A", "B")
    assert class_numbers(named, labelled("a", "b", "c"), "label").tolist() == [1, 2, 0]
    with pytest.raises(pk.InputError, match="`labels: numbers`"):
        class_numbers(named, numerals, "label")
    assert class_numbers(named, numerals, "label", "numbers").tolist() == [0, 1, 2]
    first, second = ([{"label": kit.ClassName("a", number)}] for number in (0, 1))
    assert pk.Examples(first).digest() != pk.Examples(second).digest()


def test_a_number_that_names_another_class_needs_the_option(read):
    stars, examples = classifier("1", "2", "3"), read([{"text": "a", "label": 1}])
    with pytest.raises(pk.InputError, match="`labels: numbers` or `labels: names`"):
        class_numbers(stars, examples, "label")
    assert class_numbers(stars, examples, "label", "names").equal(torch.tensor([0]))
    assert class_numbers(stars, examples, "label", "numbers").equal(torch.tensor([1]))


def test_cells_and_class_names_are_stored_in_a_result_as_texts(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na cat,07\n")
    rows = datasets.Dataset.from_dict({"text": ["a cat"], "label": ["pet"]})
    sources = {
        "07": {"use": "table", "path": tmp_path / "a.csv"},
        "pet": rows.class_encode_column("label"),
    }
    stages = {"read": {"use": "forward", "probes": ["loss"], "keep": "label"}}
    for label, data in sources.items():
        pk.run(
            {"model": tiny.model(), "data": data, "stages": stages, "analyses": []},
            tmp_path / label,
        )
        assert pk.load(tmp_path / label).rows("loss")["label"].tolist() == [label]


def test_a_pair_of_unequal_lengths_is_found_before_the_run():
    data = pk.Data.of([{"text": "the cat sat", "other": "the big cat sat"}])
    patch = {"site": "blocks.1.hook_mlp_out", "source": "other"}
    pk.intervention("patch", positions=-1, **patch).check(tiny.model(), data)
    with pytest.raises(pk.InputError, match="3 tokens and its source 4"):
        pk.intervention("patch", **patch).check(tiny.model(), data)
