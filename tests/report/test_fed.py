"""What was fed, and the notes, in `probekit check` and in the report."""

import pytest

RECIPE = """
model: {use: hf, name: distilbert/distilgpt2, pretrained: false, config: {n_layer: 1, n_embd: 12}}
data: [{text: "<b>Madrid</b> 法 lies in", subject: Madrid, answer: Spain, distractor: " Peru"}]
stages: {read: {use: forward, probes: [logit_diff]}}
interventions: [{use: ablate, sample: 5, site: blocks.0.hook_mlp_out, positions: {span: subject}}]
"""


def test_check_shows_the_tokens_with_the_edited_ones_and_the_answers(probekit, tmp_path):
    (tmp_path / "r.yaml").write_text(RECIPE, encoding="utf-8")
    said = probekit("check", "r.yaml", "--tokens").output
    assert "<|b|>|«Mad»|«rid»|</" in said and "answer: ·Spain" in said
    assert "\ufffd" not in said and "b3" in said.lower()  # 法 is E6 B3 95, over several tokens
    assert "`sample` of ablate has no effect" in said and "A space was put" in said


@pytest.mark.slow
def test_the_report_shows_them_too_as_text(probekit, browse, tmp_path):
    (tmp_path / "r.yaml").write_text(RECIPE, encoding="utf-8")
    assert "has no effect" in probekit("run", "r.yaml", "--out", "out").output
    with browse(tmp_path / "out/report.html") as page:
        assert page.locator("#fed .pieces .edited").all_inner_texts() == ["Mad", "rid"]
        assert page.locator("#fed .pieces .answer").all_inner_texts() == ["·Spain", "·Peru"]
        assert page.locator("#notes li").count() == 2 and not page.locator("main b").count()
