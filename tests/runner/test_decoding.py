"""However rows leave, join and share their prompts, each gets what it gets alone and without a cache."""

import itertools
import random
import re
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import handwritten
import probekit as pk
import tiny
from probekit import kit
from probekit.ground import bars

NEW = 7
SAMPLED = {"temperature": 1.5, "candidates": 2}
VECTOR = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0)).tolist()
slow = pytest.mark.slow


def _hybrid():
    """Its first layer has a recurrent state, in the same cache as the second's keys."""
    sizes = {"hidden_size": tiny.WIDTH, "num_hidden_layers": 2, "intermediate_size": 40}
    config = transformers.Lfm2Config(
        vocab_size=len(tiny.VOCABULARY),
        num_attention_heads=2,
        num_key_value_heads=1,
        layer_types=["conv", "full_attention"],
        initializer_range=0.2,
        eos_token_id=1,
        **sizes,
    )
    return transformers.Lfm2ForCausalLM(config)


def _mixed_windows():
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    return tiny.module("gemma2", sliding_window=5, tie_word_embeddings=False, **layers)


MODULES = {
    "learned": lambda: tiny.module("gpt2", n_layer=2, tie_word_embeddings=False),
    "window": lambda: tiny.module("mistral", num_hidden_layers=2, sliding_window=4),
    "mixed_windows": _mixed_windows,
    "hybrid": _hybrid,
    "encoder_decoder": lambda: tiny.module("t5", num_layers=2, initializer_factor=0.3),
    "plain": handwritten.GPT,
}


@cache
def subject(kind):
    """Several tokens end an output, so that rows end at different steps."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = MODULES[kind]().eval()
    getattr(module, "generation_config", module).eos_token_id = [1, 5, 9, 13, 17]
    return pk.wrap(module, tiny.tokenizer())


def rows():
    """Two openings after a common one, two equal prompts, and one that is the start of another."""
    draw, words = random.Random(0), tiny.WORDS.split()

    def text(length):
        return " ".join(draw.choices(words, k=length))

    common, openings = text(9), [text(16), text(11)]
    texts = [f"{common} {openings[n % 2]} {text(1 + n % 5)}" for n in range(8)]
    texts += [texts[4], f"{common} {openings[0]}", text(3)]
    others = [text(len(own.split())) for own in texts]
    last = [own.split()[-1] for own in texts]
    return [
        {"id": f"r{n}", "text": own, "other": others[n], "word": last[n], "size": n / 4}
        for n, own in enumerate(texts)
    ]


class Running(pk.Intervention):
    """It adds the mean of the tokens so far, and counts the generated ones from the first on."""

    state_metrics = ("seen",)
    site: str
    strength: float = 1

    def attach(self, hooks):
        hooks.edit(self.site, self.edit)

    def edit(self, x, context):
        state, real = context.state, context.mask
        sums = (x * real[..., None]).cumsum(1) + state.get("sum", 0 * x[:, 0])[:, None]
        state["sum"], state["seen"] = sums[:, -1], state.get("seen", 0) + real.sum(1)
        if (generated := context.chosen("generated")).any():
            state["late"] = state.get("late", 0) + generated.sum(1)
        return x + self.strength * sums / (context.positions + 1).clamp(min=1)[..., None]


class ByExample(pk.Edit):
    """It reads its example, and the first token of a prompt from the last."""

    def edit(self, x, context):
        sizes = torch.tensor(context.examples.column("size"))[:, None, None]
        first = (x * (context.positions == 0)[..., None]).sum(1, keepdim=True)
        return x + sizes * first


def edits(kind):
    stack = "decoder_blocks" if kind == "encoder_decoder" else "blocks"
    site, text_site = (
        f"{stack}.0.hook_resid_post",
        f"{stack}.0.hook_resid_post".replace("de", "en", 1),
    )
    text_site = text_site if kind == "encoder_decoder" else site
    add = {"use": "add", "vector": VECTOR, "site": site}
    word = {"span": "word", "occurrence": -1}
    return {
        "none": [],
        "generated": [add | {"positions": "generated"}],
        "everywhere": [add],
        "some": [
            add | {"site": text_site, "positions": [word, 2 if kind == "encoder_decoder" else 11]}
        ],
        "stateful": [{"use": Running, "site": site}],
        "random": [{"use": "noise", "site": site, "std": 0.5}],
        "resampled": [
            {"use": "ablate", "site": text_site, "method": "resample", "positions": "2:"}
        ],
        "patched": [{"use": "patch", "site": text_site, "source": "other", "positions": "-2:"}],
        "by_example": [{"use": ByExample, "site": text_site, "positions": -1}],
    }


def write(model, arms, data, seeds, **options):
    stages = {"write": {"use": "generate", "max_new_tokens": NEW, **SAMPLED, **options}}
    arms = {name: {"interventions": items} for name, items in arms.items()}
    recipe = {"model": model, "data": data, "seeds": seeds, "stages": stages, "arms": arms}
    return pk.run(recipe | {"analyses": []}, share=options.get("cache", True))


def assert_same(found, expected):
    assert set(found.cells["status"]) == set(expected.cells["status"]) == {"ok"}
    for column in ("arm", "seed", "example", "output_ids", "eos"):
        assert found.outputs[column].tolist() == expected.outputs[column].tolist()
    entropies = (
        [value for steps in result.outputs["steps"] for value in steps["entropy"]]
        for result in (found, expected)
    )
    assert next(entropies) == pytest.approx(next(entropies), abs=2e-4)
    assert found.metrics["value"].tolist() == expected.metrics["value"].tolist()


class Passes:
    """The `[row, token]` shape of each call of the model. A hook would keep rows from leaving."""

    def __init__(self, model, monkeypatch):
        self.shapes, forward = [], nn.Embedding.forward
        table = model.module.get_input_embeddings()

        def counted(module, ids):
            if module is table:
                self.shapes.append(tuple(ids.shape))
            return forward(module, ids)

        monkeypatch.setattr(nn.Embedding, "forward", counted)

    @property
    def tokens(self):
        return sum(count * width for count, width in self.shapes)


@slow
@pytest.mark.filterwarnings("error:.*one at a time")
@pytest.mark.parametrize("kind", MODULES)
def test_a_sweep_of_edits_equals_each_row_alone(kind):
    model, arms = subject(kind), edits(kind)
    alone = write(model, arms, rows()[3:], [0], cache=False, batch_tokens=1)
    assert len(set(alone.outputs["output_ids"].map(len))) > 4
    for tokens in (4096, 100 if kind in ("learned", "window", "mixed_windows") else 400):
        assert_same(write(model, arms, rows()[3:], [0], batch_tokens=tokens), alone)


@slow
def test_rows_that_join_bring_their_state_and_their_donors():
    model, arms = subject("window"), edits("window")
    arms = {name: arms[name] for name in ("generated", "stateful", "resampled")}
    alone = write(model, arms, rows()[:3], [0, 1], cache=False, batch_tokens=1)
    assert_same(write(model, arms, rows()[:3], [0, 1], batch_tokens=70), alone)


@pytest.mark.parametrize("kind", ["learned", "window", pytest.param("mixed_windows", marks=slow)])
@pytest.mark.parametrize("tokens", [None, 20])
def test_greedy_texts_are_those_of_transformers(kind, tokens):
    model, texts = subject(kind), [row["text"] for row in rows()]
    outputs = model.generate_ids(texts, NEW, batch_tokens=tokens)
    for text, output in zip(texts, outputs, strict=True):
        ids = tiny.ids(text)
        made = model.module.generate(ids, max_new_tokens=NEW, do_sample=False)[0, ids.shape[1] :]
        assert output.ids == made[: len(made) - output.eos].tolist()


@slow
def test_a_cache_grows_past_its_room():
    model, prompts = pk.wrap(tiny.module("llama", max_position_embeddings=99)), [[5, 6, 7], [8]]
    settings = {"temperature": 1, "stop_at_eos": False}
    found = model.generate_ids(prompts, 70, **settings)
    assert found == model.generate_ids(prompts, 70, cache=False, **settings)


@pytest.mark.parametrize(("edit", "readings"), [("generated", 1), ("everywhere", 2)])
def test_what_seeds_and_prompts_have_in_common_is_read_once(edit, readings, monkeypatch):
    model, opening = subject("learned"), " ".join(tiny.WORDS.split() * 2)
    data = [f"{opening} {word}" for word in ("cat", "dog", "bird")]
    arms = {"edited": edits("learned")[edit]}
    write(model, arms, data, [0])  # which makes the trials
    passes = Passes(model, monkeypatch)
    outputs = write(model, arms, data, [0, 1]).outputs
    steps = (outputs["output_ids"].map(len) - 1 + outputs["eos"]).tolist()
    assert len(set(steps)) > 1
    assert passes.tokens == readings * (40 + 3) + sum(steps)
    assert len(passes.shapes) == 2 + max(steps)


@slow
@pytest.mark.parametrize("kind", ["hybrid", "encoder_decoder"])
def test_rows_leave_a_cache_of_another_kind(kind, monkeypatch):
    model, prompts = subject(kind), ["the cat sat"] * 6
    model.generate(prompts, NEW, temperature=2)
    calls, forward = [], type(model.module).forward

    def counted(self, attention_mask, **named):
        calls.append(len(attention_mask))
        return forward(self, attention_mask=attention_mask, **named)

    monkeypatch.setattr(type(model.module), "forward", counted)
    outputs = model.generate_ids(prompts, NEW, temperature=2)
    steps = [len(output) - 1 + output.eos for output in outputs]
    assert len(set(steps)) > 1
    assert calls == [1] + [sum(n > step for n in steps) for step in range(max(steps))]


def test_waiting_rows_take_the_places_of_those_that_end(monkeypatch):
    model, prompts = subject("learned"), ["the cat sat"] * 24
    expected = model.generate_ids(prompts, 13, temperature=2)
    passes = Passes(model, monkeypatch)
    assert model.generate_ids(prompts, 13, temperature=2, batch_tokens=16) == expected
    sizes = [count for count, width in passes.shapes if width == 1]
    assert max(sizes) == 4
    assert sum(sizes) / len(sizes) > 3
    assert passes.tokens - sum(sizes) == 3


def test_a_long_prompt_is_read_in_parts(monkeypatch):
    model, text = subject("window"), " ".join(tiny.WORDS.split() * 2)
    expected = model.generate([text, text], 3)[:1]
    passes = Passes(model, monkeypatch)
    assert model.generate(text, 3, batch_tokens=16) == expected
    assert passes.shapes[:3] == [(1, 16), (1, 16), (1, 8)]


@slow
@pytest.mark.parametrize("kind", ["learned", "encoder_decoder"])
def test_decoding_goes_on_in_smaller_batches_when_memory_runs_out(kind, monkeypatch):
    model, site = subject(kind), edits(kind)["generated"][0]["site"]

    def captured():
        with model.capture(site, pool="mean") as acts:
            return model.generate(rows(), NEW, temperature=2), acts[site]

    texts, means = captured()
    model.generate(rows(), NEW)
    forward = nn.Embedding.forward

    def limited(module, ids):
        if len(ids) > 3 and ids.shape[1] == 1:
            raise torch.OutOfMemoryError("out of memory")
        return forward(module, ids)

    monkeypatch.setattr(nn.Embedding, "forward", limited)
    with pytest.warns(UserWarning, match="smaller batches"):
        assert model.generate(rows(), NEW, temperature=2) == texts
        again = captured()
    assert again[0] == texts
    assert torch.allclose(again[1], means, atol=1e-4)


@pytest.mark.parametrize("tokens", [None, 100])
def test_a_capture_follows_its_rows(tokens):
    model, site = subject("learned"), "blocks.1.hook_resid_pre"
    with model.capture(site, positions="generated") as acts:
        outputs = model.generate_ids(rows(), NEW, temperature=2, batch_tokens=tokens)
    assert len(set(map(len, outputs))) > 2
    for found, output in zip(acts[site], outputs, strict=True):
        fed = output.ids[: NEW - 1]
        whole = model.module(torch.tensor([output.input_ids + fed]), output_hidden_states=True)
        expected = whole.hidden_states[1][0, len(output.input_ids) :]
        assert torch.allclose(found[: len(fed)], expected, atol=1e-4)
        assert not found[len(fed) :].any()


def test_a_hook_of_the_users_own_keeps_its_rows():
    model, shifts = subject("learned"), torch.arange(4.0)[:, None, None] * torch.tensor(VECTOR)
    block, expected = model.module.transformer.h[0], []
    for seed, shift in enumerate(shifts):
        with block.register_forward_hook(lambda _, __, x, shift=shift: x + shift):
            expected += model.generate("the cat", NEW, temperature=2, seed=[seed])
    assert len({len(text.split()) for text in expected}) > 1
    with block.register_forward_hook(lambda _, __, x: x + shifts):
        assert model.generate(["the cat"] * 4, NEW, temperature=2, seed=range(4)) == expected


def test_an_edit_finds_each_prompts_end_in_the_last_column():
    def at_the_end(x, context):
        x[:, -1] += 3 * torch.tensor(VECTOR)
        return x

    model = subject("learned")
    with model.attaching() as hooks:
        hooks.edit("blocks.0.hook_resid_post", at_the_end)
        alone = [model.generate_ids(text, 2, candidates=1)[0] for text in tiny.TEXTS]
        together = model.generate_ids(tiny.TEXTS, 2, candidates=1)
    for found, expected in zip(together, alone, strict=True):
        assert found.steps["entropy"] == pytest.approx(expected.steps["entropy"], abs=1e-4)


def test_a_long_call_shows_the_time_left(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    clock = itertools.count(step=1.0)
    monkeypatch.setattr(bars, "time", SimpleNamespace(monotonic=clock.__next__))
    subject("learned").generate(tiny.TEXTS, NEW, stop_at_eos=False)
    assert re.search(r"3/3 outputs.*\d:\d\d", capsys.readouterr().err)


@slow
def test_a_model_that_mistreats_its_cache_gets_no_shortcut():
    class Both(transformers.LlamaForCausalLM):
        """The tokens of one call see each other, as in a prefix language model."""

        def forward(
            self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, **more
        ):
            embedded, real = (
                self.model.embed_tokens(input_ids),
                attention_mask[:, -input_ids.shape[1] :, None],
            )
            embedded = embedded + 0.5 * (embedded * real).sum(1, keepdim=True)
            return super().forward(
                None, attention_mask, position_ids, past_key_values, embedded, **more
            )

    module = tiny.module("llama")
    module.__class__ = Both
    model, texts = pk.wrap(module, tiny.tokenizer()), [row["text"] for row in rows()]
    assert model.generate(texts, 3) == [model.generate(text, 3)[0] for text in texts]


def test_only_the_marked_function_is_tokenwise(monkeypatch):
    class Marked(pk.Edit):
        @kit.tokenwise
        def edit(self, x, context):
            return 2 * x

    class Unmarked(Marked):
        def edit(self, x, context):
            return 2 * x

    model, opening = subject("learned"), " ".join(tiny.WORDS.split() * 2)
    prompts = [f"{opening} cat", f"{opening} dog"]
    model.generate(prompts, 1)
    passes = Passes(model, monkeypatch)
    for plugin in (Marked, Unmarked):
        with model.intervene(plugin(site="blocks.0.hook_resid_post")):
            model.generate(prompts, 1)
    assert passes.shapes == [(1, 40), (2, 1), (2, 41)]


@slow
def test_a_stop_text_is_found_late_in_a_long_output():
    model, settings = subject("learned"), {"temperature": 2, "stop_at_eos": False}
    whole = model.generate(["the"] * 12, 50, **settings)
    assert max(text.find(" a ") for text in whole) > 80
    found = model.generate(["the"] * 12, 50, stop=" a ", **settings)
    assert found == [text.partition(" a ")[0] for text in whole]


@slow
def test_seeds_share_no_model_that_they_draw_and_nothing_that_is_remembered():
    class Drawn(pk.Edit):
        def build(self, model, data, generator):
            return model.remember("shift", lambda: torch.randn(tiny.WIDTH, generator=generator))

        def edit(self, x, context):
            return x + 3 * context.built

    def drawn_model():
        return pk.wrap(transformers.GPT2LMHeadModel(tiny.module().config), tiny.tokenizer())

    edit = {"use": Drawn, "site": "blocks.0.hook_resid_post"}
    for model, arms in ((subject("learned"), {"a": [edit]}), (drawn_model, {"a": []})):
        together = write(model, arms, tiny.TEXTS, [0, 1], temperature=0).outputs
        alone = write(model, arms, tiny.TEXTS, [1], temperature=0).outputs
        ids = [together[together["seed"] == seed]["output_ids"].tolist() for seed in (0, 1)]
        assert ids[0] != ids[1] == alone["output_ids"].tolist()
