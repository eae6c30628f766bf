"""Each of the five checks fails on an intervention that has its fault."""

import pytest
import torch

import probekit as pk
import tiny

SITE = "transformer.h.1.mlp"


def edit(function, **options):
    return pk.intervention(function, site=SITE, **options)


def test_identity_catches_a_setting_that_is_not_neutral():
    with pytest.raises(AssertionError, match="Identity"):
        pk.testing.check_identity(tiny.model(), tiny.TEXTS, edit("scale", factor=1.01))


@pytest.mark.parametrize("function", [lambda x, context: x, lambda x, context: x * torch.nan])
def test_liveness_catches_an_edit_that_does_nothing_or_gives_nan(function):
    with pytest.raises(AssertionError, match="Liveness"):
        pk.testing.check_liveness(tiny.model(), tiny.TEXTS, edit(function))


def at_slot_zero(x, context):
    x[:, 0] = 0
    return x


def at_each_first_real_slot(x, context):
    x[torch.arange(len(x)), context.mask.int().argmax(1)] = 0
    return x


def only_outside_backward(x, context):
    return x * torch.tensor(2.0 if torch._C._current_graph_task_id() == -1 else 3.0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, context: x - x.mean(0), "alone"),
        (at_slot_zero, "padding on the left"),
        (at_each_first_real_slot, "the cache"),
        (only_outside_backward, "gradient checkpointing"),
    ],
)
def test_invariance_names_what_an_edit_depends_on(function, cause):
    with pytest.raises(AssertionError, match=cause):
        pk.testing.check_invariance(tiny.model(), tiny.TEXTS, edit(function))


def test_invariance_catches_an_edit_that_changes_in_a_shared_batch():
    latest = []

    class Stateful(pk.Edit):
        def attach(self, hooks):
            if hooks._scope.rows is not None:  # only in a shared batch
                latest.append(2.0)
            hooks.edit(self.site, lambda x, context: x * (latest[-1] if latest else 3.0))

    with pytest.raises(AssertionError, match="sharing a batch"):
        pk.testing.check_invariance(tiny.model(), tiny.TEXTS, Stateful(site=SITE))


@pytest.mark.parametrize(
    ("leak", "cause"),
    [
        (lambda module: module.lm_head.weight.data.mul_(2), "wte.weight"),
        (lambda module: module.lm_head.requires_grad_(False), "requires_grad"),
        (lambda module: module.lm_head.register_forward_hook(lambda *_: None), "_forward_hooks"),
        (lambda module: module.train(), "training"),
        (lambda module: torch.rand(1), "random state"),
    ],
)
def test_restoration_names_what_was_left_behind(leak, cause):
    class Leaky(pk.Intervention):
        def attach(self, hooks):
            leak(hooks.model.module)

    with pytest.raises(AssertionError, match=cause):
        pk.testing.check_restoration(tiny.model(), tiny.TEXTS, Leaky())


def test_the_oracle_catches_another_edit():
    def tripled(module):
        return module.get_submodule(SITE).register_forward_hook(lambda _, args, out: out * 3)

    with pytest.raises(AssertionError, match="Oracle"):
        pk.testing.check_oracle(tiny.model(), tiny.TEXTS, edit("scale", factor=2), tripled)


def test_noise_from_the_contexts_generator_is_invariant():
    noise = edit(lambda x, context: x + torch.randn(x.shape, generator=context.generator))
    pk.testing.check_liveness(tiny.model(), tiny.TEXTS, noise)
    pk.testing.check_invariance(tiny.model(), tiny.TEXTS, noise)
