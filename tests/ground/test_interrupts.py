"""After Ctrl-C at any moment the model is as it was, and long work does not make it wait."""

import re
import signal
import sys
import threading
import time

import pytest
import torch
from torch import nn

import probekit as pk
import tiny
from probekit.model import runner_of

IDS = torch.tensor([[5, 6, 7, 8]])
SCALE = pk.intervention("scale", site="blocks.0.attn.hook_pattern", factor=0.5)
FREEZE = pk.intervention("freeze", parameters="lm_head")


@pytest.fixture(autouse=True)
def python_handles_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Gain(pk.Intervention):
    def build(self, model, data, generator):
        return nn.Linear(tiny.WIDTH, tiny.WIDTH)

    def attach(self, hooks):
        hooks.edit("blocks.0.hook_mlp_out", lambda x, context: context.built(x))


def block(model):
    with model.intervene(SCALE, FREEZE), model.capture("hook_embed"), model.evaluating():
        model(IDS)


def run(model):
    fit = {"use": "train", "steps": 1, "probes": ["loss"]}
    data = {"train": IDS.tolist(), "test": [[7, 6, 5]]}
    stages = {"fit": fit, "read": {"use": "forward", "probes": ["loss"]}}
    gain = {"use": Gain, "during": ["fit", "read"]}
    pk.run(
        {
            "model": model,
            "data": data,
            "stages": stages,
            "interventions": [gain],
            "analyses": [],
        }
    )


WORK = {
    "block": (block, 100),
    "generate": (lambda model: model.generate_ids(IDS.tolist(), 2), 80),
    "gradients": (lambda model: model.gradients(IDS, "hook_embed", lambda x: x[:, -1, 0]), 60),
    "activations": (lambda model: model.activations(IDS.tolist(), "hook_embed"), 60),
    "sites": (lambda model: model.sites(), 30),
    "discovery": (lambda model: pk.wrap(model.module).find_sites("blocks.0.attn.hook_q"), 8),
    "run": (run, 15),
}


def interrupted(work, moment):
    """Ctrl-C arrives as the n-th function of probekit or contextlib starts. Returns their number."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        if event == "call" and frame.f_globals["__name__"].startswith(("probekit", "contextlib")):
            calls += not frame.f_code.co_name.startswith("<")
            if calls == moment:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def condition(model):
    root = model.module
    return {
        "modules": [
            [(k, len(v)) if "hooks" in k else k for k, v in vars(module).items()]
            for module in root.modules()
        ],
        "modes": [module.training for module in root.modules()],
        "weights": [(p.tolist(), p.requires_grad, p.grad) for p in root.parameters()],
        "attention": root.config._attn_implementation,
        "added": list(model.added),
        "torch": (torch.is_grad_enabled(), torch.overrides.has_torch_function((IDS,))),
        "random": torch.get_rng_state().tolist(),
        "remembered": runner_of(model).remembered,
        "handler": signal.getsignal(signal.SIGINT),
    }


@pytest.mark.parametrize("name", WORK)
def test_the_model_is_as_before_after_ctrl_c_at_any_moment(name, monkeypatch):
    swallowed = []  # by Python itself, as it discards a generator or a weak reference
    monkeypatch.setattr(sys, "unraisablehook", lambda error: swallowed.append(repr(error.object)))
    model, (work, tries) = tiny.model(n_layer=1).train(), WORK[name]
    work(model)
    before, moments = condition(model), interrupted(lambda: work(model), -1)
    for moment in range(1, moments + 1, max(1, moments // tries)):
        try:
            reached = interrupted(lambda: work(model), moment) >= moment
        except KeyboardInterrupt:
            assert condition(model) == before, moment  # while the traceback holds every frame
        else:
            assert not reached or re.search("generator|WeakIdKeyDictionary", swallowed.pop()), (
                moment
            )


def test_a_search_that_was_interrupted_is_made_again():
    module, passes = tiny.module("opt"), []

    def count(*_):
        passes.append(1)
        if len(passes) == stop:
            signal.raise_signal(signal.SIGINT)

    module.register_forward_hook(count)
    stop, model = 0, pk.wrap(module)
    names = model.traits.site_names()
    stop, model = 2 * len(passes) - 1, pk.wrap(module)
    with pytest.raises(KeyboardInterrupt):
        model.traits.site_names()
    assert len(passes) == stop
    assert model.traits.site_names() == names


@pytest.mark.parametrize("where", ["body", "build", "attach"])
def test_long_work_is_stopped_at_once(where):
    went_on = []

    def work(here):
        if here == where:
            signal.raise_signal(signal.SIGINT)
            went_on.append(here)

    class Slow(pk.Intervention):
        def build(self, model, data, generator):
            work("build")

        def attach(self, hooks):
            work("attach")

    with pytest.raises(KeyboardInterrupt), tiny.model().intervene(Slow()):
        work("body")
    assert not went_on


def test_ctrl_c_during_a_change_reaches_the_users_handler_once_and_before_the_body():
    events = []

    def own(*_):
        events.append("handler")

    def change():
        signal.raise_signal(signal.SIGINT)
        events.append("changed")
        return lambda: events.append("undone")

    class Changing(pk.Intervention):
        def attach(self, hooks):
            hooks.change(change)

    signal.signal(signal.SIGINT, own)
    with tiny.model().intervene(Changing()):
        time.sleep(0)
        events.append("body")
    assert events == ["changed", "handler", "body", "undone"]
    assert signal.getsignal(signal.SIGINT) is own


def test_a_handler_that_is_set_inside_a_block_stays():
    with tiny.model().evaluating():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN


def test_blocks_work_in_another_thread():
    model, made = tiny.model(), []
    thread = threading.Thread(target=lambda: made.extend(model.generate("the cat", 3)))
    thread.start()
    thread.join()
    assert made == model.generate("the cat", 3)
