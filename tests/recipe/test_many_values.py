import pytest
from ruamel.yaml import YAML

import probekit as pk
from probekit.recipe import parsing


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [" + "1," * 200_000 + "]", "at most 200,000 values"),
        ("a: &a [" + "1," * 100_000 + "]\nb: *a", "Aliases expand"),
    ],
    ids=["written", "aliased"],
)
def test_too_many_values_are_refused_before_the_slow_parser_starts(monkeypatch, text, message):
    monkeypatch.delattr(YAML, "compose")
    with pytest.raises(pk.InputError, match=message):
        parsing.parse(text, "recipe.yaml")


def test_keys_and_commas_in_a_text_are_no_values(monkeypatch):
    monkeypatch.setattr(parsing, "MAX_VALUES", 4)
    text = f"a: '{'1,' * 9000}'\nb: {{c: 1}}\n"
    assert parsing.parse(text, "recipe.yaml") == {"a": "1," * 9000, "b": {"c": 1}}
    with pytest.raises(pk.InputError, match="at most 4 values"):
        parsing.parse("[1, 2, 3, 4]", "recipe.yaml")
