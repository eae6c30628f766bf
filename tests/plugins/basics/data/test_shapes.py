"""Data in the shapes that papers publish it in."""

import csv
import json

import pytest

import probekit as pk
import tiny
from probekit_basics.data.tables import HubData, Table

FACTS = [
    {"case": 1, "kind": "P1", "rewrite": {"prompt": "the {} sat on", "subject": "cat"}},
    {"case": 2, "kind": "P2", "rewrite": {"prompt": "a {} ran to", "subject": "big dog"}},
    {"case": 3, "kind": "P1", "rewrite": {"prompt": "{} flew to", "subject": "a bird"}},
]
FILL = {"subject": "{rewrite.subject}", "clean": {"fill": "rewrite.prompt", "with": "subject"}}


def read(source=Table, **options):
    return list(source(**options).load(None, None).split())


def saved(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


@pytest.fixture(params=["array", "indented", "lines", "field", "rows", "dataset", "folder"])
def source(request, tmp_path):
    """`source(records)`: the options that read them, from every kind of source."""

    def options(records):
        if request.param in ("dataset", "folder"):
            import datasets

            live = datasets.Dataset.from_list(records)
            live.save_to_disk(tmp_path / "saved")
            folder = {"source": HubData, "name": str(tmp_path / "saved")}
            return {"rows": live} if request.param == "dataset" else folder
        if request.param == "rows":
            return {"rows": records}
        text = {
            "array": json.dumps(records),
            "indented": json.dumps(records, indent=2),
            "lines": "\n".join(map(json.dumps, records)),
            "field": json.dumps({"version": 1, "samples": records}),
        }[request.param]
        field = {"field": "samples"} if request.param == "field" else {}
        return {"path": saved(tmp_path, "facts.json", text), **field}

    return options


def test_nested_records_are_chosen_filled_in_and_put_in_a_template(source):
    rows = read(**source(FACTS), where={"kind": "P1"}, derive=FILL, text="Q: {clean} {{?}}")
    assert [row["text"] for row in rows] == ["Q: the cat sat on {?}", "Q: a bird flew to {?}"]
    assert [row["subject"] for row in rows] == ["cat", "a bird"]


def test_a_missing_value_is_named_by_its_row_and_column(source):
    records = [{"question": "a cat"}, {"question": None}]
    with pytest.raises(pk.InputError, match=r'(row|line) 2.*"question"'):
        read(**source(records), text="Q: {question}")


@pytest.mark.parametrize("text", ["rewrite.subjct", "{rewrite.subjct}", "{case.real}", "cleen"])
def test_a_typo_or_an_attribute_never_becomes_a_prompt(text):
    with pytest.raises(pk.InputError):
        read(rows=FACTS, derive=FILL, text=text)


def test_a_column_of_that_very_name_wins_over_a_path():
    assert read(rows=[{"a.b": "flat", "a": {"b": "nested"}}], text="a.b")[0]["text"] == "flat"


def test_an_array_of_strings_is_the_column_text(tmp_path):
    path = saved(tmp_path, "prompts.json", json.dumps(tiny.TEXTS))
    assert [row["text"] for row in read(path=path)] == tiny.TEXTS


@pytest.mark.parametrize("written", ["5 7 10", "[5, 7, 10]"])
def test_a_csv_of_token_numbers_is_fed_as_ids(tmp_path, written):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["tokens", "note"], [written, "x"]])
    assert read(path=tmp_path / "a.csv", ids="tokens")[0]["ids"] == [5, 7, 10]


def test_a_header_that_comes_again_is_not_an_example(tmp_path):
    path = saved(tmp_path, "a.csv", "text,label\na cat,1\ntext,label\na dog,0\n")
    with pytest.warns(UserWarning, match="line 3 equals the header"):
        assert len(read(path=path)) == 2
    assert len(read(path=path, columns=["text", "label"])) == 3


def test_a_where_that_matches_nothing_says_what_there_is():
    with pytest.raises(pk.InputError, match=r'"P9" in "kind".*P1'):
        read(rows=FACTS, where={"kind": "P9"})


def train_on(data):
    fit = {"use": "train", "steps": 1, "probes": ["loss"]}
    return pk.run({"model": tiny.model(), "data": data, "stages": {"fit": fit}, "analyses": []})


def test_a_split_named_dev_is_the_held_out_one():
    assert len(train_on({"train": tiny.TEXTS, "dev": tiny.PAIRED[:2]}).rows("loss")) == 2


def test_a_text_on_both_sides_gets_a_note():
    with pytest.warns(UserWarning, match="1 have an input that is also trained on"):
        train_on({"train": tiny.TEXTS, "test": [tiny.PAIRED[0], tiny.TEXTS[1]]})


def test_a_chat_that_its_template_would_misread_is_named():
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    model = pk.wrap(tiny.module(), tiny.tokenizer(chat_template=template))
    with pytest.raises(pk.InputError, match="turn of the user has no `content`"):
        model.logits([[{"role": "user", "content": None}]])
    with pytest.raises(pk.InputError, match='role "User"'):
        model.logits([[{"role": "User", "content": "a cat"}]])
