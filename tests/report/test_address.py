"""The page's address, and the tabs through which the tests see it in each browser."""

import pytest

from probekit.report.page import framed
from probekit.report.templates import script

pytestmark = pytest.mark.slow

BODY = """<!doctype html><select><option>a<option>b<option>c</select><input><output></output>
<a href="#x.letter=c">c</a> <a download="a.txt" href="data:,saved">save</a>"""
CHOOSING = """
const [menu, field, shown] = document.querySelectorAll("select, input, output");
menu.onchange = () => address.write("x.", [["letter", menu.value]]);
field.oninput = () => address.write("y.", [["word", field.value]], { amend: field.value.length > 1 });
shown.onclick = () => { throw new Error("thrown"); };
address.follow(() => (shown.textContent = address.read().get("x.letter") ?? "none"));
window.read = () => `${address.read()}`;
"""
PAGE = BODY + "<script>" + str(script("address.js")).replace("})();", CHOOSING + "})();</script>")


def test_each_choice_is_one_step_for_back(visit, tmp_path):
    (tmp_path / "page.html").write_text(PAGE)
    with visit(tmp_path / "page.html") as tab:
        tab.select("select", "b")
        tab.click_at(*tab.centre("input"))
        tab.type("abc")
        tab.press("Backspace")
        assert tab.address().endswith("#x.letter=b&y.word=ab")
        tab.evaluate("() => document.querySelector('select').onchange()")  # nothing new
        tab.back()
        assert tab.address().endswith("#x.letter=b")
        tab.back()
        assert tab.texts("output") == ["none"]
        tab.forward()
        assert tab.texts("output") == ["b"]
        tab.reload()
        assert tab.texts("output") == ["b"]


def test_a_notebooks_frame_keeps_choices_without_an_address(visit, tmp_path):
    (tmp_path / "page.html").write_text(framed(PAGE))
    with visit(tmp_path / "page.html") as tab:
        tab.enter_frame()
        tab.select("select", "b")
        assert tab.evaluate("() => window.read()") == "x.letter=b"


def test_a_tab_saves_resizes_and_notices_errors(visit, tmp_path):
    (tmp_path / "page.html").write_text(PAGE)
    with pytest.raises(AssertionError, match="thrown"), visit(tmp_path / "page.html") as tab:
        assert tab.saved("a[download]") == b"saved"
        tab.resize(800, 600)
        tab.dark()
        assert tab.evaluate("() => innerWidth") == 800
        tab.hover("input")
        assert tab.evaluate("() => document.querySelector('input').matches(':hover')")
        tab.click("output")
