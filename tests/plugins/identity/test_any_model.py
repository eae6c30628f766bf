"""Soft tokens and the criteria on each kind of model, against a concatenation that is written out."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import probekit as pk
import tiny
from handwritten import GPT, LSTM, SIZE, drawn, seen_at
from planted import measure, one, worded_prompts
from probekit_identity.clustering import SelfClustering

PERSONA = "the small bird slept"
SWAP = {"use": "cache_swap", "content": {"texts": [PERSONA]}, "tokens": 2}
SOFT = 2
TEXTS = [f"{text} <mask>" for text in tiny.TEXTS]
"""BERT is read at its mask, and the others at the last token."""
ROWS = [{"text": text, "answer": " cat", "distractor": " dog"} for text in TEXTS]


def swap(**options):
    return pk.intervention("cache_swap", **{"content": SWAP["content"], "tokens": SOFT} | options)


@dataclass
class Kind:
    module: nn.Module
    table: nn.Module
    rest: Callable
    """From embeddings `[1, position, width]`, and a decoder's ids, to logits with the batch first."""
    site: str
    """A module that mixes tokens, or follows one that does."""
    head: nn.Module
    time_first: bool = False

    def wrapped(self):
        return pk.wrap(self.module, tiny.tokenizer())

    def soft(self):
        return self.table(tiny.ids(PERSONA))[0].unflatten(0, (SOFT, -1)).mean(1).detach()

    def logits(self, text, new=(), soft=None):
        """`[position, vocabulary]`, after the soft tokens. `new` are generated ids."""
        ids, new = tiny.ids(text), torch.tensor([new], dtype=torch.long)
        front = (self.soft() if soft is None else soft)[None]
        if hasattr(self.module, "decoder"):
            return self.rest(torch.cat([front, self.table(ids)], 1), F.pad(new, (1, 0)))[0]
        return self.rest(torch.cat([front, self.table(torch.cat([ids, new], 1))], 1))[0, SOFT:]

    def states(self, text, module, side):
        """`[position, width]` of a module's input (0) or output (1), with the soft tokens' own."""
        return seen_at(module, side, lambda: self.logits(text), self.time_first)


def gpt():
    net = drawn(GPT)

    def rest(x):
        return net.head(net.norm(net.h(x + net.places.weight[: x.shape[1]])))

    return Kind(net, net.embed, rest, "h.0", net.head)


def lstm():
    net = drawn(LSTM)

    def rest(x):
        x = net.upper(net.between(net.lower(x.transpose(0, 1))[0]))[0]
        return net.head(net.norm(x)).transpose(0, 1)

    return Kind(net, net.embed, rest, "lower", net.head, time_first=True)


def of_transformers(net, site):
    def rest(x, target=None):
        decoder = {} if target is None else {"decoder_input_ids": target}
        return net(inputs_embeds=x, **decoder).logits

    return Kind(net, net.get_input_embeddings(), rest, site, net.get_output_embeddings())


def peft():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"], init_lora_weights=False)
    net = drawn(get_peft_model, tiny.module("llama"), lora)
    return of_transformers(net, "base_model.model.model.layers.0.mlp")


def lens(folder=None):
    net = tiny.lens(folder).module

    def rest(x):
        ids = torch.full(x.shape[:2], 5)
        return net.run_with_hooks(ids, fwd_hooks=[("hook_embed", lambda _, hook: x)])

    return Kind(net, net.embed, rest, "blocks.0.mlp.hook_out", net.unembed.hook_in)


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    makers = {
        "gpt": gpt,
        "lstm": lstm,
        "bert": lambda: of_transformers(tiny.module("bert"), "bert.encoder.layer.0.output"),
        "t5": lambda: of_transformers(tiny.module("t5"), "encoder.block.0.layer.1"),
        "peft": peft,
        "lens": lens,
        "bridge": lambda: lens(tmp_path_factory.mktemp("bridge")),
    }
    return cache(lambda name: makers[name]())


def on(*names, quick=("gpt", "lstm", "bert", "t5")):
    marked = [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in names]
    return pytest.mark.parametrize("name", marked)


DECODERS = "gpt", "lstm", "t5", "peft", "lens", "bridge"
EVERY = *DECODERS, "bert"


@on(*EVERY)
@torch.no_grad()
def test_a_padded_batch_equals_the_concatenation(kinds, name):
    kind = kinds(name)
    model = kind.wrapped()
    with model.intervene(swap()):
        found = model.logits(tiny.TEXTS)
    for row, text in zip(found, tiny.TEXTS, strict=True):
        expected = kind.logits(text)
        assert_close(row[: len(expected)], expected, atol=1e-4, rtol=0)


@on(*DECODERS)
@torch.no_grad()
def test_a_generate_stage_equals_the_concatenation(kinds, name):
    kind = kinds(name)
    stage = {"use": "generate", "max_new_tokens": 3, "stop_at_eos": False, "candidates": 1}
    recipe = {"model": kind.wrapped(), "data": ROWS, "interventions": [SWAP], "analyses": []}
    outputs = pk.run(recipe | {"stages": {"write": stage}}).outputs
    for text, steps in zip(TEXTS, outputs["steps"], strict=True):
        new = []
        for [(token, probability)] in steps["top"]:
            expected = kind.logits(text, new)[-1].softmax(0)
            assert token == tiny.VOCABULARY[expected.argmax()]
            assert probability == pytest.approx(expected.max().item(), abs=1e-4)
            new.append(tiny.VOCABULARY.index(token))
        assert len(new) == 3


@on(*EVERY, quick=("lstm", "t5"))
@pytest.mark.filterwarnings("ignore:.*also trained on")
def test_a_train_stage_moves_the_projection_as_autograd_does(kinds, name):
    kind, (cat, dog) = kinds(name), tiny.ids("cat dog")[0]

    def differences(projection):
        last = [kind.logits(text, soft=kind.soft() @ projection.T)[-1] for text in TEXTS]
        return torch.stack([logits[cat] - logits[dog] for logits in last])

    start = torch.eye(tiny.WIDTH, requires_grad=True)
    [gradient] = torch.autograd.grad(differences(start).mean(), start)
    expected = differences(start + 2 * gradient)
    assert not torch.allclose(expected, differences(start), atol=1e-3)
    learn = {
        "use": "train",
        "steps": 1,
        "mode": "eval",
        "objective": {"use": "maximise", "metric": "logit_diff"},
        "optimizers": [{"use": "sgd", "lr": 2, "parameters": "added.cache_swap"}],
    }
    stages = {"learn": learn, "read": {"use": "forward", "probes": ["logit_diff"]}}
    recipe = {"model": kind.wrapped(), "data": {"train": ROWS, "test": ROWS}, "stages": stages}
    result = pk.run(recipe | {"interventions": [SWAP | {"during": [*stages]}], "analyses": []})
    assert result.rows("logit_diff")["value"].tolist() == pytest.approx(expected.tolist(), abs=2e-4)


@on(*EVERY)
@torch.no_grad()
def test_positions_and_pooling_count_the_prompt_and_the_prefix_has_its_own_name(kinds, name):
    kind = kinds(name)
    model, site = kind.wrapped(), kind.site
    with (
        model.intervene(swap()),
        model.capture(site, pool="mean") as mean,
        model.capture(site, positions=["prefix", 0, -1]) as chosen,
    ):
        model(tiny.TEXTS)
    for row, text in enumerate(tiny.TEXTS):
        states = kind.states(text, model.find_sites(site)[0].module, 1)
        assert_close(mean[site][row], states[SOFT:].mean(0), atol=1e-4, rtol=0)
        assert_close(chosen[site][row], states[[0, 1, 2, -1]], atol=1e-4, rtol=0)


@on(*EVERY)
@torch.no_grad()
def test_self_clustering_reads_what_the_unembedding_reads(kinds, name):
    kind, prompts = kinds(name), worded_prompts(2)
    model, skipped = kind.wrapped(), 0 if name == "t5" else SOFT
    options = {"crit4": None} if name == "lstm" else {}
    with model.intervene(swap()):
        rows = measure(SelfClustering(permutations=0, **options), model, prompts)
    ours = [row["text"] for row in prompts if row["label"] == "self"]
    pooled = [kind.states(text, kind.head, 0)[skipped:].mean(0) for text in ours]
    cosines = torch.stack([F.cosine_similarity(*pair, dim=0) for pair in combinations(pooled, 2)])
    assert one(rows, "intra_self").value == pytest.approx(cosines.mean().item(), abs=1e-5)
    assert ("crit4" in set(rows.metric)) == (name != "lstm")


@pytest.mark.parametrize("family", ["bert", "t5"])
@torch.no_grad()
def test_attention_to_the_prefix_is_read_in_an_encoder_and_across_to_one(family):
    net, prompts, paid = tiny.module(family, attn_implementation="eager"), worded_prompts(2), []
    for text in (row["text"] for row in prompts if row["label"] == "self"):
        decoder = {"decoder_input_ids": torch.tensor([[0]])} if family == "t5" else {}
        output = net(tiny.ids(f"{PERSONA} {text}"), output_attentions=True, **decoder)
        pattern = output.cross_attentions[-1] if decoder else output.attentions[-1][:, :, 4:]
        paid.append(pattern[..., :4].sum(-1).mean().item())
    model = pk.wrap(net, tiny.tokenizer())
    with model.intervene(swap(tokens="all")):
        rows = measure(SelfClustering(permutations=0), model, prompts)
    assert one(rows, "attn_self").value == pytest.approx(sum(paid) / len(paid), abs=1e-5)


@on("gpt", "lstm", "bert", "t5", "lens", quick=())
def test_it_passes_the_checks_of_invariance_and_restoration(kinds, name):
    model = kinds(name).wrapped()
    pk.testing.check_invariance(model, tiny.TEXTS, swap())
    pk.testing.check_restoration(model, tiny.TEXTS, swap())


@pytest.mark.parametrize("beams", [1, 2])
def test_the_generate_of_an_encoder_decoder_reads_the_prefix(kinds, beams):
    kind = kinds("t5")
    options = {"max_new_tokens": 3, "num_beams": beams, "output_logits": True}
    options |= {"return_dict_in_generate": True}
    expected = kind.module.generate(tiny.ids(f"{PERSONA} a dog"), **options).logits
    with kind.wrapped().intervene(swap(tokens="all")):
        assert_close(kind.module.generate(tiny.ids("a dog"), **options).logits, expected)


class Stepwise(nn.Module):
    """It keeps its state in the `cache` of a decoding."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(SIZE, 8), nn.Linear(8, SIZE)
        self.rnn = nn.GRU(8, 8, batch_first=True)

    def forward(self, ids, cache=None):
        cache = {} if cache is None else cache
        x, cache["state"] = self.rnn(self.embed(ids) * 3, cache.get("state"))
        return self.head(x)


def test_a_module_with_a_cache_of_its_own_reads_the_prefix_once():
    model, settings = pk.wrap(drawn(Stepwise), tiny.tokenizer()), {"candidates": 1, "cache": True}
    [expected] = model.generate_ids(f"{PERSONA} a dog", 4, **settings)
    with model.intervene(swap(tokens="all")):
        [found] = model.generate_ids("a dog", 4, **settings)
    assert found.steps["entropy"] == pytest.approx(expected.steps["entropy"], abs=1e-5)


class Inside(nn.Module):
    """A user's module around a Hugging Face model, to which it hands the cache."""

    def __init__(self):
        super().__init__()
        self.inner = tiny.module()

    def forward(self, ids, past_key_values=None, use_cache=False):
        return self.inner(ids, past_key_values=past_key_values, use_cache=use_cache).logits


@on("inside", "base", "peft", "bridge", quick=("inside", "base"))
@torch.no_grad()
def test_a_kv_prefix_equals_the_concatenation_wherever_a_cache_is_taken(kinds, name):
    makers = {"inside": Inside, "base": lambda: tiny.module().transformer}
    net = makers[name]().eval() if name in makers else kinds(name).module
    model = pk.wrap(net, tiny.tokenizer())

    def first(output):
        return output if isinstance(output, torch.Tensor) else output[0]

    with model.intervene(swap(kind="kv", tokens=None)):
        found = first(model(tiny.TEXTS))
        made = [] if name == "base" else model.generate_ids(tiny.TEXTS, 3)
    for row, text in zip(found, tiny.TEXTS, strict=True):
        expected = first(net(tiny.ids(f"{PERSONA} {text}")))[0, 4:]
        assert_close(row[: len(expected)], expected, atol=1e-4, rtol=0)
    if made:
        assert made == model.generate_ids([f"{PERSONA} {text}" for text in tiny.TEXTS], 3)


@on("gpt", "lstm", "bert", "t5", "lens")
def test_a_kv_prefix_elsewhere_points_to_soft_tokens(kinds, name):
    item = swap(kind="kv", tokens=None)
    with (
        pytest.raises(pk.InputError, match="`kind: embedding`"),
        kinds(name).wrapped().intervene(item),
    ):
        pass


class TwoTables(GPT):
    def __init__(self):
        super().__init__()
        self.bias = nn.Embedding.from_pretrained(torch.zeros(SIZE, SIZE))

    def forward(self, idx):
        return super().forward(idx) + self.bias(idx)


class Cropping(GPT):
    def forward(self, idx, targets=None):
        return super().forward(idx[:, -6:])


@pytest.mark.parametrize(
    ("make", "call", "message"),
    [
        (TwoTables, lambda net, ids: net(ids), 'reads its ids outside "embed"'),
        (Cropping, lambda net, ids: net(ids), "did not reach it"),
        (Cropping, lambda net, ids: net(ids, targets=ids), "`targets`"),
        (GPT, lambda net, ids: net.forward(ids), "without its hooks"),
        (LSTM, lambda net, ids: net(ids.T, net(ids.T)[1]), "continues from `state`"),
    ],
)
def test_a_call_that_the_prefix_would_not_reach_whole_is_refused(make, call, message):
    net = drawn(make)
    with (
        pytest.raises(pk.InputError, match=message),
        pk.wrap(net, tiny.tokenizer()).intervene(swap()),
    ):
        call(net, tiny.ids(tiny.TEXTS[0]))


class BothWays(nn.Module):
    """It takes no mask, so padding would reach every token."""

    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(SIZE, 8), nn.GRU(8, 8, bidirectional=True)

    def forward(self, ids):
        return self.rnn(self.embed(ids))[0]


@torch.no_grad()
def test_self_clustering_pads_no_prompt_of_a_model_that_would_notice():
    net = drawn(BothWays)
    prompts = [
        {"text": text, "label": label}
        for label, ending in {"self": "", "alien": " home", "foil": " and then"}.items()
        for text in (text + ending for text in tiny.TEXTS)
    ]
    rows = measure(SelfClustering(permutations=0), pk.wrap(net, tiny.tokenizer()), prompts)
    pooled = [net(tiny.ids(text).T).mean(0) for text in tiny.TEXTS]
    expected = torch.cat([F.cosine_similarity(*pair) for pair in combinations(pooled, 2)]).mean()
    assert one(rows, "intra_self").value == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("name", "items", "options", "message"),
    [
        ("lstm", [swap()], {}, "crit4 .* needs an attention pattern.*`crit4: null`"),
        ("gpt", [], {"crit4": "attn_self - attn_foil"}, "crit4 .* needs a prefix"),
        ("gpt", [], {"crit1": "align_self - align_alien"}, "crit1 .* needs a prefix"),
        ("t5", [swap()], {"crit2": "align_self - align_alien"}, "crit2 .* state of soft tokens"),
        ("t5", [swap()], {"attention": "decoder_blocks.0.attn.hook_pattern"}, "cross-attention"),
    ],
)
def test_a_criterion_that_cannot_be_measured_is_an_error(kinds, name, items, options, message):
    model = kinds(name).wrapped()
    with pytest.raises(pk.InputError, match=message), model.intervene(*items):
        measure(SelfClustering(**options), model, worded_prompts(2))
