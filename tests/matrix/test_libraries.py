"""The answer is the one that the owning library gives: transformers, PEFT and sae-lens."""

import copy
import warnings

import pytest
import torch

import probekit as pk
import tiny
from matrix.cases import autoencoder, cases, created, needed, refusal, written
from matrix.subjects import EOS, KINDS, NEW_TOKENS, OPENING, ids, marked, subject
from matrix.ways import JOINED
from probekit.model import runner_of

GENERATORS = ["learned", "rotary", "encoder_decoder", "peft"]


def measured(made, rows, stage):
    stages = {"only": stage | {"inputs": made.inputs}}
    with warnings.catch_warnings(action="ignore"):
        result = pk.run({"model": made.model, "data": rows, "stages": stages, "analyses": []})
    assert not result.run["cells"][0]["error"]
    return result


def generated(made, texts):
    """By transformers, up to EOS."""
    side = "right" if made.kind == "encoder_decoder" else "left"
    batch = made.model.tokenizer(texts, return_tensors="pt", padding=True, padding_side=side)
    forced = len(made.opening[1:])
    made_ids = made.model.module.generate(
        input_ids=batch["input_ids"],
        attention_mask=batch["attention_mask"],
        max_new_tokens=NEW_TOKENS + forced,
    )
    rows = made_ids[:, len(made.opening) or batch["input_ids"].shape[1] :].tolist()
    return [row[: [*row, EOS].index(EOS)] for row in rows]


@pytest.mark.parametrize("kind", GENERATORS)
def test_a_generate_stage_gives_the_tokens_of_generate_and_scores_them(kind):
    made = subject(kind)
    expected = generated(made, [row["text"] for row in made.rows()])
    texts = [" ".join(tiny.VOCABULARY[token] for token in output) for output in expected]
    rows = [r | {"reference": text or "home"} for r, text in zip(made.rows(), texts, strict=True)]
    stage = {"use": "generate", "max_new_tokens": NEW_TOKENS, "probes": ["exact_match"]}
    result = measured(made, rows, stage)
    assert result.outputs["output_ids"].tolist() == expected
    share = sum(map(bool, texts)) / len(texts)
    assert result.rows("exact_match")["value"].item() == pytest.approx(share)


@pytest.mark.parametrize(
    "kind", [k if k == "learned" else pytest.param(k, marks=pytest.mark.slow) for k in GENERATORS]
)
def test_every_intervention_acts_in_generate_as_in_our_own_decoding(kind):
    made, differing = subject(kind), []
    texts, others = ([row[name] for row in made.rows()[:4]] for name in ("text", "other"))
    for case in cases("interventions"):
        if case.trains or refusal(case, made):
            continue
        items = [*needed(case, made), written(case, made)]
        if "source" in case.options:  # transformers is given no columns
            items[-1]["source"] = others
        items = [created("interventions", item) for item in items]
        with (
            runner_of(made.model).added.temporary(),
            made.model.intervene(*items, data=made.rows()),
        ):
            ours = made.model.generate_ids(texts, NEW_TOKENS)
            if kind == "rotary" and case.use == "cache_swap":
                with pytest.raises(pk.InputError, match="use up the model's sliding window"):
                    generated(made, texts)
                theirs = [generated(made, [text])[0] for text in texts]
            else:
                theirs = generated(made, texts)
            if theirs != ours:
                differing.append(case.name)
    assert not differing


@pytest.mark.parametrize("kind", GENERATORS)
@torch.no_grad()
def test_the_loss_of_a_target_is_the_models_own(kind):
    made, expected = subject(kind), []
    for row in made.rows():
        prompt, target = ids(row["text"]), ids(row["said"])
        if made.opening:
            given = {"decoder_input_ids": made.opening + target[:-1]}
            given |= {"input_ids": prompt, "labels": [-100] * len(made.opening[1:]) + target}
        else:
            given = {"input_ids": prompt + target, "labels": [-100] * len(prompt) + target}
        given = {name: torch.tensor([tokens]) for name, tokens in given.items()}
        expected.append(made.model.module(**given).loss.item())
    stage = {"use": "forward", "probes": [{"use": "loss", "target": "said"}]}
    found = measured(made, made.rows(), stage).rows("loss")["value"].tolist()
    assert found == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("kind", marked(KINDS))
@torch.no_grad()
def test_logit_diff_is_that_of_a_plain_call(kind):
    made, expected = subject(kind), []
    for row in made.rows():
        logits = made.hooked(row["text"], "<branch>")[1][0, -1 if made.generates else -2]
        expected.append((logits[ids(row["answer"])] - logits[ids(row["distractor"])]).item())
    result = measured(made, made.rows(), {"use": "forward", "probes": ["logit_diff"]})
    assert result.rows("logit_diff")["value"].tolist() == pytest.approx(expected, abs=2e-4)


@torch.no_grad()
def test_an_adapters_folder_answers_as_peft_does_with_the_tokenizer_saved_beside_it(tmp_path):
    made = subject("peft")
    tuned = copy.deepcopy(made.model.module)
    tuned.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    tuned.save_pretrained(tmp_path / "tuned", save_embedding_layers=False)
    tuned.unload().save_pretrained(tmp_path / "base")
    tiny.tokenizer(chat_template=JOINED).save_pretrained(tmp_path / "base")
    tiny.tokenizer(chat_template=f"{OPENING} {JOINED}").save_pretrained(tmp_path / "tuned")
    found = pk.wrap(tmp_path / "tuned", chat=True).logits("the cat sat")[:, -1]
    expected = made.model.module(tiny.ids(f"{OPENING} the cat sat")).logits[:, -1]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("standard", {}), ("topk", {"k": 5}), ("temporal", {"n_heads": 2, "bottleneck_factor": 4})],
)
@pytest.mark.parametrize("kind", marked(KINDS))
@torch.no_grad()
def test_the_model_gets_the_reconstruction_of_sae_lens(kind, architecture, config):
    made = subject(kind)
    sae, texts = autoencoder(made.name("<branch>"), architecture, **config), made.rows()[:3]
    item = pk.intervention("sae", site=made.name("<branch>"), sae=sae, error=False, centre=False)
    model = made.in_python
    with runner_of(model).added.temporary(), model.intervene(item):
        found = model.logits(texts)
    for row, example in zip(found, texts, strict=True):
        expected = made.hooked(example["text"], "<branch>", sae)[1][0]
        torch.testing.assert_close(row[: len(expected)], expected, atol=2e-4, rtol=1e-3)
