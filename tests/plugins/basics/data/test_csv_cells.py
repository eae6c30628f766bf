"""Whichever reader takes a CSV, and however large it is, its cells are those of Python's `csv`."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import probekit as pk
import tiny
from probekit import kit
from probekit_basics.data.csv_files import csv_rows
from probekit_basics.data.tables import Table

CELLS = st.text(',"\n\r é7x', max_size=4)


def as_python_reads(text):
    """The line and the cells of each row that is not blank; None if the file is faulty."""
    reader = csv.reader(io.StringIO(text, newline=None), strict=True)
    rows, line = [], 1
    try:
        for cells in reader:
            if "".join(cells[2:]).strip():
                return None
            if "".join(cells).strip():
                rows.append((f"f, line {line}", *[cell or None for cell in [*cells, ""][:2]]))
            line = reader.line_num + 1
    except csv.Error:
        return None
    return rows[1:]


@st.composite
def files(draw):
    end = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    rows = draw(st.lists(st.tuples(CELLS, CELLS) | st.just(()), max_size=4))
    wrapped = [",".join('"' + cell.replace('"', '""') + '"' for cell in row) for row in rows]
    return end.join(["a,b", "first,row", *wrapped]) + draw(st.sampled_from(["", end]) | CELLS)


@pytest.mark.slow
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(files())
def test_cells_lines_and_refusals_are_those_of_pythons_strict_reader(text):
    try:
        columns, places, _ = csv_rows(text.encode(), "f", ".csv", ["a"], None, None)
        found = list(zip(places, columns["a"], columns["b"], strict=True))
    except pk.InputError:
        found = None
    assert found == as_python_reads(text)


def test_a_fault_far_down_a_file_is_named_by_its_line(tmp_path):
    lines = b"text\r\n" + b"a good line\r\n" * 5000 + b"caf\xe9\r\n"
    (tmp_path / "a.csv").write_bytes(lines)
    with pytest.raises(pk.InputError, match="line 5002: this is not UTF-8"):
        Table(path=tmp_path / "a.csv").load(None, None)


@pytest.mark.parametrize("options", [{}, {"text": "the {text}", "test": 2}, {"id": "name"}])
@pytest.mark.slow
def test_a_large_table_gives_the_examples_of_a_small_one(tmp_path, monkeypatch, options):
    def load(last="a dog"):
        rows = [f"{text},{n} ,0{n},\n" for n, text in enumerate([*tiny.TEXTS, *tiny.PAIRED, last])]
        (tmp_path / "a.csv").write_text("text,label,name,empty\n" + "".join(rows))
        return Table(path=tmp_path / "a.csv", **options).load(None, None)

    def losses(data):
        stages = {"read": {"use": "forward", "probes": ["loss"], "keep": "label"}}
        rows = pk.run(
            {"model": tiny.model(), "data": data, "stages": stages, "analyses": []}
        ).metrics
        return rows[["example", "label", "value"]].to_dict()

    small = load()
    monkeypatch.setattr("probekit_basics.data.sheet._LARGE", 1)
    large = load()
    for name, split in large.splits.items():
        assert isinstance(split, kit.LazyExamples) and list(split) == list(small.split(name))
        assert [*map(type, split[0].values())] == [*map(type, small.split(name)[0].values())]
        assert split.take([1]).describe(0) == small.split(name).describe(1)
    assert losses(large) == losses(small)
    assert large.digest == load().digest != load("a cat").digest


def test_a_large_table_is_still_refused_for_a_repeated_id(tmp_path, monkeypatch):
    monkeypatch.setattr("probekit_basics.data.sheet._LARGE", 1)
    (tmp_path / "a.csv").write_text("id,text\n1,a\n1,b\n")
    with pytest.raises(pk.InputError, match='the id "1"'):
        Table(path=tmp_path / "a.csv").load(None, None)


@pytest.mark.filterwarnings("ignore:.*equals the header")
@pytest.mark.parametrize(
    ("name", "part", "options"),
    [
        ("a.csv", "text,label\r\ncat,1\r\n", {}),
        ("a.csv", '"text","label"\rcat,1\r', {}),
        ("a.csv", "cat,1\r\n", {"columns": ["text", "label"]}),
        ("a.jsonl", '{"text": "cat"}\n', {}),
    ],
)
def test_joined_files_may_each_have_a_byte_order_mark(tmp_path, name, part, options):
    (tmp_path / name).write_bytes(2 * part.encode("utf-8-sig"))
    data = Table(path=tmp_path / name, **options).load(None, None)
    assert list(data.split().column("text")) == ["cat", "cat"]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_line_break_in_a_cell_is_the_same_however_the_file_was_saved(end):
    text = 'a,b\n"one\ntwo",x\n'.replace("\n", end)
    columns, *_ = csv_rows(text.encode(), "f", ".csv", ["a"], None, None)
    assert list(columns["a"]) == ["one\ntwo"]
