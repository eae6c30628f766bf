"""An expression gives what Python gives, reaches only its row, and stays small."""

import builtins
import copy
import sys
import tracemalloc
from contextlib import contextmanager, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import probekit as pk
import tiny
from probekit.ground.options import validate
from probekit.recipe.axes import Grid
from probekit.recipe.tree import from_python, to_python
from probekit_basics.data.tables import Table

ROW = {"text": "a cat; a dog", "n": 7, "xs": [3, 1, 2], "d": {"k": "v", "j": 0}, "a name": 0.5}
seeded = settings(derandomize=True, max_examples=120, deadline=None, database=None)


def load(**options):
    return list(validate(Table, "table", options).load(tiny.tokenizer(), None).split())


def value_of(expression, row=ROW):
    return load(rows=[row], derive={"made": {"expr": expression}})[0]["made"]


def examples_by_cell(data, **more):
    seen = []

    def look(cell):
        seen.append(list(cell.examples))
        yield {"metric": "n", "value": 0}

    stages = {"s": {"probes": [look]}}
    pk.run({"data": {"use": "table", **data}, "stages": stages, "analyses": [], **more})
    return seen


@pytest.mark.parametrize(
    "expression",
    [
        "[part.strip().upper() for part in text.split(';') if part]",
        "[f'{y:02d}' for y in range(n + 1, 12)]",
        "f'{text!r:>20} {row[\"a name\"]:.2f} {n=}'",
        "{k: v for k, v in d.items() if v}",
        "sorted(xs, reverse=True)[:2] + [max(xs), min(3, n), sum(xs), -n ** 2 % 5]",
        "max(text.split(), key=len) if 1 < n <= 7 and not d['j'] else None",
        "row.get('absent', '-' * 3) + row['te' + 'xt'][::-1]",
        "len({x % 2 for x in xs} | {5}) + any(x in {1, 9} for x in xs)",
        "[a * b for a, b in zip(xs, reversed(xs)) for _ in [0, 1]]",
        "d['j'] or ' '.join(str(n) for n in xs).replace('1', 'one')",
    ],
)
def test_an_expression_has_pythons_value(expression):
    assert value_of(expression) == eval(expression, ROW | {"row": ROW})


def test_a_whole_number_is_read_as_pandas_saves_it():
    assert value_of("int(year)", {"text": "a", "year": "1990.0"}) == 1990


def test_a_dotted_path_and_the_count_of_tokens_are_read():
    assert value_of("[d.k, row.n, n_tokens('the cat sat')]") == ["v", 7, 3]


@pytest.mark.parametrize(
    "expression",
    [
        *("year == 1990", "1990 != year", "year > 5", "year * 2", "2 * delta", "text * 2"),
        *("year + 1", "year - 1", "year + year", "-year", "year in [1990, 1991]", "small < year"),
        *("max(small, year)", "sum([year])", "range(year)", "f'{small:02}'", "not flag"),
        *("1 if flag else 2", "[year] == [1990]", "{1990: 'a'}.get(year)", "text[small]"),
    ],
)
def test_a_cell_is_never_taken_for_its_number(tmp_path, expression):
    (tmp_path / "a.csv").write_text("text,year,small,delta,flag\na,1990,9,-1.5,0\n")
    with pytest.raises(pk.InputError, match=r'line 2: "made" fails: .*int\('):
        load(path=tmp_path / "a.csv", derive={"made": {"expr": expression}})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "n > 0 or txet"}, 'reads "txet".*Did you mean "text"'),
        ({"where": "lenght(text)"}, 'no function "lenght"'),
        ({"where": "n >"}, "not a Python expression"),
        ({"where": "n == 2"}, "keeps no row"),
        ({"where": "1 / n"}, 'row 2: `where` fails: division by zero. There, "n" is 0'),
        ({"derive": {"x": {"expr": "more.split()"}}}, 'row 1: "x" fails.*"more" has no value'),
        ({"derive": {"x": {"expr": "f'{more}'"}}}, "missing value"),
        ({"derive": {"x": {"expr": "[a for a, b in [[1, 2, 3]]]"}}}, "2 members"),
        (
            {"derive": {"x": {"expr": "text.spilt()"}}},
            'derive: an expression has no method.*"split"',
        ),
    ],
)
def test_an_error_names_the_row_and_the_column(options, message):
    with pytest.raises(pk.InputError, match=message):
        load(rows=[{"text": "a", "n": 1}, {"text": "b", "n": 0, "more": "x"}], **options)


NAMES = sorted({*dir(builtins), *ROW, "row", "n_tokens", "os", "sys"})
MEMBERS = sorted({name for kind in (str, list, dict, int, type, type(len)) for name in dir(kind)})
LEAVES = st.sampled_from(["text", "n", "xs", "d", "row", "0", "2", "10**9", "'{0.real}'", "'%s'"])


def _grown(parts):
    forms = st.sampled_from(
        [
            *("({0}).{m}", "({0}).{m}({1})", "({0}).{m}()", "{f}({0})", "{f}({0}, {1})", "{f}"),
            *("({0})[{1}]", "({0}) * ({1})", "({0}) ** ({1})", "({0}) % ({1})", "[{0}, {1}]"),
            *("[{0} for n in {1}]", "sorted({0}, key={f})", "(lambda: {0})()", "({0})({1})"),
        ]
    )
    return st.builds(
        lambda form, a, b, f, m: form.format(a, b, f=f, m=m),
        *(forms, parts, parts, st.sampled_from(NAMES), st.sampled_from(MEMBERS)),
    )


_WATCHED = []


@pytest.fixture(scope="module")
def watch():
    """`with watch() as events`: the files, modules and code that Python was asked for."""
    outward = ("open", "import", "exec", "os.", "subprocess.", "socket.")
    sys.addaudithook(lambda e, _: _WATCHED and e.startswith(outward) and _WATCHED[0].append(e))

    @contextmanager
    def watching():
        _WATCHED.append([])
        try:
            yield _WATCHED[0]
        finally:
            _WATCHED.clear()

    value_of("n")
    with watching() as events, open(__file__):  # noqa: PTH123
        assert events == ["open"]
    return watching


def is_data(value):
    if isinstance(value, list | dict):
        return all(map(is_data, [*value, *value.values()] if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


@pytest.mark.slow
@seeded
@given(st.recursive(LEAVES, _grown, max_leaves=5))
def test_any_expression_gives_plain_data_or_a_refusal_and_touches_nothing(watch, expression):
    row, options = copy.deepcopy(ROW), {"derive": {"made": {"expr": expression}}}
    with suppress(pk.InputError):
        table = validate(Table, "table", options | {"rows": [row]})
        with watch() as events:
            try:
                assert is_data(table.load(None, None).split()[0]["made"])
            finally:
                assert events == [] and row == ROW


@pytest.mark.parametrize(
    "expression",
    [
        *("open('notes.txt')", "__import__('os')", "import os", "text.__class__", "(n := 1)"),
        *("'{0.real}'.format(n)", "text.upper", "xs.append(1)", "lambda: 1", "len", "n; n"),
        *("sorted(xs, key=print)", "dict(**d)", "max(*xs)", "b'a'", "1 << 9", "(" * 300 + "1"),
    ],
)
def test_what_is_not_listed_is_refused(expression):
    with pytest.raises(pk.InputError):
        value_of(expression)


GROWTH = [
    *("'ab' * {n}", "xs * {n}", "[xs * 999] * {n}", "n ** {n}", "range({n})", "text.zfill({n})"),
    *("f'{{n:{n}}}'", "f'{{n:.{n}f}}'", "round(n, -{n})", "('a' * 9999).replace('a', 'b' * {n})"),
    *("('a' * {n}).join('b' * 9999)", "[0 for a in range(999) for b in range({n})]"),
]


@pytest.mark.slow
@settings(seeded, max_examples=40)
@given(st.sampled_from(GROWTH), st.integers(10**7, 10**30))
def test_a_huge_value_is_refused_before_it_is_made(form, size):
    tracemalloc.start()
    try:
        with pytest.raises(pk.InputError, match="too much time or memory"):
            value_of(form.format(n=size))
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


def test_growth_by_steps_or_over_many_rows_is_refused():
    doubled = {"c0": "text"} | {f"c{n + 1}": {"expr": f"c{n} + c{n}"} for n in range(60)}
    squared = {"c0": "n"} | {f"c{n + 1}": {"expr": f"c{n} * c{n}"} for n in range(60)}
    for rows, derive in ((1, doubled), (1, squared), (5000, {"x": {"expr": "'a' * 999999"}})):
        with pytest.raises(pk.InputError, match="too much time or memory"):
            load(rows=[ROW] * rows, derive=derive)


CODE = st.lists(st.sampled_from([*"'\"\\{}()#\n x", " or True", "n", "__axis0__"]), min_size=1)


@pytest.mark.slow
@settings(seeded, max_examples=60)
@given(CODE.map("".join))
def test_a_value_of_the_data_or_of_an_axis_is_never_code(value):
    derive = {
        "of_data": {"expr": "f'{cell}' + cell"},
        "bare": {"expr": "$word"},
        "quoted": {"expr": "'<$word>' + $word"},
    }
    rows = [{"text": "a", "n": 1, "cell": value}, {"text": "b", "n": 2, "cell": "other"}]
    data = {"rows": rows, "derive": derive, "where": "cell == $word"}
    [(_, filled)] = Grid(from_python(data), from_python({"word": {"one": value}}), len)
    [example] = load(**to_python(filled))
    assert [example[name] for name in derive] == [value * 2, value, f"<{value}>{value}"]


@pytest.mark.slow
def test_numbers_and_lists_of_axes_are_values_and_conditions_can_be_swept():
    rows = [{"text": "a", "n": 4}, {"text": "b", "n": 1}]
    where = {"sweep": {"square": "n == $k ** 2", "listed": "text in $some and n == ${k + 3}"}}
    seen = examples_by_cell({"rows": rows, "where": where}, axes={"k": [-2], "some": {"b": ["b"]}})
    assert sorted(example["text"] for [example] in seen) == ["a", "b"]
    for written in ("$code", "n_$code > 0"):
        with pytest.raises(pk.InputError, match="an axis is a value"):
            examples_by_cell({"rows": rows, "where": written}, axes={"code": ["n > 2"]})
