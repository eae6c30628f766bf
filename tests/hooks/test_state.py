"""`context.state`, against hooks that see each whole sequence alone."""

import copy
import runpy
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import probekit as pk
import tiny
from places import ROOT

slow = pytest.mark.slow
EARLY, LATE = "blocks.0.hook_mlp_out", "blocks.1.hook_mlp_out"  # checkpointing recomputes these
PROMPTS = [tiny.ids(text)[0].tolist() for text in tiny.TEXTS]
STEPS = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}


class Running(pk.Intervention):
    """Add at a late site what the sum of an early one, over the tokens so far, comes to."""

    state_metrics = ("tokens", "long")
    metric_scales = {"tokens": pk.Scale(0, 64)}
    strength: float = 1

    def attach(self, hooks):
        def look(x, context):
            state, real = context.state, context.mask
            before = state.get("sums", torch.zeros_like(x))[:, -1:]
            state["sums"] = before + x.where(real[..., None], 0).cumsum(1)
            state.setdefault("tokens", torch.zeros(len(x), dtype=torch.long))
            state["tokens"] += real.sum(1)
            state["long"] = context.prompt_lengths > 4

        hooks.observe(EARLY, look)
        hooks.edit(LATE, lambda x, context: x + self.strength * context.state["sums"].sin())


@contextmanager
def by_hand(module, strength=1):
    """For sequences that are read whole, and not padded on the left."""
    blocks, seen = module.model.layers, []
    with (
        blocks[0].mlp.register_forward_hook(lambda _, __, x: seen.append(x.cumsum(1))),
        blocks[1].mlp.register_forward_hook(lambda _, __, x: x + strength * seen.pop().sin()),
    ):
        yield


def hooked(observe=None, edit=None):
    class Hooked(pk.Intervention):
        def attach(self, hooks):
            for site, function in (observe or {}).items():
                hooks.observe(site, function)
            for site, function in (edit or {}).items():
                hooks.edit(site, function)

    return Hooked()


@pytest.fixture(scope="module")
def model():
    return tiny.model("llama", eos_token_id=None)


def greedy(module, prompt, steps):
    ids = torch.tensor([prompt])
    for _ in range(steps):
        ids = torch.cat([ids, module(ids).logits[:, -1:].argmax(2)], 1)
    return ids[0, len(prompt) :].tolist()


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_reading_one_site_to_change_another_passes_the_five_checks(model):
    pk.testing.check(model, tiny.TEXTS, Running(), neutral=Running(strength=0), oracle=by_hand)


@slow
def test_an_observer_that_keeps_what_it_sees_itself_passes_under_checkpointing(model):
    seen = {}
    item = hooked({EARLY: lambda x, _: seen.update(x=x.tanh())}, {LATE: lambda x, _: x * seen["x"]})
    pk.testing.check_invariance(model, tiny.TEXTS, item)


@slow
def test_the_checks_find_a_report_that_depends_on_the_batch_or_the_cache(model):
    class Reporting(pk.Intervention):
        state_metrics = ("n",)
        of: str

        def attach(self, hooks):
            def count(x, context):
                step = torch.full([len(x)], 1 if self.of == "passes" else len(x))
                before = context.state.get("n", 0) if self.of == "passes" else 0
                context.state["n"] = before + step

            hooks.observe(EARLY, count)

    for of, cause in (("passes", "the cache"), ("rows", "each input alone")):
        with pytest.raises(AssertionError, match=cause):
            pk.testing.check_invariance(model, tiny.TEXTS, Reporting(of=of))


@pytest.mark.parametrize("cache", [True, False])
def test_state_follows_each_sequence_through_decoding(model, cache):
    with by_hand(model.module), torch.no_grad():
        expected = [greedy(model.module, prompt, 4) for prompt in PROMPTS]
    with model.intervene(Running()):
        found = model.generate_ids(tiny.TEXTS, 4, cache=cache, stop_at_eos=False)
    assert found == expected != model.generate_ids(tiny.TEXTS, 4, stop_at_eos=False)
    assert [row.state["running"]["tokens"] for row in found] == [len(p) + 3 for p in PROMPTS]


@slow
def test_a_sequence_reports_its_state_at_its_own_end():
    def count(x, context):
        context.state["passes"] = context.state.get("passes", 0) + torch.ones(len(x))

    model = tiny.model("llama")
    model.module.generation_config.eos_token_id = model.generate_ids(tiny.TEXTS, 2)[0][1]
    with model.intervene(hooked({EARLY: count})):
        found = model.generate_ids(tiny.TEXTS, 6)
    assert len({len(row) for row in found}) > 1
    assert [row.state["hooked"]["passes"] for row in found] == [len(r) + r.eos for r in found]


@pytest.mark.parametrize(
    "way",
    [
        {"num_beams": 3},
        pytest.param({}, marks=slow),
        pytest.param({"use_cache": False}, marks=slow),
        pytest.param({"cache_implementation": "static"}, marks=slow),
        pytest.param({"prefill_chunk_size": 2}, marks=slow),
        pytest.param({"do_sample": True, "num_return_sequences": 2}, marks=slow),
        pytest.param({"do_sample": True, "num_beams": 2}, marks=slow),
    ],
)
def test_state_follows_the_sequences_of_transformers_generate(model, way):
    def logits(**settings):
        torch.manual_seed(0)
        ids = torch.tensor([PROMPTS[0], PROMPTS[2][:6]])
        return torch.stack(model.module.generate(ids, **STEPS | way | settings).logits)

    with by_hand(model.module):
        expected = logits(use_cache=False, cache_implementation=None, prefill_chunk_size=None)
    with model.intervene(Running()):
        close(logits(), expected)


@slow
@pytest.mark.parametrize("way", [None, {}, {"use_cache": False}, {"num_beams": 2}])
def test_state_goes_from_an_encoder_to_every_step_of_its_decoder(way):
    model, ids = tiny.model("t5"), torch.tensor([PROMPTS[0], PROMPTS[2][:6]])
    reads, writes = "encoder.final_layer_norm", "decoder.final_layer_norm"
    item = hooked(
        {reads: lambda x, context: context.state.update(mean=x.mean(1, keepdim=True))},
        {writes: lambda x, context: x + 5 * context.state["mean"]},
    )
    shift = 5 * model.module.encoder(ids).last_hidden_state.mean(1, keepdim=True)

    def add(_, args, x):
        return x + shift.repeat_interleave(len(x) // 2, 0)

    with model.module.get_submodule(writes).register_forward_hook(add):
        expected = model.module.generate(ids, **STEPS | (way or {}))
    with model.intervene(item):
        if way is None:
            assert model.generate_ids(ids.tolist(), 5) == expected.sequences[:, 1:].tolist()
        else:
            close(model.module.generate(ids, **STEPS | way).logits, expected.logits)


def test_state_goes_with_the_cache_in_a_loop_of_ones_own(model):
    module, one, other = model.module, torch.tensor([[5, 6, 7]]), torch.tensor([[8, 9, 10]])
    with by_hand(module):
        expected = module(torch.tensor([[5, 6, 7, 11]])).logits[:, -1]
    with model.intervene(Running()):
        cache = module(one).past_key_values
        module(other)
        close(module(torch.tensor([[11]]), past_key_values=cache).logits[:, -1], expected)


@slow
@torch.no_grad()
def test_a_cache_whose_state_is_unknown_is_refused(model):
    module, ids, new = model.module, torch.tensor([[5, 6, 7], [8, 9, 10]]), torch.tensor([[5], [6]])
    before = module(ids).past_key_values
    with model.intervene(Running()):
        reordered, cropped = (module(ids).past_key_values for _ in range(2))
        copied = copy.deepcopy(reordered)
        reordered.reorder_cache(torch.tensor([1, 0]))
        cropped.crop(-1)
        causes = ("being filled", "being filled", "reordered", "taken tokens back")
        for cache, cause in zip((before, copied, reordered, cropped), causes, strict=True):
            with pytest.raises(pk.InputError, match=cause):
                module(new, past_key_values=cache)
        with pytest.raises(pk.InputError, match="assisted generation has taken tokens back"):
            module.generate(ids[:1], max_new_tokens=9, assistant_model=tiny.module("gpt2"))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(12, 12), nn.GRU(12, 12, batch_first=True)

    def forward(self, ids, hidden=None, cache=None):
        x, hidden = self.gru(self.embed(ids), (cache or {}).get("hidden", hidden))
        if cache is not None:
            cache["hidden"] = hidden
        return x if cache is not None else (x, hidden)


def test_a_loop_with_another_kind_of_cache_is_refused():
    def count(x, context):
        context.state["tokens"] = context.state.get("tokens", 0) + context.mask.sum(1)

    model, ids, cache = pk.wrap(Recurrent()), torch.tensor([[5, 6, 7]]), {}
    with model.intervene(hooked({"embed": count})):
        assert model.generate_ids([[5, 6, 7]], 3)[0].state == {"hooked": {"tokens": 5}}
        _, hidden = model.module(ids)
        model.module(ids, cache=cache)
        for going_on in ([hidden], [None, cache]):
            with pytest.raises(pk.InputError, match="cannot follow"):
                model.module(ids[:, :1], *going_on)
        with pytest.raises(pk.InputError, match="cannot follow"):
            model.module(ids[:, :1], cache={"hidden": hidden.clone()})


@slow
def test_each_of_two_passes_is_recomputed_with_its_own_state():
    def gradients(module):
        sum(module(torch.tensor([p])).logits.square().mean() for p in PROMPTS[:2]).backward()
        return [parameter.grad for parameter in module.parameters()]

    plain, model = tiny.module("llama"), tiny.model("llama")
    with by_hand(plain):
        expected = gradients(plain)
    model.module.train().gradient_checkpointing_enable({"use_reentrant": False})
    with model.intervene(Running()):
        close(gradients(model.module), expected)
    model.module.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(pk.InputError, match="use_reentrant=False"), model.intervene(Running()):
        gradients(model.module)


@slow
def test_a_gate_learns_through_its_state_in_a_train_stage():
    class Gate(pk.Intervention):
        def build(self, model, data, generator):
            gate = nn.Linear(tiny.WIDTH, 1, bias=False)
            nn.init.constant_(gate.weight, 0.1)
            return gate

        def attach(self, hooks):
            hooks.observe(EARLY, lambda x, c: c.state.update(open=c.built(x).sigmoid()))
            hooks.edit(LATE, lambda x, c: x * c.state["open"])

    plain, ids, seen = tiny.module("llama"), torch.tensor(PROMPTS[:1]), []
    weight, blocks = torch.full([tiny.WIDTH, 1], 0.1, requires_grad=True), plain.model.layers
    blocks[0].mlp.register_forward_hook(lambda _, __, x: seen.append((x @ weight).sigmoid()))
    blocks[1].mlp.register_forward_hook(lambda _, __, x: x * seen.pop())
    before = plain(ids, labels=ids).loss
    weight.data -= 3 * torch.autograd.grad(before, weight)[0]
    after = plain(ids, labels=ids).loss.item()
    assert abs(after - before.item()) > 0.01

    model = tiny.model("llama")
    model.module.gradient_checkpointing_enable({"use_reentrant": False})
    sgd = {"use": "sgd", "lr": 3, "parameters": "added.*"}
    stages = {
        "fit": {"use": "train", "steps": 1, "batch_size": 1, "optimizers": [sgd]},
        "read": {"use": "forward", "probes": ["loss"], "split": "train"},
    }
    recipe = {"model": model, "data": {"train": tiny.TEXTS[:1]}, "stages": stages}
    result = pk.run(recipe | {"interventions": [Gate(during=["fit", "read"])]})
    close(result.rows("loss", stage="read")["value"].item(), after)


@slow
def test_a_donor_pass_has_state_of_its_own(model):
    class Part(Running):
        def attach(self, hooks):
            hooks.structural = True
            super().attach(hooks)

    def between(x, context):
        context.donor(tiny.PAIRED[::-1])
        return x

    with model.intervene(Running()):
        expected = model.generate_ids(tiny.TEXTS, 3)
    with model.intervene(Part(), hooked(edit={"blocks.1.hook_attn_out": between})):
        assert model.generate_ids(tiny.TEXTS, 3) == expected


@slow
def test_a_random_edit_writes_each_sequences_state_once(model):
    def noisy(x, context):
        context.state["tokens"] = context.state.get("tokens", 0) + context.mask.sum(1)
        return x + torch.randn(x.shape, generator=context.generator)

    with model.intervene(hooked(edit={EARLY: noisy})):
        found = model.generate_ids(tiny.TEXTS, 3, stop_at_eos=False)
    assert [row.state["hooked"]["tokens"] for row in found] == [len(p) + 2 for p in PROMPTS]


@slow
def test_state_that_is_misused_is_refused(model):
    write = {LATE: lambda x, context: context.state.update(last=x[:, -1:])}
    feedback = hooked(write, {EARLY: lambda x, context: x + context.state.get("last", 0)})
    pk.testing.check_invariance(model, tiny.TEXTS, feedback)
    for item, cause in [
        (feedback, "several steps at once"),
        (hooked(write, {EARLY: lambda x, context: context.state["last"]}), 'no state "last"'),
        (hooked({EARLY: lambda x, context: context.state.update(a=x.sum())}), r"tensor \[3, "),
    ]:
        with pytest.raises(pk.InputError, match=cause), model.intervene(item):
            model.generate(tiny.TEXTS, 2, cache=False)


@slow
def test_a_model_without_tokens_reports_its_state():
    class Bright(pk.Edit):
        state_metrics = ("mean",)

        def edit(self, x, context):
            context.state["mean"] = x.mean(1)
            return x

    class Nothing(pk.Probe):
        def measure(self, cell):
            return ()

    x, net = torch.randn(3, 4), nn.Sequential(nn.Identity(), nn.Linear(4, 2))
    recipe = {"model": pk.wrap(net), "data": [{"input": row} for row in x]}
    recipe |= {"stages": {"read": {"probes": [Nothing()]}}, "interventions": [Bright(site="0")]}
    assert pk.run(recipe).rows("mean")["value"].tolist() == pytest.approx(x.mean(1).tolist())


def recipe_of(model, **more):
    data = [{"text": text, "group": f"g{n}", "n": n} for n, text in enumerate(tiny.TEXTS)]
    write = {"use": "generate", "max_new_tokens": 3, "stop_at_eos": False, "keep": "n"}
    swept = {"use": Running, "strength": {"sweep": [0.5, 1, 2]}}
    return {
        "model": model,
        "data": data,
        "stages": {"read": {"use": "forward", "probes": ["loss"]}, "write": write},
        "arms": {"control": {}, "on": {"interventions": [swept]}},
    } | more


@slow
def test_cells_that_share_a_batch_report_their_own_state_to_claims(model):
    side = {"strength": 1, "stage": "write"}
    claim = {"says": "It counts", "metric": "tokens", "left": side, "is": "above"}
    result = pk.run(recipe_of(model, claims=[claim | {"right": side | {"stage": "read"}}]))
    assert not any("one at a time" in note for note in result.run["notes"])
    for strength in (0.5, 1, 2):
        with by_hand(model.module, strength), torch.no_grad():
            expected = [greedy(model.module, prompt, 3) for prompt in PROMPTS]
        outputs = result.outputs[result.outputs["strength"] == strength]
        assert list(map(list, outputs["output_ids"])) == expected
        for stage, more in (("read", 0), ("write", 2)):
            rows = result.rows("tokens", stage=stage, strength=strength)
            assert rows["value"].tolist() == [len(prompt) + more for prompt in PROMPTS]
            assert rows["group"].tolist() == ["g0", "g1", "g2"]
    assert result.rows("long", stage="write", strength=1, n=1)["value"].tolist() == [0]
    assert (result.scale("long")[:2], result.scale("tokens")[:2]) == ((0, 1), (0, 64))
    assert result.claims["estimate"].tolist() == [2]


@slow
def test_a_claim_on_a_metric_that_its_cells_do_not_report_is_refused(model):
    claim = {"says": "It fires", "metric": "long", "left": {"strength": 1, "stage": "read"}}
    claim |= {"is": "above", "right": {"arm": "control", "stage": "read"}}
    with pytest.raises(pk.InputError, match='measures "long"'):
        pk.run(recipe_of(model, claims=[claim]))
    with pytest.raises(pk.InputError, match="They differ in stage"):
        pk.run(recipe_of(model, claims=[claim | {"left": {"strength": 1}, "right": 0.0}]))


@slow
def test_the_example_of_conditional_steering_equals_plain_torch_in_both_stages(model):
    file = ROOT / "examples/conditional_steering_plugin/probekit_conditional/__init__.py"
    condition, behavior = 3 * torch.randn(2, tiny.WIDTH, generator=torch.Generator().manual_seed(0))
    projector, scores = torch.outer(condition, condition) / condition.dot(condition), []
    for prompt in PROMPTS:
        output = model.module(torch.tensor([prompt]), output_hidden_states=True)
        h = output.hidden_states[1][0].mean(0)
        scores.append(torch.cosine_similarity(h, torch.tanh(projector @ h), dim=0).item())
    thresholds = [-1, sum(sorted(scores)[:2]) / 2, 1]

    @contextmanager
    def steered(prompts, fires):
        def steer(_, args, x):
            x = x.clone()
            for row, prompt in enumerate(prompts):
                x[row, len(prompt) - 1 :] += fires[row] * behavior
            return x

        with model.module.model.layers[1].register_forward_hook(steer):
            yield

    class Last(pk.Readout):
        def read(self, reading):
            yield {"metric": "logit", "value": reading.logits[:, 0, 7]}

    plugin = runpy.run_path(str(file))["ConditionalSteering"]
    options = {
        "condition_site": "blocks.0.hook_resid_post",
        "condition": pk.Artifact("condition", {"vector": condition}),
        "site": "blocks.1.hook_resid_post",
        "behavior": pk.Artifact("behavior", {"vector": behavior}),
    }
    recipe = recipe_of(model, arms={"on": {}})
    recipe["stages"]["read"]["probes"] = [Last()]
    swept = {"use": plugin, "threshold": {"sweep": thresholds}} | options
    result = pk.run(recipe | {"interventions": [swept]})
    for threshold, label in zip(thresholds, result.cells["threshold"], strict=True):
        fires, logits, outputs = [score > threshold for score in scores], [], []
        for prompt, fired in zip(PROMPTS, fires, strict=True):
            with steered([prompt], [fired]), torch.no_grad():
                logits.append(model.module(torch.tensor([prompt])).logits[0, -1, 7].item())
                outputs.append(greedy(model.module, prompt, 3))
        written = result.outputs[result.outputs["threshold"] == label]
        assert list(map(list, written["output_ids"])) == outputs
        close(result.rows("logit", threshold=label)["value"].tolist(), logits)
        for stage in ("read", "write"):
            assert result.rows("fired", stage=stage, threshold=label)["value"].tolist() == fires
            close(result.rows("similarity", stage=stage, threshold=label)["value"].tolist(), scores)
    below = plugin(threshold=thresholds[1], fires="below", **options)
    oracle = lambda _: steered(PROMPTS, [score < thresholds[1] for score in scores])  # noqa: E731
    pk.testing.check(
        model, tiny.TEXTS, below, neutral=plugin(threshold=1, **options), oracle=oracle
    )


class Counting(pk.Edit):
    def edit(self, x, context):
        context.state["tokens"] = context.state.get("tokens", 0) + context.mask.sum(1)
        return 2 * x

    state_metrics = ("tokens",)


@pytest.mark.parametrize("cache", [True, False])
def test_an_edit_that_writes_state_misses_no_token_outside_its_positions(cache):
    model = tiny.model("llama")
    options = {"max_new_tokens": 4, "stop_at_eos": False, "cache": cache}
    with model.intervene(Counting(site=EARLY, positions=-1, id="it")):
        outputs = model.generate_ids(PROMPTS, **options)
    assert [out.state["it"]["tokens"] for out in outputs] == [len(ids) + 3 for ids in PROMPTS]
    late = model.intervene(Counting(site=EARLY, positions="generated"))
    with pytest.raises(pk.InputError, match="has not seen the earlier tokens"), late:
        model.generate_ids(PROMPTS, **options)
