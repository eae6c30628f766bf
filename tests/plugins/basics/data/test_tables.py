"""Tables as people save them give the same examples, or a message that names the cause."""

import json

import pytest

import probekit as pk
from probekit_basics.data.tables import HubData, Table

ROWS = [
    ("Paris, he said", "NA", "a"),
    ('a "quoted" word', "no", "a"),
    ("北京; 上海", "007", "b"),
    ("two\nlines", "1.0", "c"),
]
CLEAN = 'statement,label,city\n"Paris, he said",NA,a\n"a ""quoted"" word",no,a\n'
CLEAN += '北京; 上海,007,b\n"two\nlines",1.0,c\n'
SEMICOLONS = 'statement;label;city\nParis, he said;NA;a\n"a ""quoted"" word";no;a\n'
SEMICOLONS += '"北京; 上海";007;b\n"two\nlines";1.0;c\n'
RECORDS = [dict(zip(("Statement", "label", "city"), row, strict=True)) for row in ROWS]
BODY = CLEAN.partition("\n")[2]


def load(folder, content, name="my data.csv", **options):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Table(path=path, **{"text": "statement"} | options).load(None, None)


def triples(split):
    return [(each["text"], each["label"], each["group"]) for each in split]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        SEMICOLONS.replace(";", "\t").replace("北京\t", "北京;"),
        "STATEMENT ,Label,City\n" + BODY,
        CLEAN.replace(",a\n", ",a\n\n,,\n"),
        "Cities, second try\n\n" + CLEAN,
        "Statement\n" + CLEAN,
        CLEAN.replace(",a\n", ",a,,\n").replace(",no,", ",no ,"),
        CLEAN + "statement,label,city\n",
    ],
)
def test_ways_of_saving_a_csv_give_the_same_examples(tmp_path, content):
    split = load(tmp_path, content, group="city").split()
    assert triples(split) == ROWS and split.column("id") == ["0", "1", "2", "3"]


def test_jsonl_parquet_and_a_file_without_a_header_give_the_same_examples(tmp_path):
    import pandas

    lines = "\ufeff" + "\r\n\r\n".join(json.dumps(record) for record in RECORDS)
    for data in (
        load(tmp_path, lines, "a.jsonl", group="city"),
        load(tmp_path, pandas.DataFrame(RECORDS).to_parquet(), "a.parquet", group="city"),
        load(tmp_path, BODY, columns=["statement", "label", "group"]),
    ):
        assert triples(data.split()) == ROWS


def test_quotation_marks_in_a_corpus_tsv_are_text(tmp_path):
    content = '"Why?" he asked.\t“为什么？”\n"Go."\t走。\n'
    split = load(tmp_path, content, "a.tsv", columns=["statement", "zh"], reference="zh").split()
    assert split.column("text") == ['"Why?" he asked.', '"Go."']
    assert split.column("reference") == ["“为什么？”", "走。"]


def test_an_answers_leading_space_is_kept_unless_every_cell_has_one(tmp_path):
    assert load(tmp_path, "statement,answer\nto, Mary\n").split().column("answer") == [" Mary"]
    assert load(tmp_path, 'statement, answer\nto, " Mary"\n').split().column("answer") == [" Mary"]


def test_a_text_column_called_input_is_read_as_text(tmp_path):
    import tiny

    split = load(tmp_path, "input,ids\na dog,7\n", text="input").split()
    assert tiny.model().feed(split).ids.tolist() == tiny.ids("a dog").tolist()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "has no rows"),
        ("statement,label\n", {}, "has no rows"),
        (BODY, {}, "name its columns in `columns`"),
        (CLEAN, {"label": "lable"}, 'Did you mean "label"'),
        (CLEAN.encode("gb18030"), {}, "line 4: this is not UTF-8"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        ("statement,label\nParis, he said,1\n", {}, "line 2 has 3 cells for 2 columns"),
        ('statement,label\na,1\n"open,1\nb,2\n', {}, "line 3"),
        ("statement,label\na,1\n,2\n", {}, 'line 3: there is no value in "statement"'),
        ("statement,label,label\na,1,2\n", {}, 'two columns called "label"'),
        ("id,statement\n1,a\n1,b\n", {}, 'the id "1"'),
        ('{"statement": "a"}\n{oops\n', {"name": "a.jsonl"}, "line 2"),
        ('[{"statement": "a"}, 1.5]', {"name": "a.json"}, "row 2 is not an object"),
        ('{"rows": [{"statement": "a"}],\n"n": 1}', {"name": "a.json"}, "array of rows in `field`"),
        (CLEAN, {"name": "a.parquet"}, "not a readable Parquet file"),
        (CLEAN, {"name": "a.xlsx"}, "Save it as one"),
        (CLEAN, {"test": 4}, "too little data"),
        ("statement,group,s\na,g,train\nb,g,test\n", {"split": "s"}, 'group "g" is in both'),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(tmp_path, content, options, message):
    with pytest.raises(pk.InputError, match=message):
        load(tmp_path, content, **options)


def test_a_seeded_split_keeps_groups_whole_and_ignores_the_order_of_rows(tmp_path):
    lines = [f"text {n},g{n // 2}\n" for n in range(100)]

    def groups(lines, seed):
        options = {"test": 0.2, "validation": 10, "seed": seed}
        data = load(tmp_path, "statement,group\n" + "".join(lines), **options)
        assert [len(data.split(name)) for name in ("train", "validation", "test")] == [70, 10, 20]
        return [set(split.column("group")) for split in data.splits.values()]

    assert sum(map(len, groups(lines, 0))) == 50
    assert groups(lines, 0) == groups(lines[::-1], 0) != groups(lines, 1)


def test_equal_texts_never_stand_on_both_sides(tmp_path):
    data = load(tmp_path, "statement\n" + "a\nb\nc\nd\n" * 3, test=0.5)
    assert not set(data.split("train").column("text")) & set(data.split("test").column("text"))


def test_a_column_may_name_the_splits_and_limit_takes_the_first_rows(tmp_path):
    content = "statement,Part\na,train\nb,Test\nc,train \nd,test\n"
    data = load(tmp_path, content, split="part", limit=3, note="mine")
    assert {k: v.column("text") for k, v in data.splits.items()} == {
        "train": ["a", "c"],
        "test": ["b"],
    }
    assert data.note == "mine"


def test_a_hugging_face_data_set_keeps_its_splits_and_names_its_classes(tmp_path):
    import datasets

    kinds = {
        "sentence": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["bad", "good"]),
    }
    parts = {"train": (list("abcd"), [0, 1, 1, 0]), "test": (["e"], [-1])}
    datasets.DatasetDict(
        {
            name: datasets.Dataset.from_dict({"sentence": a, "label": b}, datasets.Features(kinds))
            for name, (a, b) in parts.items()
        }
    ).save_to_disk(tmp_path)
    data = HubData(name=str(tmp_path), text="sentence", limit=3).load(None, None)
    assert data.split("train").column("label") == ["bad", "good", "good"]
    assert data.split().column("text") == ["e"] and data.split()[0]["label"] is None
    carved = HubData(name=str(tmp_path), text="sentence", validation=1).load(None, None)
    assert {k: len(v) for k, v in carved.splits.items()} == {"train": 3, "test": 1, "validation": 1}
    with pytest.raises(pk.InputError, match='Did you mean "test"'):
        HubData(name=str(tmp_path), text="sentence", splits="tests").load(None, None)


def test_a_hugging_face_data_set_is_read_from_a_folder_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    data = HubData(name=str(tmp_path / "set"), text="statement", group="city").load(None, None)
    assert triples(data.split()) == ROWS


def test_every_line_of_a_real_parallel_corpus_is_one_example(outside_data):
    path = outside_data / "tatoeba_en_zh.tsv"
    split = Table(path=path, columns=["text", "reference", "credit"]).load(None, None).split()
    lines = [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()]
    assert [[e["text"], e["reference"], e["credit"]] for e in split] == lines


@pytest.mark.parametrize("written", [False, True])
def test_a_tokenizers_input_ids_are_read_without_their_padding(written, tmp_path):
    rows = [{"input_ids": [0, 5, n], "attention_mask": [0, 1, 1]} for n in range(6, 10)]
    origin = {"rows": rows}
    if written:
        lines = [f"0 5 {n},0 1 1" for n in range(6, 10)]
        (tmp_path / "a.csv").write_text("\n".join(["input_ids,attention_mask", *lines]))
        origin = {"path": tmp_path / "a.csv"}
    data = Table(**origin, test=1).load(None, None)
    read = [pk.Model.input_of(example) for split in data.splits.values() for example in split]
    assert sorted(read) == [[5, n] for n in range(6, 10)]
    assert pk.Examples(rows).column("ids") == sorted(read)
    assert pk.Model.input_of(pk.Examples([rows[0] | {"text": "a"}])[0]) == "a"
    with pytest.raises(pk.InputError, match="a 0 or a 1 for each"):
        pk.Examples([{"input_ids": [1, 2], "attention_mask": [1]}])


def test_a_limit_that_cuts_off_the_held_out_split_does_not_make_train_the_default():
    rows = [{"text": f"row {n}", "part": "train" if n < 4 else "test"} for n in range(6)]
    data = Table(rows=rows, split="part", limit=3).load(None, None)
    assert len(data.split("train")) == 3
    with pytest.raises(pk.InputError, match=r'"test" has no examples.*`limit`'):
        data.split()
