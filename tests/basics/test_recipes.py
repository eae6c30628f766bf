"""The two general recipes and the Python page, on the real models."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import probekit as pk

ROOT = Path(__file__).parents[2]
CLEAN = "When John and Mary went to the shops, John gave the bag to"
CORRUPT = "When John and Mary went to the shops, Mary gave the bag to"


@pytest.fixture(scope="module")
def gpt2():
    return pk.wrap("openai-community/gpt2", bos=True)


@pytest.fixture(scope="module")
def first_pair(tmp_path_factory):
    out = tmp_path_factory.mktemp("ioi")
    return pk.run("ioi_patching", out, set={"data.limit": 1}, workers=1)


def test_ioi_patching_draws_both_heat_maps_and_claims_nothing_from_one_pair(first_pair):
    assert first_pair.run["problems"] == [] and len(first_pair.figures) == 2
    assert set(first_pair.claims["verdict"]) == {"inconclusive"}
    assert first_pair.rows("logit_diff", arm="clean")["value"].item() == pytest.approx(
        3.337, abs=1e-3
    )


@pytest.mark.parametrize(
    ("key", "arm", "x"), [("resid_pre", "stream", "position"), ("head_z", "heads", "head")]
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


def test_an_answer_that_has_lost_its_leading_space_is_refused(gpt2):
    data = [{"text": CLEAN, "answer": "Mary", "distractor": "John"}]
    stages = {"read": {"use": "forward", "probes": ["logit_diff"]}}
    with pytest.raises(pk.InputError, match='Write " Mary"'):
        pk.run({"version": 1, "model": gpt2, "data": data, "stages": stages})


def test_steering_runs_small_with_its_controls_and_texts(gpt2):
    small = {"model": gpt2, "data.limit": 3, "axes.strength": [-2, 0, 2]}
    small |= {
        "stages.write.max_new_tokens": 2,
        "arms.random.set.interventions.add.random.sweep": [0, 1],
    }
    result = pk.run("steering", set=small)
    assert result.run["problems"] == [] and len(result.figures) == 3
    assert len(result.rows("logit_diff")) == 3 * 3 * 3 and len(result.outputs) == 3 * 3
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
def test_the_snippets_of_the_python_page_run_in_order():
    page = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    snippets = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {"__name__": "__main__"}
    exec("\n".join(snippets), names)
    assert names["pooled"]["blocks.2.hook_resid_post"].shape == (100, 768)
