import re

import pytest

from probekit.authoring import reference
from probekit.components.registry import KINDS, installed, load


@pytest.fixture(scope="module")
def page():
    return "\n".join(reference.markdown())


@pytest.fixture(scope="module")
def sections(page):
    """Each heading's anchor, with the texts under it. A model and a data set are both `hf`."""
    texts = {}
    for heading, text in re.findall(r"(?ms)^##+ ([^\n]+)\n(.*?)(?=^#|\Z)", page):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        texts.setdefault(anchor, []).append(text)
    return texts


def listed(text):
    return set(re.findall(r"(?m)^- `(\w+)` \(", text))


def test_every_option_has_a_meaning(sections):
    bare = [
        f"{anchor}: {option}"
        for anchor, texts in sections.items()
        for option in re.findall(r"(?m)^- `(\w+)` \(.*\):$", "".join(texts))
    ]
    assert bare == []


def test_a_plugins_options_are_under_it_or_its_kind_or_one_link_away(sections):
    for kind in KINDS:
        for name, [point] in installed()[kind].items():
            fields = load(kind, point).model_fields
            wanted = {field.alias or key for key, field in fields.items()}
            shown = []
            for text in sections[name]:
                links = re.findall(r"\]\(#([\w-]+)\)", text.partition("- Also ")[2])
                texts = [text, *(sections[anchor][0] for anchor in [kind, *links])]
                shown.append(listed("\n".join(texts)))
            assert wanted in shown, name


@pytest.mark.parametrize("option", ["occurrence", "any_model", "derive", "held_out", "after_steps"])
def test_a_nested_or_inherited_option_is_described_once(page, option):
    assert page.count(f"\n- `{option}` (") == 1


@pytest.mark.parametrize("option", ["says", "subject_to", "from", "fill", "figures", "font_size"])
def test_it_covers_what_is_no_plugin(page, option):
    assert option in listed(page)


def test_a_default_alone_tells_an_integer_from_a_number(sections):
    [text] = sections["generate"]
    assert "- `max_new_tokens` (`32`)" in text and "- `top_p` (`1.0`)" in text
    assert "- `top_k` (integer)" in text and "- `stop` (texts)" in text


def test_the_terminal_shows_nested_and_inherited_options_in_place():
    lines = list(reference.details("scale"))
    assert "  factor: number (required)" in lines
    assert "  positions.shift: integer = 0" in lines and "  after_steps: integer" in lines
