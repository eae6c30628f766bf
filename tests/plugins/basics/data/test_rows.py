"""Rows that are made of rows: `each`, chats, shots, and the other ways to a table."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import probekit as pk
import tiny
from probekit import kit
from probekit.ground.options import validate
from probekit_basics.data.tables import Table

PAIRS = [{"q": f"q{n}", "a": f"a{n}", "kind": f"k{n % 6}"} for n in range(30)]
SHOTS = {"shots": 4, "of": "{q}={a} ", "then": "{q}="}


def load(**options):
    return validate(Table, "table", options).load(tiny.tokenizer(), None)


def columns(split, *names):
    return [tuple(example[name] for name in names) for example in split]


def shots_in(prompt):
    return re.findall(r"q(\d+)=a(\d+) ", prompt)


def test_each_makes_rows_that_share_a_group_and_keep_their_ids_under_where():
    rows = [{"text": "a", "xs": ["x", "y"]}, {"text": "b", "xs": ["z"], "id": "B", "group": "g"}]
    derive = {"x": {"each": "xs"}, "n": {"each": [1, 2]}}
    assert columns(load(rows=rows, derive=derive).split(), "id", "group", "x", "n") == [
        *[("0", "0", "x", 1), ("0#1", "0", "x", 2), ("0#2", "0", "y", 1), ("0#3", "0", "y", 2)],
        *[("B", "g", "z", 1), ("B#1", "g", "z", 2)],
    ]
    kept = load(rows=rows, derive=derive, where="n == 2", limit=1).split()
    assert columns(kept, "id", "group") == [("0#1", "0"), ("0#3", "0")]
    named = load(rows=rows, derive={"x": {"each": "xs"}}, id="{text}-{x}").split()
    assert columns(named, "id", "group") == [("a-x", "a-x"), ("a-y", "a-x"), ("b-z", "g")]


PARTS = {"expr": "w.split(';')"}
SIZE = {"expr": "len(k)"}


@pytest.mark.parametrize(
    ("derive", "where"),
    [
        ({"e": PARTS}, "k == 'a'"),
        ({"e": PARTS}, "w is not None and len(e) > 1"),
        ({"e": PARTS, "n": SIZE}, "n == 1"),
        ({"e": PARTS, "n": SIZE}, {"n": 1}),
        ({"e": PARTS, "k": {"expr": "k != 'a'"}}, "not k"),
        ({"m": {"each": "xs"}, "e": PARTS}, "k == 'a'"),
        ({"w": {"each": ["x;y", None]}, "e": PARTS}, "w and k == 'a'"),
        ({"p": SHOTS | {"shots": 1}, "e": PARTS}, "p.endswith('0=')"),
    ],
)
def test_a_row_that_where_drops_cannot_fail_in_another_column(derive, where):
    rows = [PAIRS[0] | {"k": "a", "w": "x;y", "xs": [1]}, PAIRS[1] | {"k": "bb", "xs": []}]
    split = load(rows=rows, derive=derive, where=where, text="q").split()
    assert columns(split, "id", "e") == [("0", ["x", "y"])]


@pytest.mark.parametrize("where", ["len(e) > 1", "text != 'c'"])
def test_a_row_that_where_keeps_or_cannot_judge_still_fails(where):
    rows = [{"text": "a", "w": "x;y"}, {"text": "b"}, {"text": "c"}]
    with pytest.raises(pk.InputError, match='row 2: "e" fails'):
        load(rows=rows, derive={"e": PARTS}, where=where)


def test_each_never_repeats_an_id_that_the_rows_have():
    rows = [{"text": "a", "id": "3"}, {"text": "b", "id": "3#1"}]
    assert len(load(rows=rows, derive={"n": {"each": [1, 2]}}).split()) == 4


def test_a_split_parts_neither_the_rows_of_one_row_nor_equal_texts():
    options = {"derive": {"who": {"each": ["x", "y", "z"]}}, "text": "{who} {q}", "test": 0.4}
    data, turned = (load(rows=rows * 2, **options) for rows in (PAIRS, PAIRS[::-1]))
    assert (len(data.split("train")), len(data.split("test"))) == (108, 72)
    assert not {*data.split("train").column("q")} & {*data.split("test").column("q")}
    assert {*data.split().column("q")} == {*turned.split().column("q")}


def test_a_chat_is_made_of_templates_and_a_cell_stays_text():
    chat = [{"role": "system", "content": "Be {{brief}}."}, {"role": "user", "content": "{q}?"}]
    [example] = load(rows=[{"q": "{q}"}], derive={"chat": chat}, text="chat").split()
    assert example["text"] == [
        {"role": "system", "content": "Be {brief}."},
        {"role": "user", "content": "{q}?"},
    ]


@pytest.mark.parametrize("division", [{"test": 0.3}, {"split": "part"}, {}])
def test_shots_come_from_train_and_never_from_the_rows_own_group(division):
    rows = [row | {"part": "test" if row["kind"] in ("k0", "k1") else "train"} for row in PAIRS]
    derive = {"text": SHOTS, "short": SHOTS | {"shots": 2}, "mixed": SHOTS | {"shuffle": "a"}}
    data = load(rows=rows, derive=derive, group="kind", **division)
    train = {example["q"][1:] for example in data.split("train")}
    for example in (example for split in data.splits.values() for example in split):
        shots, mixed = shots_in(example["text"]), shots_in(example["mixed"])
        asked = [q for q, _ in shots]
        assert example["text"] == "".join(f"q{n}=a{n} " for n in asked) + example["q"] + "="
        assert len({*asked}) == 4 and {*asked} <= train
        assert example["kind"] not in {f"k{int(n) % 6}" for n in asked}
        assert shots_in(example["short"]) == shots[:2]
        assert [q for q, _ in mixed] == asked and mixed != shots
        assert sorted(a for _, a in mixed) == sorted(asked)


def test_shots_follow_the_seed_and_show_neither_the_question_nor_one_row_twice():
    def prompts(seed):
        derive = {"who": {"each": ["x", "y"]}, "text": SHOTS}
        return load(rows=PAIRS[:5] + PAIRS[:1], derive=derive, seed=seed).split().column("text")

    assert prompts(0) == prompts(0) != prompts(1)
    assert all(sorted(q for q, _ in shots_in(p)) == list("1234") for p in prompts(0)[:2])


def test_where_chooses_the_shots_too_unless_it_reads_them():
    where = "kind in ['k0', 'k1'] and not text.endswith('q0=')"
    data = load(rows=PAIRS, derive={"text": SHOTS}, where=where, test=3)
    prompts = [text for split in data.splits.values() for text in split.column("text")]
    assert len(prompts) == 9
    assert {int(q) % 6 for text in prompts for q, _ in shots_in(text)} == {0, 1}


def test_shots_may_be_the_turns_of_a_chat():
    ask, reply = {"role": "user", "content": "{q}"}, {"role": "assistant", "content": "{a}"}
    derive = {"text": {"shots": 1, "of": [ask, reply], "then": [ask]}}
    chat = load(rows=PAIRS[:2], derive=derive).split()[0]["text"]
    assert [turn["content"] for turn in chat] == ["q1", "a1", "q0"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"derive": {"text": SHOTS}, "limit": 4}, "row 1 needs 4 shots, and only 3"),
        ({"derive": {"text": SHOTS}, "split": "kind"}, 'from the split "train"'),
        ({"derive": {"text": SHOTS | {"shuffle": "kind"}}}, "`of` does not read"),
        ({"derive": {"text": SHOTS | {"of": "q"}}}, "`of` reads no column"),
        ({"derive": {"text": SHOTS, "group": "kind"}}, "before the first few-shot"),
        ({"derive": {"text": {"shots": 2}}}, "`shots`, `of` and `then`"),
        ({"derive": {"text": {"each": "q"}}}, 'row 1: "q" is not a list'),
        ({"derive": {"e": {"expr": "[]"}, "text": {"each": "e"}}}, "would be lost"),
        ({"derive": {c: {"each": list(range(600))} for c in "xy"}}, "10,800,000 rows"),
        ({"derive": {"text": [{"role": "user", "content": "q"}]}}, 'write "{q}"'),
        ({"derive": {"text": [{"role": "user", "content": "{qq}"}]}}, 'no column "qq"'),
        ({"derive": {"text": [{"role": "user"}]}}, 'needs the option "derive.text.content"'),
    ],
)
def test_what_cannot_be_made_names_the_cause(options, message):
    with pytest.raises(pk.InputError, match=message):
        load(rows=PAIRS, **options)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        (
            "a.txt",
            '"Go," he said.\r\n\r\n a;b\tc,\r\n"Go."',
            ['"Go," he said.', " a;b\tc,", '"Go."'],
        ),
        ("a.csv", "text\nIt rained, so\nNo\n", ["It rained, so", "No"]),
        ("a.csv", 'No\n"It rained, so"\n', ["No", "It rained, so"]),
        ("a.txt", "text\nword\n", ["text", "word"]),
        ("a.csv", "No,,\nYes,,\n", ["No", "Yes"]),
    ],
)
def test_one_named_column_is_a_line_a_row(tmp_path, name, content, texts):
    (tmp_path / name).write_bytes(content.encode())
    assert load(path=tmp_path / name, columns="text").split().column("text") == texts


def test_a_table_of_several_columns_is_not_read_as_lines(tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,1\n")
    with pytest.raises(pk.InputError, match="2 cells for 1 columns"):
        load(path=tmp_path / "a.csv", columns="text")


@pytest.mark.parametrize("indent", [None, 2])
def test_an_object_of_records_is_a_row_for_each_key(tmp_path, indent):
    records = {"lemon": {"colour": "yellow"}, "007": {"colour": "black"}}
    for content, field in ((records, None), ({"version": 1, "things": records}, "things")):
        (tmp_path / "a.json").write_text(json.dumps(content, indent=indent))
        split = load(path=tmp_path / "a.json", field=field, text="{id}: {colour}").split()
        assert columns(split, "id", "text") == [("lemon", "lemon: yellow"), ("007", "007: black")]


def test_one_row_of_objects_is_not_taken_for_records(tmp_path):
    (tmp_path / "a.json").write_text('{"rewrite": {"subject": "a cat"}}')
    assert load(path=tmp_path / "a.json", text="rewrite.subject").split().column("id") == ["0"]


CONTENT = b"text\tlabel\nthe cat, sat\t007\n"
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch, tmp_path):
    """On loopback. It has one file, and lists the requests in `asked`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            served.asked.append(self.path)
            self.send_response(200 if self.path.startswith("/my%20rows.tsv") else 404)
            self.end_headers()
            self.wfile.write(CONTENT)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("PROBEKIT_CACHE", str(tmp_path))
    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.asked, served.url = [], f"http://127.0.0.1:{served.server_port}/my%20rows.tsv"
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield served
        served.shutdown()


def test_a_url_is_downloaded_once_and_again_if_its_copy_is_damaged(server, tmp_path):
    table, cache = Table(url=server.url, sha256=SHA256.upper()), kit.Cache(tmp_path / "of a run")
    for _ in range(2):
        assert columns(table.load(None, cache).split(), "text", "label") == [
            ("the cat, sat", "007")
        ]
    assert len(server.asked) == 1
    next(tmp_path.glob("data/[!.]*.tsv")).write_text("text\nother\n")
    assert table.load(None, cache).split().column("label") == ["007"] and len(server.asked) == 2


def test_a_url_is_read_where_the_cache_cannot_be_written(server, tmp_path):
    (tmp_path / "data").touch()
    data = Table(url=server.url, sha256=SHA256).load(None, kit.Cache(tmp_path / "of a run"))
    assert data.split().column("label") == ["007"]


def test_another_file_or_none_is_refused_and_not_kept(server, tmp_path):
    with pytest.raises(pk.InputError, match=f"has the SHA-256 {SHA256}"):
        Table(url=server.url, sha256="a" * 64).load(None, kit.Cache(tmp_path))
    with pytest.raises(pk.InputError, match=r"Could not download .*/no\.tsv: .*404"):
        gone = server.url.replace("my%20rows.tsv", "no.tsv?token=hunter2")
        Table(url=gone, sha256=SHA256).load(None, kit.Cache(tmp_path))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    for options in ({"url": server.url}, {"url": (tmp_path / "a.csv").as_uri(), "sha256": SHA256}):
        with pytest.raises(pk.InputError, match=r"go together|starts with https"):
            load(**options)


@pytest.mark.slow
def test_a_key_in_an_address_is_in_no_file_of_the_result(server, tmp_path):
    data = {"use": "table", "url": f"{server.url}?token=hunter2", "sha256": SHA256}
    stages = {"read": {"use": "forward", "probes": ["loss"]}}
    pk.run(
        {"model": tiny.model(), "data": data, "stages": stages, "analyses": []}, tmp_path / "out"
    )
    files = [path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert any(b"my%20rows.tsv" in file for file in files)
    assert not any(b"hunter2" in file for file in files)
