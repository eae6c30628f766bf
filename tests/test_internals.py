"""Each private name of another library still means, in the installed one, what probekit takes it for."""

import ast
import inspect
import re
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import tiny
from probekit import internals


def test_a_module_keeps_its_members_and_hooks_under_these_names():
    module = nn.Sequential(nn.Tanh())
    module.gain = nn.Parameter(torch.ones(1))
    module.register_buffer("count", torch.zeros(1))
    module.register_forward_hook(print)
    held = {name: list(vars(module)[name]) for name in internals.MEMBER_TABLES}
    assert sorted(held.values()) == [["0"], ["count"], ["gain"]]
    assert held[internals.BUFFER_TABLE] == ["count"]
    assert any(vars(module)[name] for name in internals.HOOK_ATTRIBUTES)


def test_a_modules_call_goes_through_the_method_that_runs_its_hooks():
    module, seen = nn.Tanh(), []
    module.register_forward_hook(lambda *_: seen.append("hook"))
    inner = getattr(module, internals.CALL_WITH_HOOKS)
    setattr(module, internals.CALL_WITH_HOOKS, lambda x: seen.append("call") or inner(x))
    module(torch.ones(1))
    assert seen == ["call", "hook"]


def test_a_function_can_be_called_at_the_end_of_a_backward_pass():
    leaf, seen = torch.ones(1, requires_grad=True), []
    doubled = 2 * leaf
    doubled.register_hook(lambda _: internals.after_backward(lambda: seen.append(leaf.grad)))
    doubled.backward()
    assert seen == [2]


def test_hooks_are_listed_in_their_order():
    module = nn.Tanh()
    module.register_forward_hook(min)
    module.register_forward_hook(max, prepend=True)
    module.register_forward_pre_hook(abs)
    assert list(internals.hooks_after(module).values()) == [max, min]
    assert list(internals.hooks_before(module).values()) == [abs]
    everywhere = nn.modules.module
    with (
        everywhere.register_module_forward_hook(min),
        everywhere.register_module_forward_pre_hook(abs),
    ):
        assert min in internals.hooks_after(None).values()
        assert abs in internals.hooks_before(None).values()


def test_a_compiled_module_is_noticed_and_gives_back_the_original():
    module = nn.Tanh()
    assert internals.uncompiled(torch.compile(module, backend="eager")) is module
    assert internals.compiler_is_loaded()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_its_recomputation_are_noticed(reentrant):
    seen = []

    def layer(x):
        seen.append((internals.in_checkpoint(), internals.in_backward()))
        return x.sin()

    x = torch.ones(1, requires_grad=True)
    checkpoint(layer, layer(x), use_reentrant=reentrant).backward()
    assert seen == [(False, False), (True, False), (True, True)]


def test_transformers_leaves_its_recorders_behind():
    net = tiny.module("llama")
    net(tiny.ids("the cat"), output_hidden_states=True)
    hooks = internals.hooks_after(net.model.layers[0]).values()
    assert {hook.__module__ for hook in hooks} == {internals.RECORDERS}
    assert vars(net.model)[internals.HAS_RECORDERS]


def test_the_kind_of_attention_is_read_from_that_attribute():
    net = tiny.module("llama")
    assert vars(net.config)[internals.ATTENTION_KIND] == "sdpa"
    setattr(net.config, internals.ATTENTION_KIND, "eager")
    assert len(net(tiny.ids("the cat"), output_attentions=True).attentions) == tiny.LAYERS


def test_packed_sequences_come_with_that_keyword():
    assert internals.PACKED_LENGTHS in transformers.utils.TransformersKwargs.__annotations__


def test_what_stays_in_float32_is_named():
    assert "wo" in internals.float32_names(tiny.module("t5"), torch.float16)
    assert "wo" not in internals.float32_names(tiny.module("t5"), torch.bfloat16)
    assert internals.float32_names(nn.Tanh(), torch.float16) is None
    strict = transformers.DeepseekV3PreTrainedModel
    assert "e_score_correction_bias" in internals.float32_names(strict, torch.bfloat16)
    assert "model.rotary_emb.inv_freq" in dict(tiny.module("llama").named_buffers())


def test_a_languages_name_leads_to_its_code():
    assert internals.spoken_languages()["german"] == "de"


def test_an_offloaded_layer_tells_its_device_and_that_it_is_only_placed():
    from accelerate import cpu_offload

    layer = nn.Linear(2, 2)
    assert internals.execution_device(layer) is None and not internals.is_only_placed(layer)
    cpu_offload(layer, torch.device("cpu"))
    assert layer.weight.is_meta and internals.execution_device(layer) == torch.device("cpu")
    assert internals.is_only_placed(layer)


def test_quantized_layers_tell_how_they_compute():
    import bitsandbytes

    assert internals.picks_outliers(bitsandbytes.nn.Linear8bitLt(8, 8, threshold=6.0))
    assert not internals.picks_outliers(bitsandbytes.nn.Linear8bitLt(8, 8))
    layer, code = bitsandbytes.nn.Linear4bit(8, 8), inspect.getsource(bitsandbytes.nn.Linear4bit)
    # Only some CPUs repack, so here the names can only be looked for.
    for check in (internals.may_repack, internals.is_repacked):
        assert not check(nn.Linear(8, 8))
        name = re.findall(r'"(\w+_for_cpu)"', inspect.getsource(check))[0]
        assert name in code
    assert hasattr(layer.weight, "quant_state")


def test_peft_warns_of_a_misfit_in_these_words(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"])
    peft.get_peft_model(tiny.module("llama"), config).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    weights = load_file(file)
    first, misfit = next(iter(weights)), internals.misfit_warning(config.peft_type)

    def warned(pattern, saved):
        save_file(saved, file)
        with warnings.catch_warnings(record=True, action="always") as said:
            peft.PeftModel.from_pretrained(tiny.module("llama"), tmp_path)
        return any(re.match(pattern, str(warning.message)) for warning in said)

    spare = weights | {first.replace("layers.0", "layers.9"): weights[first].clone()}
    assert not warned(misfit, weights)
    assert warned(misfit, {key: value for key, value in weights.items() if key != first})
    assert warned(misfit, spare) and warned(internals.SPARE_WEIGHTS_WARNING, spare)
    settings = tmp_path / "adapter_config.json"
    settings.write_text(settings.read_text().replace("{", '{"of_tomorrow": 1,', 1))
    assert warned(internals.UNKNOWN_SETTINGS_WARNING, weights)


def test_a_bridge_is_made_of_these_parts_and_warns_of_a_lost_edit_in_these_words():
    from transformer_lens.model_bridge.generalized_components import attention

    bridge = tiny.lens().module
    assert type(bridge).__module__.startswith(internals.BRIDGE_CODE)
    assert any(internals.BRIDGED_PART in name for name, _ in nn.Module.named_parameters(bridge))
    code = ast.unparse(ast.parse(inspect.getsource(attention)))  # which joins a text's lines
    assert re.search(internals.LOST_EDIT_WARNING, code)


def test_ray_takes_its_nodes_address_by_that_keyword():
    ray = pytest.importorskip("ray")
    assert f'"{internals.NODE_ADDRESS}"' in inspect.getsource(ray.init)


def test_a_backward_pass_tells_whether_it_accumulates():
    x, seen = torch.ones(1, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: seen.append(internals.backward_accumulates()))
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    y.sum().backward()
    assert seen == [False, True]
