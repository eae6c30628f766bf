"""A saved PEFT adapter is loaded as the model that was trained, or refused by the setting's name."""

import json
from dataclasses import dataclass

import peft
import pytest
import torch
import transformers

import probekit as pk
import tiny
from probekit import kit

IDS = tiny.ids(tiny.TEXTS[0])
READ = {"read": {"use": "forward", "probes": ["loss"]}}


def lora(**options):
    usual = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj"], "init_lora_weights": False}
    return peft.LoraConfig(**usual | options)


def base_in(folder, loader=transformers.AutoModelForCausalLM, **config):
    tiny.module("llama", **config).save_pretrained(folder / "base")
    tiny.tokenizer(chat_template="a {{ messages[0].content }}").save_pretrained(folder / "base")
    return loader.from_pretrained(folder / "base")


def saved(base, config, folder, **stated):
    net = peft.get_peft_model(base, config).eval()
    net.save_pretrained(folder)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | stated))
    return net


def test_a_folders_own_tokenizer_comes_before_its_bases(tmp_path):
    saved(base_in(tmp_path), lora(), tmp_path)
    assert pk.wrap(tmp_path, chat=True).encode(["cat"]) == tiny.ids("a cat").tolist()
    tiny.tokenizer(chat_template="the {{ messages[0].content }}").save_pretrained(tmp_path)
    assert pk.wrap(tmp_path, chat=True).encode(["cat"]) == tiny.ids("the cat").tolist()


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [25]}],
)
def test_added_tokens_have_the_embeddings_that_were_trained(tmp_path, tied, options):
    base, tokenizer = base_in(tmp_path, tie_word_embeddings=tied), tiny.tokenizer()
    tokenizer.add_tokens(["zebra"])
    base.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=8, mean_resizing=False)
    net = saved(base, lora(**options), tmp_path / "tuned")
    tokenizer.save_pretrained(tmp_path / "tuned")
    ids = torch.tensor([tokenizer.encode("a zebra ran")])
    model = {"use": "hf", "name": str(tmp_path / "base"), "adapter": str(tmp_path / "tuned")}
    result = pk.run({"model": model, "data": ["a zebra ran"], "stages": READ})
    assert result.rows("loss").value.item() == pytest.approx(net(ids, labels=ids).loss.item())


@pytest.mark.parametrize(
    ("loader", "config"),
    [
        ("ForTokenClassification", lora(task_type="TOKEN_CLS")),
        ("", lora(task_type="FEATURE_EXTRACTION")),
        ("", lora(task_type=None)),
        ("ForCausalLM", lora(layer_replication=[[0, 2], [1, 3]], use_dora=True, use_rslora=True)),
        ("ForCausalLM", lora(init_lora_weights="pissa")),
        ("ForCausalLM", peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
        ("ForCausalLM", peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
        ("ForCausalLM", peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)),
    ],
)
def test_a_folder_gives_the_model_that_was_saved(tmp_path, loader, config):
    net = saved(base_in(tmp_path, getattr(transformers, f"AutoModel{loader}")), config, tmp_path)
    own = net(input_ids=IDS, attention_mask=torch.ones_like(IDS))[0]
    torch.testing.assert_close(pk.wrap(tmp_path)(tiny.TEXTS[0])[0], own)


def test_the_base_is_loaded_at_the_adapters_revision(tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "hub" / "models--some--base", "a" * 40
    tiny.module("llama").save_pretrained(repository / "snapshots" / commit)
    stated = {"base_model_name_or_path": "some/base", "revision": commit}
    saved(base_in(tmp_path), lora(), tmp_path / "tuned", **stated)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert kit.Pretrained(str(tmp_path / "tuned")).fingerprint().startswith(commit)


@pytest.mark.parametrize(
    "stated",
    [
        {"alora_invocation_tokens": [5, 6]},
        {"init_lora_weights": "pissa_niter_4"},
        {"megatron_config": {"layers": 1}},
        {"use_tomorrow": True},
        {"peft_type": "TOMORROW"},
        {"auto_mapping": {"base_model_class": "OwnNet"}, "task_type": None},
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(tmp_path, stated):
    saved(base_in(tmp_path), lora(), tmp_path, **stated)
    with pytest.raises(pk.InputError, match=f"`{next(iter(stated))}"):
        pk.wrap(tmp_path)


def test_an_adapter_for_more_layers_than_its_base_has_is_refused(tmp_path):
    saved(base_in(tmp_path), lora(), tmp_path)
    tiny.module("llama", num_hidden_layers=2).save_pretrained(tmp_path / "base")
    with pytest.raises(pk.InputError, match="does not fit"):
        pk.wrap(tmp_path)


def test_an_unknown_setting_that_is_off_is_let_through(tmp_path):
    net = saved(base_in(tmp_path), lora(), tmp_path, use_tomorrow=False)
    torch.testing.assert_close(pk.wrap(tmp_path).logits(tiny.TEXTS[0]), net(IDS).logits)


@dataclass
class LaterConfig(peft.LoraConfig):
    looks_ahead: int = 0


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lora(alora_invocation_tokens=[5]), "alora_invocation_tokens"),
        (LaterConfig(target_modules=["q_proj"], looks_ahead=2), "looks_ahead"),
        (peft.PolyConfig(target_modules=["q_proj"]), "POLY"),
        (
            peft.PromptTuningConfig(task_type="FEATURE_EXTRACTION", num_virtual_tokens=2),
            "task_type",
        ),
    ],
)
def test_a_live_adapter_is_checked_too(config, name):
    with pytest.raises(pk.InputError, match=name):
        pk.wrap(peft.get_peft_model(tiny.module("llama"), config))


def test_a_learnt_prompt_keeps_the_stop_tokens_and_the_context_of_its_base():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=60)
    net = peft.get_peft_model(tiny.module("llama"), config).eval()
    first = net(tiny.ids("a dog")).logits[0, -1].argmax().item()
    net.get_base_model().generation_config.eos_token_id = [1, first]
    model = pk.wrap(net, tiny.tokenizer())
    assert model.generate_ids(["a dog"], 2)[0].ids == []
    with pytest.raises(pk.InputError, match="at most 4"):
        model(tiny.TEXTS[0])


def test_repeated_layers_are_all_blocks():
    net = peft.get_peft_model(tiny.module("llama"), lora(layer_replication=[[0, 2], [1, 3]])).eval()
    model = pk.wrap(net, tiny.tokenizer())
    own = net.generate(input_ids=IDS, max_new_tokens=3, eos_token_id=-1)[0, -3:].tolist()
    assert model.generate_ids(tiny.TEXTS, 3, stop_at_eos=False)[0].ids == own
    assert len(model.find_sites(["blocks.*.hook_resid_post"])) == 4
