"""The general recipes and the Python page, on the real models."""

import csv
import json
import re
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

import probekit as pk
from places import ROOT

CLEAN = "When John and Mary went to the shops, John gave the bag to"
SUBJECT = {"site": "hook_embed", "positions": {"span": "subject"}}
CORRUPT = "When John and Mary went to the shops, Mary gave the bag to"


@pytest.fixture(scope="module")
def gpt2():
    return pk.wrap("openai-community/gpt2", bos=True)


@pytest.fixture(scope="module")
def first_pair(tmp_path_factory):
    out = tmp_path_factory.mktemp("ioi")
    numbered = {"data.limit": 1, "axes.token": {"range": [0, 15]}, "claims": []}
    return pk.run("ioi_patching", out, set=numbered, workers=1)


def test_ioi_patching_draws_both_heat_maps(gpt2):
    small = {"model": gpt2, "data.limit": 1, "axes.layer": [4, 9], "claims": []}
    small["arms.heads.interventions.patch.heads.sweep"] = [6, 9]
    result = pk.run("ioi_patching", set=small)
    assert result.run["problems"] == [] and len(result.figures) == 2
    assert result.rows("logit_diff", arm="clean")["value"].item() == pytest.approx(3.337, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "arm", "x"), [("resid_pre", "stream", "token"), ("head_z", "heads", "head")]
)
def test_ioi_patching_gives_transformer_lens_matrices(first_pair, outside_data, key, arm, x):
    expected = np.array(json.loads((outside_data / "ioi_gpt2.json").read_text())[key]["logit_diff"])
    found = first_pair.rows("logit_diff", arm=arm).pivot(index="layer", columns=x, values="value")
    print("largest difference", np.abs(found.to_numpy() - expected).max())
    np.testing.assert_allclose(found.to_numpy(), expected, atol=1e-3, rtol=0)


def test_a_whole_patch_of_resid_mid_restores_gpt2s_clean_answer(gpt2):
    patch = pk.intervention("patch", source=[CLEAN], site="blocks.5.hook_resid_mid")
    with torch.no_grad(), gpt2.intervene(patch):
        mary, john = gpt2.logits(CORRUPT)[0, -1, [5335, 1757]]
    assert (mary - john).item() == pytest.approx(3.337, abs=1e-3)


def test_ioi_patching_names_the_same_tokens_in_templates_of_any_length(gpt2):
    small = {"model": gpt2, "axes.layer": [4], "claims": [], "analyses": []}
    small["arms.heads.interventions.patch.heads.sweep"] = [0]
    found = pk.run("ioi_patching", set=small).rows("logit_diff", token="repeat")["value"]
    rows = list(csv.DictReader((ROOT / "recipes/data/ioi.csv").open(encoding="utf-8")))[::5]
    expected, net, lengths = [], gpt2.module, set()
    for row in rows:
        clean, corrupt = (
            torch.tensor([[50256, *gpt2.tokenizer.encode(row[name])]])
            for name in ("clean", "corrupt")
        )
        at = int((clean != corrupt)[0].nonzero())  # the repeated name is all that differs
        stream = net(clean, output_hidden_states=True).hidden_states[4][0, at]
        with net.transformer.h[3].register_forward_hook(partial(put_at, at, stream)):
            logits = net(corrupt).logits[0, -1]
        [answer], [distractor] = (gpt2.tokenizer.encode(row[k]) for k in ("answer", "distractor"))
        expected.append((logits[answer] - logits[distractor]).item())
        lengths.add(clean.shape[1])
    assert len(lengths) > 2 and found[::5].tolist() == pytest.approx(expected, abs=1e-3)


def put_at(position, value, module, arguments, output):
    output = output.clone()
    output[0, position] = value
    return output


@pytest.mark.slow
@torch.no_grad()
def test_causal_tracing_equals_hooks_written_by_hand(gpt2):
    model = pk.wrap(gpt2.module, gpt2.tokenizer)
    small = {"model": model, "data.limit": 2, "axes.layer": [1, 9], "claims": [], "recovered": []}
    small |= {"analyses": [], "interventions": [{"use": shifted, "id": "noise", **SUBJECT}]}
    result, net = pk.run("causal_tracing", set=small), model.module
    fact = json.loads((ROOT / "recipes/data/facts.json").read_text())[1]
    ids = torch.tensor([model.tokenizer.encode(fact["template"].format(fact["subject"]))])
    size, blocks = len(model.tokenizer.encode(fact["subject"])), net.transformer.h
    cells = {
        ("stream", 1, "subject last"): ([blocks[1]], size - 1),
        ("stream", 9, "last"): ([blocks[9]], -1),
        ("mlp", 1, "subject first"): ([block.mlp for block in blocks[:4]], 0),
        ("attention", 9, "next"): ([block.attn.c_proj for block in blocks[7:]], size),
    }
    for (arm, layer, token), (modules, at) in cells.items():
        clean = []
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(
                    module.register_forward_hook(
                        lambda _, a, out, at=at, kept=clean: kept.append(out[0, at])
                    )
                )
            net(ids)
        embedded = net.transformer.wte(ids)
        embedded[:, :size] = shifted(embedded[:, :size], None)
        with ExitStack() as hooks:
            for module, value in zip(modules, clean, strict=True):
                hooks.enter_context(module.register_forward_hook(partial(put_at, at, value)))
            p = net(inputs_embeds=embedded).logits[0, -1].softmax(0)
        found = result.rows("prob", arm=arm, layer=layer, token=token, example="1")["value"].item()
        assert found == pytest.approx(p[model.tokenizer.encode(fact["answer"])].item(), rel=2e-3)


def shifted(x, context):
    """A corruption that a hook can repeat."""
    return x + 0.4 * torch.arange(768).sin()


@pytest.mark.parametrize("name", ["ioi_patching", "causal_tracing", "steering"])
def test_a_general_recipe_is_under_50_lines_without_its_claims(name):
    text = (ROOT / f"recipes/{name}.yaml").read_text()
    assert text[: text.index("\nclaims:")].count("\n") + 1 < 50


def test_an_answer_that_has_lost_its_leading_space_gets_it_back(gpt2):
    data = [{"text": CLEAN, "answer": "Mary", "distractor": "John"}]
    stages = {"read": {"use": "forward", "probes": ["logit_diff"]}}
    with pytest.warns(UserWarning, match="A space was put before"):
        result = pk.run(
            {"version": 1, "model": gpt2, "data": data, "stages": stages, "analyses": []}
        )
    assert result.metrics["value"].item() == pytest.approx(3.337, abs=1e-3)


def test_steering_runs_small_with_its_controls_and_texts(gpt2):
    small = {"model": gpt2, "data.limit": 3, "axes.strength": [-2, 0, 2, 4]}
    small |= {
        "stages.write.max_new_tokens": 2,
        "arms.random.set.interventions.add.random.sweep": [0, 1],
    }
    result = pk.run("steering", set=small)
    assert result.run["problems"] == [] and len(result.figures) == 5
    assert len(result.rows("logit_diff")) == 3 * 4 * 3 and len(result.outputs) == 3 * 4
    assert result.rows("kl", strength=0)["value"].abs().max() < 1e-5


@pytest.mark.slow
def test_a_real_chat_model_decodes_as_the_library_does():
    model = pk.wrap("HuggingFaceTB/SmolLM2-135M-Instruct", system="Be brief.")
    questions, expected = ["What is the capital of France?", "Say hi."], []
    for question in questions:
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        given = model.tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        made = model.module.generate(**given, max_new_tokens=8, do_sample=False)
        new = made[0, given["input_ids"].shape[1] :]
        expected.append(model.tokenizer.decode(new, skip_special_tokens=True))
    assert model.generate(questions, 8) == expected


@pytest.mark.slow
def test_the_snippets_of_the_python_page_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    snippets = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {"__name__": "__main__"}
    exec("\n".join(snippets), names)
    assert names["pooled"]["blocks.2.hook_resid_post"].shape == (100, 768)
