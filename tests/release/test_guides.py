"""Each guide's recipe is run, and the figures in its text are compared with the result.

The large sweeps are cut down to the settings that the text quotes, and their neighbours.
"""

import re
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import probekit as pk
from release.pages import GUIDES, lay_out, program_of

pytestmark = pytest.mark.slow
# The guides that train on Python's own library give the figures of Python 3.11.
LIBRARY_SLACK = 0.01 if sys.version_info[:2] == (3, 11) else 0.15


class Guide:
    def __init__(self, page):
        self.name, self.text = page.stem, " ".join(page.read_text().split())

    def run(self, changes=None):
        result = pk.run(Path(f"{self.name}.yaml"), set=changes, workers=1, trust_code=True)
        assert set(result.cells["status"]) == {"ok"} and result.run["problems"] == []
        assert [finding for finding in result.findings if finding["kind"] == "problem"] == []
        return result

    def says(self, words, *values, slack=0.001):
        """The text has `words`, where each `#` is one of `values`, as it would be rounded."""
        pattern = re.escape(words).replace(r"\#", r"(-?\d+(?:\.\d+)?)")
        match = re.search(pattern, self.text)
        assert match, f"{self.name} does not say: {words}"
        for written, value in zip(match.groups(), values, strict=True):
            rounding = 0.5 * 10 ** -len(written.partition(".")[2])
            assert float(written) == pytest.approx(value, abs=rounding + slack), words


@pytest.fixture
def guide(request, tmp_path, monkeypatch):
    """The one that the test is named after."""
    name = request.node.name.removeprefix("test_").replace("_", "-")
    [page] = [page for page in GUIDES if page.stem == name]
    monkeypatch.chdir(tmp_path)
    lay_out(page)
    return Guide(page)


def mean(result, metric, **columns):
    return result.rows(metric, **columns)["value"].mean()


def means(result, metric, by, **columns):
    return result.rows(metric, **columns).groupby(by)["value"].mean()


def first_claim(result):
    return result.claims.loc[0, ["estimate", "low", "high"]]


def verdicts(result):
    return result.claims["verdict"].tolist()


def test_every_guide_is_run():
    assert [page for page in GUIDES if f"test_{page.stem.replace('-', '_')}" not in globals()] == []


def test_patch_activations(guide):
    result = guide.run()
    stream = means(result, "recovered", ["token", "layer"], arm="stream")
    guide.says("Up to layer 7, the stream at the repeated name restores over 0.9")
    assert stream["repeat"].loc[:7].min() > 0.9 and stream["last"].loc[9:].min() > 0.9
    assert stream[["object", "subject"]].abs().max() < 1e-3
    heads = means(result, "recovered", ["layer", "head"], arm="heads")
    guide.says("their # combinations", len(stream))
    guide.says("each of the # heads", len(heads))
    assert heads.idxmax() == (5, 5)
    guide.says("Head 5.5 restores the most, #,", heads.max())
    guide.says("Head 10.7 has #,", heads[10, 7])
    assert verdicts(result) == ["supported"]
    guide.says("difference by #, with a 95% interval of # to #", *first_claim(result))
    guide.says("The # pairs", result.claims.loc[0, "n"])


def test_trace_a_fact(guide):
    tokens = {"subject last": {"span": "subject", "take": "last"}, "last": -1}
    result = guide.run({"axes.layer": [0, 1, 2, 3, 8, 9, 10, 11], "axes.token": tokens})
    ends = (mean(result, "prob", arm=arm) for arm in ("clean", "corrupt"))
    guide.says("probability is # in the arm `clean`, and # in `corrupt`", *ends)
    stream, mlp, attention = (
        means(result, "recovered", ["token", "layer"], arm=arm)
        for arm in ("stream", "mlp", "attention")
    )
    guide.says("The # in the picture's corner", stream["last", 11])
    for row, token, recovered in [
        ("| the subject's last token, layer # | # |", "subject last", stream.drop("last")),
        ("MLPs | the subject's last token, around layer # | # |", "subject last", mlp),
        ("attention layers | the last token, around layer # | # |", "last", attention),
    ]:
        best_token, best_layer = recovered.idxmax()
        assert best_token == token
        guide.says(row, best_layer, recovered.max())
    guide.says("effect falls to # as soon as", mlp["subject last", 3])
    guide.says("the # shipped ones", result.claims.loc[0, "n"])
    assert verdicts(result) == ["supported"]


def test_steer(guide):
    result = guide.run({"axes.strength": [-2, 0, 1, 2, 4]})
    assert verdicts(result) == ["supported"]
    arms = means(result, "logit_diff", "arm", strength=2)
    guide.says("is # with the vector, and # on average", arms["sentiment"], arms["random"])
    hotel = result.outputs[result.outputs["input"].str.startswith("The hotel")]
    for strength in (-2, 0, 1, 4):
        [output] = hotel[hotel["strength"] == strength]["output"]
        scores = (mean(result, name, strength=strength) for name in ("sentiment", "log_perplexity"))
        first_line = output.strip().splitlines()[0]
        guide.says(f"| {strength} | # | # | {first_line} |", *scores)


def test_generate_judge_and_fit(guide):
    """The whole study takes minutes. This runs a part, and finds its direction again by hand."""
    sweeps = {"persona.interventions.add.strength": [0, 2], "random.interventions.add.random": [0]}
    result = guide.run(
        {f"arms.{path}.sweep": values for path, values in sweeps.items()}
        | {"data.limit": 3, "stages.write.data.limit": 5, "stages.write.samples": 2}
        | {"stages.write.max_new_tokens": 14, "stages.test.max_new_tokens": 4, "claims": []}
    )
    cell = {"arm": "persona", "strength": 0}
    outputs = result.outputs.query("stage == 'write' and arm == 'persona' and strength == 0")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    kept = {"cheerful": [], "gloomy": []}
    for row in outputs.dropna(subset="cheer").itertuples():
        if (row.cheer > 0.5) != (row.persona == "cheerful"):
            continue
        prompt = list(row.input_ids)
        answer = [token for token in row.output_ids if token != model.config.eos_token_id]
        with torch.no_grad():
            states = model.model(torch.tensor([prompt + answer]), output_hidden_states=True)
        kept[row.persona].append(states.hidden_states[16][0, len(prompt) :].mean(0))
    assert len(kept["cheerful"]) + len(kept["gloomy"]) < len(outputs)
    by_hand = torch.stack(kept["cheerful"]).mean(0) - torch.stack(kept["gloomy"]).mean(0)
    found = result.artifact("direction", **cell)["vector"]
    torch.testing.assert_close(found, by_hand, atol=1e-3, rtol=1e-3)


def test_remove_a_direction(guide):
    result = guide.run({"arms.removed.set": {}})  # its snippet, which is run too, does the export
    for arm in ("unedited", "removed", "random"):
        by_label = means(result, "logit_diff", "label", arm=arm)[["plural", "singular"]]
        guide.says(f"| `{arm}` | # | # | # |", *by_label, mean(result, "loss", arm=arm))
    assert verdicts(result) == ["supported"]
    guide.says("changes by #, with a 95% interval of # to #", *first_claim(result))


def test_probe(guide):
    def score(result, metric, **columns):
        [row] = result.rows(metric, **columns)[["value", "low", "high"]].to_numpy()
        return row

    result, gpt2 = guide.run(), {"arm": "pretrained"}
    assert verdicts(result) == ["supported", "supported"]
    guide.says("Its # sentences", len(result.rows("correct", **gpt2)))
    guide.says("in training | # (# to #) |", *score(result, "accuracy", **gpt2))
    first_block = mean(result, "site_accuracy", site="blocks.0.hook_resid_post", **gpt2)
    guide.says("first block alone | # |", first_block)
    guide.says("bag of the tokens | # |", mean(result, "bag_of_tokens_accuracy", **gpt2))
    untrained = mean(result, "accuracy", arm="random_weights")
    guide.says("random weights | # |", untrained, slack=0.01)  # CPUs differ on a sentence or two
    guide.says("majority class | # |", mean(result, "majority_accuracy", **gpt2))
    shuffled = result.rows("shuffled_accuracy", **gpt2)["value"]
    guide.says("# shuffles of the labels | # to # |", len(shuffled), shuffled.min(), shuffled.max())

    site = {"stages.read.probes.decodability.site": "hook_embed"}
    embeddings = guide.run(site | {"arms": {"pretrained": {}}, "claims": []})
    guide.says("They give # (# to #)", *score(embeddings, "accuracy"))


def test_find_a_circuit(guide):
    result = guide.run({"axes.share": [0.01, 0.05], "axes.draw": [0]})
    [known] = [f for f in result.findings if f["title"] == "Known heads among the best 200 edges"]
    found = result.tables["Known heads"].set_index("head")["found"]
    guide.says("touch # of the # known heads", found.sum(), len(found))
    assert found.index[~found].tolist() == ["a11.h9"]
    guide.says(re.search(r"also touch \d+ other heads", known["caption"])[0])
    for arm in ("largest", "helpful", "random"):
        guide.says(f"| `{arm}` | # | # |", *means(result, "faithfulness", "share", arm=arm))
    assert verdicts(result) == ["supported", "refuted"]
    guide.says("random 5% by #, with a 95% interval of # to #", *first_claim(result))


def test_intervene_in_training(guide):
    result = guide.run()
    for arm in ("control", "attention_frozen", "mlp_frozen"):
        losses = means(result, "val_loss", "step", last=False, arm=arm)
        guide.says(f"| `{arm}` | # | # |", losses[100], losses[250], slack=LIBRARY_SLACK)
    assert verdicts(result) == ["supported"]
    words = "ends # nats above `attention_frozen`, with a 95% interval of # to #"
    guide.says(words, *first_claim(result), slack=LIBRARY_SLACK)


def test_intervene_inside_trainer(guide):
    names = {}
    exec(program_of(Path("docs/guides/intervene-inside-trainer.md")), names)
    losses = names["losses"]
    for arm in losses:
        guide.says(f"| `{arm}` |" + " # |" * 6, *losses[arm].drop(2), slack=0.01)
    guide.says("is # nats behind", losses["ablated"][6] - losses["control"][6], slack=0.01)


def test_own_model(guide):
    result = guide.run()
    control = mean(result, "loss", arm="control")
    rise = means(result, "loss", "block", arm="removed") - control
    words = "is # nats a token. Removing the first block adds #, and removing the last adds #."
    guide.says(words, control, rise[0], rise[3], slack=LIBRARY_SLACK)
    assert verdicts(result) == ["supported"]
    _, low, high = first_claim(result)
    guide.says("interval of # to # for the difference", low, high, slack=LIBRARY_SLACK)


def test_write_a_plugin(guide):
    result = guide.run()
    same = means(result, "same_token", "bits")
    guide.says("Six bits keep nearly all of them, and four keep half")
    assert same[6] > 0.95 and same[4] == pytest.approx(0.5, abs=0.03)
    assert verdicts(result) == ["supported"]
    guide.says("eight bits keep #%", 100 * same[8])
