import json
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import probekit as pk
import tiny
from probekit_weights import export

IDS = tiny.ids(tiny.TEXTS[0])
DIRECTION = torch.linspace(-1, 2, tiny.WIDTH).tolist()
LORA = pk.intervention("lora", rank=2, strength=0.5)
slow = pytest.mark.slow


@pytest.fixture
def base(tmp_path):
    tiny.module(n_layer=1).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def adapted(base):
    model = pk.wrap(base)
    with model.intervene(LORA):
        for parameter in model.added.parameters():
            parameter.data.normal_(std=0.3)
    return model


def logits_of(folder, base=None):
    net = AutoModelForCausalLM.from_pretrained(base or folder)
    return (PeftModel.from_pretrained(net, folder) if base else net)(IDS).logits


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Bias(pk.Edit):
    """A stranger's edit, with its form as weights."""

    saved: float = 1

    def edit(self, x, context):
        return x + torch.tensor(DIRECTION)

    def attach(self, hooks):
        super().attach(hooks)
        name, shift = f"{self.site[0]}.bias", self.saved * torch.tensor(DIRECTION)
        hooks.as_weights(lambda weights: {name: weights[name] + shift})


class Wipe(pk.Intervention):
    def attach(self, hooks):
        hooks.overwrite(hooks.model.transformer.wpe.weight, torch.zeros(()))


@pytest.mark.parametrize("merge", [None, True])
def test_a_lora_is_an_adapter_or_is_merged_and_no_file_says_where_it_came_from(base, merge):
    model, out = adapted(base), base.parent / "out"
    model.config.trained_on = str(base / "private.csv") if merge else None
    model.tokenizer.init_kwargs["token"] = "hf_secret"
    with model.intervene(LORA):
        expected = model.logits(IDS)
        export(model, out, merge=merge)
    assert (out / "adapter_config.json").exists() != bool(merge)
    assert_close(logits_of(out, None if merge else base), expected, atol=1e-4, rtol=0)
    assert AutoTokenizer.from_pretrained(out)(tiny.TEXTS[0]).input_ids == IDS[0].tolist()
    for secret in (base.parent.name, "hf_secret"):
        assert not [path for path, held in files(out).items() if secret.encode() in held]


@pytest.mark.parametrize("change", ["weight", "setting"])
def test_an_adapter_is_merged_if_its_base_has_changed(base, change):
    model, out = adapted(base), base.parent / "out"
    if change == "weight":
        model.transformer.wpe.weight.data[-1] += 1  # which no short text would show
    else:
        model.config.resid_pdrop = 0.3
    with model.intervene(LORA):
        with pytest.raises(pk.InputError, match="an adapter would lose that"):
            export(model, out, merge=False)
        export(model, out)
        assert_close(logits_of(out), model.logits(IDS), atol=1e-4, rtol=0)


@slow
@pytest.mark.parametrize("merge", [None, True])
def test_a_model_that_came_with_an_adapter_keeps_it(base, merge):
    config = LoraConfig(target_modules=["c_fc"], fan_in_fan_out=True, init_lora_weights=False)
    net = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    expected, out = net(IDS).logits, export(pk.wrap(net), base.parent / "out", merge=merge)
    assert_close(logits_of(out, None if merge else base), expected, atol=1e-4, rtol=0)
    assert torch.equal(net(IDS).logits, expected)
    assert not any(base.parent.name.encode() in held for held in files(out).values())


@pytest.mark.parametrize(
    "item",
    [
        Bias(site="transformer.h.0.mlp.c_proj"),
        Wipe(),
        pk.intervention("hash_reseed", site="transformer.wte"),
    ],
    ids=lambda item: item.use,
)
@pytest.mark.slow
def test_any_intervention_with_a_form_as_weights_is_exported(item, tmp_path):
    model, freeze = tiny.model(n_layer=1), pk.intervention("freeze", parameters="lm_head")
    with model.intervene(item, freeze):
        expected = model.logits(IDS)
        export(model, tmp_path / "python")
    recipe = {"model": model, "data": tiny.TEXTS, "interventions": [item], "analyses": []}
    result = pk.run(recipe | {"stages": {"read": {"probes": ["export"]}}}, tmp_path / "run")
    for folder in (tmp_path / "python", result.artifact("export").folder):
        assert_close(logits_of(folder), expected, atol=1e-4, rtol=0)
    assert (expected - model.logits(IDS)).abs().max() > 0.1


@pytest.mark.parametrize(
    ("item", "words"),
    [
        (pk.intervention("scale", id="half", site="lm_head", factor=0.5), "half has no form"),
        (pk.intervention("cache_swap", content={"texts": ["a cat"]}), "cache_swap has no form"),
        (Bias(site="transformer.h.0.mlp.c_proj", saved=2), "form as weights of bias may be wrong"),
    ],
)
def test_an_edit_without_a_true_form_is_refused_and_the_last_export_stays(item, words, tmp_path):
    model = tiny.model(n_layer=1)
    export(model, tmp_path / "out")
    before = files(tmp_path)
    with pytest.raises(pk.InputError, match=words), model.intervene(item):
        export(model, tmp_path / "out")
    assert files(tmp_path) == before and [path.name for path in tmp_path.iterdir()] == ["out"]


def test_what_the_export_would_lack_is_refused(base):
    model, out = adapted(base), base.parent / "out"
    with pytest.raises(pk.InputError, match="lora is not attached"):
        export(model, out)
    with (
        model.transformer.h[0].mlp.register_forward_hook(lambda _, args, x: -x),
        pytest.raises(pk.InputError, match="may have hooks"),
    ):
        export(pk.wrap(model.module), out)
    assert not out.exists()


def test_a_trained_lora_is_not_replaced_by_a_model_without_one(base):
    model, fresh, out = adapted(base), pk.wrap(base), base.parent / "out"
    with model.intervene(LORA):
        before = files(export(model, out))
    for items in ([], [LORA]):
        with pytest.raises(pk.InputError, match="holds a trained LoRA"), fresh.intervene(*items):
            export(fresh, out)
    assert files(out) == before


def test_it_replaces_only_an_export_that_is_as_it_was_written(base):
    model, out = adapted(base), base.parent / "out"
    with model.intervene(LORA):
        export(model, out, merge=True)
        with pytest.raises(pk.InputError, match="was loaded from"):
            export(pk.wrap(out), out)
        export(model, out)
        assert not (out / "model.safetensors").exists()
        for name in ("tokenizer.json", "notes.txt"):
            (out / name).write_text("mine")
            before = files(base.parent)
            with pytest.raises(pk.InputError, match=f'holds "{name}"'):
                export(model, out)
            assert files(base.parent) == before
        for path, words in ((base.parent, "did not write"), (out / "notes.txt", "is a file")):
            with pytest.raises(pk.InputError, match=words):
                export(model, path)


def test_a_run_writes_one_folder_for_each_state_of_the_weights(tmp_path):
    fit = {"use": "train", "steps": 2, "every": 1, "probes": ["export"]}
    stages = {"before": {"probes": ["export"]}, "fit": fit, "after": {"probes": ["export"]}}
    recipe = {"model": tiny.model(n_layer=1), "data": {"train": tiny.TEXTS, "test": tiny.PAIRED}}
    result = pk.run(recipe | {"stages": stages, "seeds": [0, 1], "analyses": []}, tmp_path)
    folders = {result.artifact("export", stage=s, seed=n).folder for s in stages for n in (0, 1)}
    assert folders == set((tmp_path / "files").iterdir()) and len(folders) == 3


def test_a_training_stage_refuses_an_edit_before_its_first_step(tmp_path):
    class Never(pk.Objective):
        def loss(self, cell, batch):
            raise AssertionError

    fit = {"use": "train", "steps": 2, "objective": Never, "probes": ["export"]}
    recipe = {"model": tiny.model(), "data": tiny.TEXTS, "stages": {"fit": fit}, "analyses": []}
    scale = {"use": "scale", "site": "lm_head", "factor": 2}
    with pytest.warns(match="scale has no form as weights"):
        pk.run(recipe | {"interventions": [scale]}, tmp_path)


@slow
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "4bit"}])
def test_a_narrow_model_gives_an_adapter_and_its_claims_a_verdict(options, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
    tiny.module("llama", **sizes).save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    fit = {"use": "train", "steps": 3, "optimizers": [{"use": "adamw", "lr": 0.02}]}
    claim = {"says": "x", "metric": "loss", "is": "above", "right": 0, "over": "example"}
    recipe = {
        "model": {"use": "hf", "name": str(tmp_path / "base")} | options,
        "data": {"train": tiny.PAIRED, "test": tiny.TEXTS},
        "interventions": [{"use": "lora", "during": ["fit", "read"]}],
        "stages": {"fit": fit, "read": {"probes": ["loss", "export"]}},
        "claims": [claim],
        "analyses": [],
    }
    result = pk.run(recipe, tmp_path / "out")
    assert result.claims["verdict"].tolist() == ["supported"]
    [folder] = (tmp_path / "out" / "files").iterdir()
    again = {"model": recipe["model"] | {"adapter": str(folder)}, "data": tiny.TEXTS}
    found = pk.run(again | {"stages": {"read": {"probes": ["loss"]}}, "analyses": []})
    expected = result.rows("loss")["value"].tolist()
    assert found.rows("loss")["value"].tolist() == pytest.approx(expected, abs=0.02)


ELSEWHERE = """
import json, sys

class Absent:
    def find_spec(self, name, *_):
        if name.startswith("probekit"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

base, whole, adapter, *texts = sys.argv[1:]
load, found = AutoModelForCausalLM.from_pretrained, []
for folder, net in ((whole, load(whole)), (adapter, PeftModel.from_pretrained(load(base), adapter))):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = (net(tokenizer(text, return_tensors="pt").input_ids).logits[0, -1] for text in texts)
    found.append([row.tolist() for row in rows])
assert not any(name.startswith("probekit") for name in sys.modules)
print(json.dumps(found))
"""


@slow
def test_a_process_without_probekit_gets_the_logits_that_were_measured(base, tmp_path):
    class Logits(pk.Readout):
        def read(self, reading):
            for token, values in enumerate(reading.logits[:, 0].T):
                yield {"metric": "logit", "value": values, "token": token}

    fit = {"use": "train", "steps": 5, "optimizers": [{"use": "adamw", "lr": 0.02}]}
    edit = {"use": "orthogonalise", "direction": DIRECTION, "during": "read"}
    recipe = {
        "model": {"use": "hf", "name": str(base)},
        "data": {"train": tiny.PAIRED, "test": tiny.TEXTS},
        "interventions": [{"use": "lora", "during": ["fit", "read"]}],
        "stages": {"fit": fit, "read": {"probes": [Logits, "export"]}},
        "arms": {"model": {"interventions": [edit]}, "adapter": {}},
        "analyses": [],
    }
    result, arms = pk.run(recipe, tmp_path / "out"), ["model", "adapter"]
    exports = [result.artifact("export", arm=arm) for arm in arms]
    assert [made.about["kind"] for made in exports] == arms
    words = [sys.executable, "-c", ELSEWHERE, base, *(made.folder for made in exports), *tiny.TEXTS]
    ended = subprocess.run(words, capture_output=True, text=True, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    found = torch.tensor(json.loads(ended.stdout.splitlines()[-1]))
    for arm, logits in zip(arms, found, strict=True):
        measured = result.rows("logit", arm=arm).pivot(index="example", columns="token")["value"]
        assert_close(logits, torch.tensor(measured.to_numpy()).float(), atol=1e-4, rtol=0)
        assert (logits[0] - logits_of(base)[0, -1]).abs().max() > 0.1
