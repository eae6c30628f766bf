import tiny
from probekit import kit


def test_one_name_or_text_is_not_read_letter_by_letter():
    assert not kit.covers("lm_head.weight", "model.*")
    assert kit.covers("model.norm.weight", "model.norm")
    assert kit.not_added("model.norm") == ["model.norm"]
    assert tiny.model().codec.encode(tiny.TEXTS[0]) == tiny.ids(tiny.TEXTS[0]).tolist()
