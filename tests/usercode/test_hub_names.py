"""A name on the hub stands for one commit in a whole run. The hub is a cache folder, offline."""

import os
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import torch

import probekit as pk
import tiny

OLD, NEW = "a" * 40, "b" * 40
IDS = tiny.ids("the cat sat on")


class Push(pk.Probe):
    """Stands for an upload to every repository."""

    def measure(self, cell):
        for branch in Path(os.environ["HF_HUB_CACHE"]).glob("*/refs/main"):
            branch.write_text(NEW)
        yield {"metric": "pushed", "value": 1}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    for name, value in {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(huggingface_hub.constants, name, value)

    def save(name, old, new):
        repository = tmp_path / "hub" / f"models--someone--{name}"
        for commit, parts in {OLD: old, NEW: new}.items():
            for part in parts:
                part.save_pretrained(repository / "snapshots" / commit)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text(OLD)
        return f"someone/{name}"

    return save


def run(model, out=None, **options):
    stages = {"read": {"use": "forward", "probes": ["loss", Push]}}
    recipe = {"model": model, "data": IDS.tolist(), "seeds": [0, 1, 2], "stages": stages}
    return pk.run(recipe | {"analyses": []}, out, trust_code=True, **options)


def require_losses_of(module, result):
    expected = module(IDS, labels=IDS).loss.item()
    assert result.rows("loss")["value"].tolist() == pytest.approx([expected] * 3, rel=1e-5)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_model_and_a_tokenizer_stay_at_the_commits_that_are_recorded(publish, workers):
    name = publish("net", [tiny.module()], [tiny.module(n_layer=1)])
    words = publish("words", [tiny.tokenizer()], [])
    absent = Path(os.environ["HF_HUB_CACHE"], "models--someone--words/.no_exist", OLD)
    absent.mkdir(parents=True)
    (absent / "config.json").touch()  # as a download notes that the repository has none
    result = run({"use": "hf", "name": name, "tokenizer": words}, workers=workers)
    require_losses_of(tiny.module(), result)
    assert result.run["revisions"] == [f"{OLD}+{OLD}"] and "peft" not in result.run["versions"]


def test_so_does_an_adapter_and_the_version_of_peft_is_recorded(publish):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_alpha=64)
    torch.manual_seed(0)
    old, new = (peft.get_peft_model(tiny.module("llama"), config) for _ in range(2))
    new.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data *= 3
    name = publish("net", [tiny.module("llama"), tiny.tokenizer()], [])
    result = run({"use": "hf", "name": name, "adapter": publish("lora", [old], [new])})
    require_losses_of(old, result)
    assert result.run["versions"]["peft"] == peft.__version__


def test_a_name_that_a_factory_wraps_is_held_and_keyed(publish, tmp_path):
    old, new = tiny.module(), tiny.module(n_layer=1)
    name = publish("net", [old, tiny.tokenizer()], [new, tiny.tokenizer()])
    (tmp_path / "wraps.py").write_text(f"import probekit\nmake = lambda: probekit.wrap({name!r})")
    for module in (old, new):
        result = run({"use": "python", "factory": f"{tmp_path}/wraps.py:make"}, tmp_path / "out")
        require_losses_of(module, result)


def test_a_data_set_is_looked_up_once(tmp_path, monkeypatch):
    import datasets

    commits, read, real = iter([OLD, NEW]), set(), datasets.load_dataset_builder
    for subset in ("a", "bb"):
        (tmp_path / subset).mkdir()
        (tmp_path / subset / "test.jsonl").write_text(f'{{"ids": [5, 6, {len(subset)}]}}')

    def from_folder(name, subset, revision, **options):
        read.add((subset, revision))
        return real(str(tmp_path / subset), **options)

    monkeypatch.setattr(datasets, "load_dataset_builder", from_folder)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(
        huggingface_hub, "dataset_info", lambda *_, **__: SimpleNamespace(sha=next(commits))
    )
    data = {"use": "hf", "name": "someone/rows", "subset": {"sweep": ["a", "bb"]}}
    stages = {"read": {"use": "forward", "probes": ["loss"]}}
    pk.run({"model": tiny.model(), "data": data, "stages": stages, "analyses": []})
    assert read == {("a", OLD), ("bb", OLD)}


def test_an_autoencoder_is_keyed_by_its_weights_and_may_not_change_in_a_run(publish, tmp_path):
    sae_lens = pytest.importorskip("sae_lens")
    from probekit_features.autoencoders.coder import loaded

    def saved():
        made = sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=tiny.WIDTH, d_sae=8))
        return [SimpleNamespace(save_pretrained=lambda folder: made.save_model(folder / "one"))]

    class Forget(Push):
        def measure(self, cell):
            loaded.cache_clear()  # as a new worker has loaded nothing
            yield from super().measure(cell)

    sae = {"use": "sae", "site": "blocks.0.hook_resid_post", "sae_id": "one"}
    sae["release"] = publish("sae", saved(), saved())
    stages = {"read": {"use": "forward", "probes": ["loss", Forget]}}
    recipe = {"model": tiny.model(), "data": IDS.tolist(), "seeds": [0, 1], "stages": stages}
    with pytest.warns(UserWarning, match="1 of 2 cells failed.*autoencoder .* changed during"):
        result = pk.run(recipe | {"interventions": [sae], "analyses": []})
    assert result.run["versions"]["sae-lens"] == sae_lens.__version__
