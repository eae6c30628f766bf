"""What a probe may ask of a model: hooks for one block, a trial, its traits, and its prompts' ids."""

import pytest
import torch
import transformers
from torch import nn

import probekit as pk
import tiny
from probekit import kit

IDS, SITE = tiny.ids(tiny.TEXTS[0]), "blocks.1.hook_mlp_out"


def doubled(x, context):
    return 2 * x


def test_hooks_for_one_block_equal_hand_written_ones_and_are_undone():
    model, seen, expected = tiny.model(), [], []
    mlp, plain = model.module.transformer.h[1].mlp, model.logits(IDS)
    with (
        mlp.register_forward_hook(lambda _, args, out: 2 * out),
        mlp.register_forward_hook(lambda _, args, out: expected.append(out)),
    ):
        edited = model.logits(IDS)
    with model.attaching() as hooks:
        hooks.observe(SITE, lambda x, context: seen.append(x.clone()))
        hooks.edit(SITE, doubled)
        assert hooks.model is model and not hooks.training
        assert torch.equal(model.logits(IDS), edited)
        with model.unedited():
            assert torch.equal(model.logits(IDS), plain)
    assert len(seen) == 1 and torch.equal(seen[0], expected[0])
    assert torch.equal(model.logits(IDS), plain)


def test_they_have_the_names_draws_and_donors_of_an_intervention():
    def noisy_patch(x, context):
        return context.donor(tiny.PAIRED[:1])[0] + torch.randn(x.shape, generator=context.generator)

    model, item = tiny.model(), pk.intervention(noisy_patch, site=SITE)
    with model.intervene(item, item, seed=3):
        expected = model.logits(tiny.TEXTS[:1])
    with model.attaching(item.use, seed=3) as first, model.attaching(item.use, seed=3) as second:
        for hooks in (first, second):
            hooks.edit(SITE, noisy_patch)
        assert second.name == f"{item.use}_2"
        assert torch.equal(model.logits(tiny.TEXTS[:1]), expected)


def test_one_that_never_fires_is_an_error():
    model = tiny.model()
    with pytest.raises(pk.InputError, match="mine never fired"), model.attaching("mine") as hooks:
        hooks.edit(SITE, doubled, positions="generated")
        model(IDS)


@pytest.mark.parametrize(
    "use",
    [
        lambda hooks: hooks.edit(SITE, doubled),
        lambda hooks: hooks.observe(SITE, print),
        lambda hooks: hooks.edit_inputs(lambda named, context: named),
        lambda hooks: hooks.prepend(pk.Prefix(1, lambda: torch.ones(1, tiny.WIDTH))),
        lambda hooks: hooks.freeze("lm_head"),
    ],
)
def test_hooks_cannot_outlive_their_block(use):
    model = tiny.model()
    plain = model.logits(IDS)
    with model.attaching() as hooks:
        pass
    with pytest.raises(pk.InputError, match="has ended"):
        use(hooks)
    assert torch.equal(model.logits(IDS), plain) and model.module.lm_head.weight.requires_grad


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.drop, self.calls = nn.Embedding(25, 4), nn.Dropout(0.5), 0

    def forward(self, ids):
        self.calls += 1
        return self.drop(self.table(ids))


def test_a_trial_runs_the_bare_model_in_eval_mode_and_leaves_no_trace():
    model = pk.wrap(net := Counting().train())
    with (
        model.intervene(pk.intervention("ablate", site="table")),
        model.trial() as run,
        model.capture("table:input") as seen,
    ):
        output = run()
    assert torch.equal(output, net.table.weight[seen["table:input"]]) and not output.requires_grad
    assert net.calls == 0 and net.drop.training


@pytest.mark.parametrize(
    ("family", "causal", "encoder_decoder", "context_length", "site"),
    [
        ("gpt2", True, False, 64, "blocks.2.hook_mlp_out"),
        ("opt", True, False, 2048, "blocks.2.hook_mlp_out"),
        ("bert", False, False, 64, "blocks.2.hook_mlp_out"),
        ("t5", True, True, None, "decoder_blocks.2.hook_cross_attn_out"),
    ],
)
def test_traits_say_what_kind_of_model_it_is(family, causal, encoder_decoder, context_length, site):
    model = tiny.model(family)
    traits = model.traits
    assert (traits.causal, traits.encoder_decoder) == (causal, encoder_decoder)
    assert (traits.context_length, traits.vocabulary) == (context_length, len(tiny.VOCABULARY))
    assert traits.root is model.module and site in traits.site_names()
    assert traits.unembedding is model.module.get_output_embeddings()
    assert not (traits.weightless or traits.chat or traits.classes or traits.logit_caps)


def test_a_classifier_tells_its_classes_and_its_padding():
    config = tiny.module("gemma2", id2label={0: "no", 1: "yes"}, final_logit_softcapping=9.0).config
    traits = pk.wrap(transformers.Gemma2ForSequenceClassification(config)).traits
    assert (traits.classes, traits.pad_token, traits.logit_caps) == ({"no": 0, "yes": 1}, 0, [9.0])


def test_prompt_ids_take_whatever_the_model_is_called_on():
    model, text = tiny.model(), tiny.TEXTS[0]
    for inputs in (text, [text], [{"text": text}], IDS.tolist()):
        assert model.prompt_ids(inputs) == IDS.tolist()
    assert tiny.convnet().prompt_ids(tiny.images()) is None
    with pytest.raises(pk.InputError, match="at most 64"):
        model.prompt_ids([[5] * 65])


def test_trimmed_prompt_ids_lack_the_spaces_at_the_end():
    from tokenizers import Tokenizer, models

    letters = Tokenizer(models.BPE({"a": 0, " ": 1}, []))
    model = pk.wrap(tiny.module(), letters)
    assert model.prompt_ids(["a a ", " "], trim=True) == [[0, 1, 0], [1]]
    assert model.prompt_ids(["a a "]) == [[0, 1, 0, 1]]


def test_a_model_without_weights_has_a_stand_in_with_its_declared_anatomy():
    model = tiny.model()
    assert kit.stand_in(model) is model
    with torch.device("meta"):
        net = transformers.OPTForCausalLM(transformers.OPTConfig(num_hidden_layers=3))
        plain = Counting()
    first_two = {"blocks": ["model.decoder.layers.0", "model.decoder.layers.1"]}
    for anatomy, blocks in ((None, 3), (first_two, 2)):
        small = kit.stand_in(pk.wrap(net, anatomy=anatomy))
        assert type(small.module) is type(net) and small.logits(IDS).isfinite().all()
        assert len(small.find_sites("blocks.*.hook_resid_post")) == blocks
    assert kit.stand_in(pk.wrap(plain)) is None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.generate("a", topk=3), 'generate has no option "topk". Did you mean "top_k"'),
        (lambda m: m.generate("a", top_p=2), "generate: top_p: should be less than or equal to 1"),
        (lambda m: m.find_positions("a", {"txt": "a"}), 'no option "txt". Did you mean "text"'),
        (lambda m: m.find_positions("a", {"1": None}), "A slice needs quotes"),
        (lambda m: m.find_positions("a", {"take": "last"}), "a position: give one of `span`"),
        (lambda m: pk.wrap(m, anatomy={"block": "h"}), 'anatomy has no option "block". Did you'),
        (lambda m: pk.wrap(m, anatomy="h"), "`anatomy` is a mapping"),
    ],
)
def test_a_wrong_option_is_named_in_plain_words(call, message):
    with pytest.raises(pk.InputError, match=message):
        call(tiny.model())
