"""The `hf` and `python` models."""

import pytest
import torch

import probekit as pk
import tiny
from probekit.model import runner_of
from probekit_basics.models import HuggingFace, Python

NO_DATA = pk.Data({})


@pytest.fixture
def folder(tmp_path):
    tiny.module("llama").to(torch.bfloat16).save_pretrained(tmp_path / "my model")
    tiny.tokenizer().save_pretrained(tmp_path / "my model")
    return tmp_path / "my model"


def test_a_checkpoint_loads_in_float32_with_its_tokenizer_and_outlines_without_weights(folder):
    source = HuggingFace(name=str(folder), bos=True)
    expected = tiny.module("llama").to(torch.bfloat16).float()(tiny.ids("<s> a dog")).logits
    assert torch.allclose(source.place(NO_DATA).logits("a dog"), expected, atol=1e-2)
    assert {p.dtype for p in source.place(NO_DATA).parameters()} == {torch.float32}
    outline = source.outline(NO_DATA)
    assert outline.device.type == "meta" and len(outline.find_sites("blocks.*.hook_mlp_out")) == 3


def test_the_fingerprint_follows_the_weights(folder):
    before = HuggingFace(name=str(folder)).fingerprint()
    assert HuggingFace(name=str(folder)).fingerprint() == before
    tiny.module("llama", initializer_range=0.1).to(torch.bfloat16).save_pretrained(folder)
    assert HuggingFace(name=str(folder)).fingerprint() != before


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"num_hidden_layers": 4}, "would be random"),
        ({"intermediate_size": 8}, "would be random"),
        ({"num_hiden_layers": 2}, 'Did you mean "num_hidden_layers"'),
    ],
)
def test_a_configuration_that_does_not_fit_the_checkpoint_is_refused(folder, config, message):
    with pytest.raises(pk.InputError, match=message):
        HuggingFace(name=str(folder), config=config).place(NO_DATA)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(pk.InputError, match=f'Could not load "{tmp_path}"'):
        HuggingFace(name=str(tmp_path)).outline(NO_DATA)


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_an_untrained_model_takes_the_datas_tokenizer_and_vocabulary(family):
    source = HuggingFace(name=family, pretrained=False, config=tiny.CONFIGS[family])
    model = source.place(pk.Data({}, tiny.tokenizer()))
    assert model.logits("a dog").shape[-1] == len(tiny.VOCABULARY)
    assert list(runner_of(model).adapter.stop_tokens) == [tiny.VOCABULARY.index("</s>")]


@pytest.mark.parametrize("factory", ["own_net.py:build", "own_net:build"])
def test_a_factory_beside_the_recipe_is_called_and_an_edit_of_it_is_noticed(tmp_path, factory):
    found = []
    for outputs in (3, 50):
        code = f"import torch\ndef build(width):\n    return torch.nn.Linear(width, {outputs})\n"
        (tmp_path / "own_net.py").write_text(code)
        source = Python.model_validate(
            {"factory": factory, "arguments": {"width": 2}}, context={"locate": tmp_path.joinpath}
        )
        assert source.runs_code and source.place(NO_DATA).module.weight.shape == (outputs, 2)
        found.append(source.fingerprint())
    assert found[0] != found[1]


@pytest.mark.parametrize(
    ("factory", "message"),
    [("torch.nn:Lineer", "Could not import"), ("builtins:dict", "returned a dict")],
)
def test_a_factory_that_gives_no_module_is_named(factory, message):
    with pytest.raises(pk.InputError, match=message):
        Python(factory=factory).place(NO_DATA)


@pytest.mark.parametrize("helper", ["own_sizes", "own_parts.sizes"])
def test_an_edit_of_a_module_that_the_factory_imports_is_run_and_keyed(tmp_path, helper):
    code = f"import torch\nfrom {helper} import N\ndef build():\n    return torch.nn.Linear(1, N)\n"
    (tmp_path / "own_net.py").write_text(code)
    (tmp_path / "own_parts").mkdir()
    source, found = Python(factory=f"{tmp_path}/own_net.py:build"), []
    for size in (3, 4):
        (tmp_path / f"{helper.replace('.', '/')}.py").write_text(f"N = {size}\n")
        assert source.place(NO_DATA).module.out_features == size
        found.append(source.fingerprint())
    assert found[0] != found[1]
