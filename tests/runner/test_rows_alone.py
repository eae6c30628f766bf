"""In a capture or a gradient, each row gets what it gets alone."""

import pytest
import torch
from torch import nn

import probekit as pk
import tiny

SITE = "blocks.1.hook_resid_post"


class Recurrent(nn.Module):
    """It takes no mask, so each length of prompt is decoded apart."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.mix = nn.GRU(8, 8, batch_first=True)

    def forward(self, ids, keep_mask=None):
        return self.head(self.mix(self.embed(ids))[0])


def assert_filled_up(row, alone):
    torch.testing.assert_close(row[: len(alone)], alone, atol=1e-4, rtol=0)
    assert not row[len(alone) :].any()


@pytest.fixture
def ending():
    """A model whose rows end at different steps, each after some tokens."""
    model = tiny.model("llama")
    free = model.generate_ids(tiny.TEXTS, 6, stop_at_eos=False)
    firsts = {row[0] for row in free}
    end = next(token for row in free for token in row[1:4] if token not in firsts)
    model.module.generation_config.eos_token_id = end
    assert len({len(row) for row in model.generate_ids(tiny.TEXTS, 6)}) > 1
    return model


@pytest.mark.parametrize("way", ["cached", "uncached", "library"])
@pytest.mark.parametrize("pool", [None, "mean", "last"])
def test_a_capture_holds_nothing_after_a_row_has_ended(ending, way, pool):
    def captured(texts):
        with ending.capture(SITE, positions="generated", pool=pool) as acts:
            if way == "library":
                batch = ending.tokenizer(texts, padding=True, padding_side="left")
                ids, mask = (torch.tensor(batch[name]) for name in ("input_ids", "attention_mask"))
                ending.module.generate(ids, attention_mask=mask, max_new_tokens=6)
            else:
                ending.generate(texts, 6, cache=way == "cached")
        return acts[SITE]

    for row, text in zip(captured(tiny.TEXTS), tiny.TEXTS, strict=True):
        assert_filled_up(row, captured([text])[0])


def test_a_position_that_rows_reach_at_different_steps_is_one_column():
    model = tiny.model()
    with model.capture(SITE, positions=7) as acts:
        made = model.generate_ids(tiny.TEXTS, 6, stop_at_eos=False)
    for row, new in zip(acts[SITE], made, strict=True):
        hidden = model.module(torch.tensor([new.input_ids + new]), output_hidden_states=True)
        torch.testing.assert_close(row, hidden.hidden_states[2][0, 7:8], atol=1e-4, rtol=0)


@pytest.mark.parametrize("call", ["generate", "activations"])
def test_a_capture_holds_every_input_of_a_call_that_runs_them_in_parts(call):
    torch.manual_seed(0)
    model, prompts = pk.wrap(Recurrent()), [[1, 2, 3], [4, 5], [6, 7, 8], [9]]
    with model.capture("mix", positions="prompt") as acts:
        model.generate_ids([[3, 3], [2]], 2)  # an earlier call, which does not count
        if call == "generate":
            model.generate_ids(prompts, 2)
        else:
            model.activations(prompts, "mix")
    for row, prompt in zip(acts["mix"], prompts, strict=True):
        assert_filled_up(row, model.module.mix(model.module.embed(torch.tensor(prompt)))[0])


def test_positions_are_refused_beside_a_mask_of_an_unknown_name():
    model, ids = pk.wrap(Recurrent()), torch.tensor([[1, 2, 3], [4, 5, 0]])
    with pytest.raises(pk.InputError, match="positions"), model.capture("mix", positions=-1):
        model.module(ids, keep_mask=ids > 0)


@pytest.mark.parametrize("position", [-1, -3, 1])
def test_a_gradient_counts_positions_in_each_row_itself(position):
    model, answers = tiny.model(), torch.tensor([7, 8, 9])
    texts = ["the cat sat on", "a dog ran", "the big bird flew to"]
    found = model.gradients(texts, SITE, lambda x: x[range(3), position, answers])[SITE]
    for row, text, answer in zip(found, texts, answers, strict=True):
        output = model.module(tiny.ids(text), output_hidden_states=True)
        [own] = torch.autograd.grad(output.logits[0, position, answer], output.hidden_states[2])
        assert_filled_up(row, own[0])


def test_a_metric_that_knows_the_padding_is_left_alone_and_a_sum_over_it_is_refused():
    model = tiny.model()
    mask = model.feed(tiny.TEXTS).mask
    masked = model.gradients(tiny.TEXTS, SITE, lambda x: (x[..., 7] * mask).sum(1))[SITE]
    alone = model.gradients(tiny.TEXTS[1], SITE, lambda x: x[..., 7].sum(1))[SITE]
    assert_filled_up(masked[1], alone[0])
    with pytest.raises(pk.InputError, match="depends on the padding"):
        model.gradients(tiny.TEXTS, SITE, lambda x: x[:, -1, 7].sum())


def test_gradients_of_several_rows_are_refused_where_rows_affect_each_other():
    model = tiny.model("mixtral", expert_capacity=2)
    with pytest.raises(pk.InputError, match="one input at a time"):
        model.gradients(tiny.TEXTS, SITE, lambda x: x[:, 0, 7])


def test_padding_that_changes_a_model_in_spite_of_its_mask_is_refused():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model = tiny.model("llama", rope_parameters=rope | {"original_max_position_embeddings": 4})
    with pytest.raises(pk.InputError, match="in spite of its mask"):
        model(tiny.TEXTS)


def test_capturing_a_pattern_leaves_the_logits_of_a_capped_model_under_sdpa():
    model = tiny.model("gemma2", attn_logit_softcapping=0.01)
    try:
        model.module.set_attn_implementation("sdpa")
    except ValueError:
        pytest.skip("this release of transformers has no SDPA for a capped model")
    before = model.logits(tiny.TEXTS[0])
    with model.capture("blocks.0.attn.hook_pattern"):
        torch.testing.assert_close(model.logits(tiny.TEXTS[0]), before, atol=1e-4, rtol=0)


def test_a_gradient_includes_the_path_through_an_observer_that_feeds_an_edit():
    """This is how a transcoder is attached."""

    class Bypass(pk.Intervention):
        def attach(self, hooks):
            seen = []
            hooks.observe("transformer.h.1.ln_2", lambda x, _: seen.append(x), replayed=True)
            hooks.edit("transformer.h.1.mlp", lambda x, _: seen[-1].tanh())

    model, site = tiny.model(), "transformer.h.1.ln_2"
    with model.intervene(Bypass()):
        found = model.gradients(tiny.TEXTS[0], site, lambda x: x[:, -1, 7])[site]
    net, seen = tiny.module(), []
    net.transformer.h[1].ln_2.register_forward_hook(lambda _, __, x: seen.append(x))
    net.transformer.h[1].mlp.register_forward_hook(lambda *_: seen[0].tanh())
    [expected] = torch.autograd.grad(net(tiny.ids(tiny.TEXTS[0])).logits[0, -1, 7], seen[0])
    torch.testing.assert_close(found, expected)
