"""`batch_tokens` bounds what a probe takes in and holds, and a run outlives a lack of memory."""

import random
import runpy
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import probekit as pk
import tiny
from places import ROOT

SIZES = runpy.run_path(str(ROOT / "benchmarks/sizes.py"))
LARGE = 40_000
"""A vocabulary of which 20 tokens' budget holds the logits of four positions."""
SITE = "blocks.0.hook_mlp_out"


def texts(*lengths):
    draw = random.Random(0)
    return [" ".join(draw.choices(tiny.WORDS.split(), k=length)) for length in lengths]


def run(model, data, stage, **recipe):
    return pk.run({"model": model, "data": data, "stages": {"s": stage}, "analyses": []} | recipe)


def scaled(module, factor):
    """By hand, on a GPT-2."""
    return module.transformer.h[0].mlp.register_forward_hook(lambda *given: given[2] * factor)


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {}), ("gemma2", {"final_logit_softcapping": 0.5})],
    ids=["head is last", "soft cap"],
)
def test_the_loss_of_a_long_prompt_is_taken_from_slices_of_its_logits(family, options):
    model, [text] = tiny.model(family, vocab_size=LARGE, **options), texts(50)
    ids = tiny.ids(text)[0]
    expected = F.cross_entropy(model.module(ids[None]).logits[0, :-1], ids[1:]).item()
    stage = {"probes": ["loss"], "batch_tokens": 20}
    run(model, texts(3), stage)  # the model's trials
    with SIZES["Peak"](model.module) as peak:
        result = run(model, [text], stage)
    assert result.rows("loss")["value"].item() == pytest.approx(expected, abs=1e-5)
    assert peak.most < 50 * LARGE * 4 / 2


@pytest.mark.slow
def test_slices_pass_through_what_an_encoder_decoder_adds_after_its_head():
    sizes = {f"{side}coder_{size}": 2 for side in ("en", "de") for size in ("layers", "ffn_dim")}
    config = transformers.BartConfig(vocab_size=LARGE, d_model=16, **sizes)
    torch.manual_seed(0)
    module = transformers.BartForConditionalGeneration(config).eval()
    module.final_logits_bias.normal_()
    source, answer = [5, 6, 7], list(range(10, 40))
    decoded = torch.tensor([[config.decoder_start_token_id, *answer]])
    logits = module(torch.tensor([source]), decoder_input_ids=decoded).logits
    expected = F.cross_entropy(logits[0, :-1], torch.tensor(answer)).item()
    stage = {"probes": [{"use": "loss", "target": "said"}], "batch_tokens": 20}
    result = run(module, [{"ids": source, "said": answer}], stage)
    assert result.rows("loss")["value"].item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("factors", [[-2], [-2, 0, 3]], ids=["alone", "shared"])
def test_kl_at_every_token_compares_each_slice_with_the_unedited_model(factors):
    model, [text] = tiny.model(vocab_size=LARGE), texts(30)
    before, expected = model.module(tiny.ids(text)).logits.log_softmax(2), []
    for factor in factors:
        with scaled(model.module, factor):
            after = model.module(tiny.ids(text)).logits.log_softmax(2)
        expected.append((before.exp() * (before - after)).sum(2).mean().item())
    stage = {"probes": [{"use": "kl", "positions": "prompt"}], "batch_tokens": 20}
    edit = {"use": "scale", "site": SITE, "factor": {"sweep": factors}}
    result = run(model, [text], stage, interventions=[edit])
    assert result.rows("kl")["value"].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_a_gradient_passes_through_the_slices_and_keeps_none():
    model, (text, other) = tiny.model(vocab_size=LARGE), texts(50, 50)
    seen, ids = [], tiny.ids(text)[0]
    with model.module.transformer.h[0].mlp.register_forward_hook(lambda *x: seen.append(x[2])):
        model.module(tiny.ids(other))
        loss = F.cross_entropy(model.module(ids[None]).logits[0, :-1], ids[1:])
    expected = ((seen[0] - seen[1]) * torch.autograd.grad(loss, seen[1])[0]).sum().item()
    probe = {"use": "attribution", "site": SITE, "source": "other", "metric": "loss"}
    stage = {"probes": [probe], "batch_tokens": 20}
    run(model, [{"text": "the cat", "other": "a cat"}], stage)
    with SIZES["Peak"](model.module) as peak:
        result = run(model, [{"text": text, "other": other}], stage)
    assert result.rows("attribution")["value"].item() == pytest.approx(expected, abs=1e-5)
    assert peak.most < 50 * LARGE * 4 / 2


class Cramped(nn.Module):
    """It raises as CUDA does at more than `room` tokens in eval mode."""

    def __init__(self, room):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.inner, self.head = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9)
        self.room = room

    def forward(self, ids):
        x = self.inner(self.embed(ids))
        if ids.numel() > self.room and not self.training:
            assert all(earlier() is None for earlier in FAILED), "a failed pass was not freed"
            FAILED.append(weakref.ref(x))
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return self.head(x)


FAILED = []
ROWS = torch.randint(9, (12, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"id": f"r{n:02}", "ids": row} for n, row in enumerate(ROWS.tolist())]


class Stranger(pk.Probe):
    """It asks for more tokens than the stage allows, and yields before its later passes."""

    def measure(self, cell):
        yield {"metric": "begun", "value": 1}
        for batch in cell.model.batches(cell.examples, tokens=1024):
            for example, logits in zip(batch, cell.model.logits(batch), strict=True):
                yield {"metric": "top", "value": logits.max(), "example": example["id"]}
            yield {"metric": "rows", "value": len(batch)}


STAGES = {"forward": {"use": "forward"}, "train": {"use": "train", "steps": 1, "every": 1}}


@pytest.mark.parametrize("kind", STAGES)
def test_a_stage_bounds_the_batches_of_a_probe_that_knows_nothing_of_it(kind):
    stage = STAGES[kind] | {"probes": [Stranger()], "batch_tokens": 24}
    result = run(Cramped(1000), {"train": DATA, "test": DATA}, stage)
    assert set(result.rows("rows", last=False)["value"]) == {3}


@pytest.mark.parametrize("kind", STAGES)
def test_a_run_that_lacks_memory_goes_on_with_the_same_results(kind):
    def measured(room):
        stage = STAGES[kind] | {"probes": ["loss", Stranger()]}
        result = run(Cramped(room), {"train": DATA, "test": DATA}, stage)
        return result.metrics.query("metric != 'rows'"), result.run["notes"]

    FAILED.clear()
    (expected, _), (found, notes) = measured(1000), measured(30)
    assert FAILED
    assert found["metric"].tolist() == expected["metric"].tolist()
    assert found["value"].tolist() == pytest.approx(expected["value"].tolist(), abs=1e-6)
    assert kind == "train" or any("ran out of memory" in note for note in notes)


@pytest.mark.slow
def test_activations_go_on_in_smaller_batches_and_leave_the_wrapper_as_it_was():
    model = pk.wrap(Cramped(30).eval())
    with pytest.warns(UserWarning, match="ran out of memory"):
        found = model.activations(DATA, "inner")["inner"]
    assert torch.allclose(found, model.module.inner(model.module.embed(ROWS[:, -1])), atol=1e-6)
    assert model.batch_tokens == 4096


class AllAtOnce(pk.Probe):
    def measure(self, cell):
        yield {"metric": "top", "value": cell.model.logits(cell.examples).max()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("probe", "words"),
    [
        ("loss", "loss runs out of memory on a single example.*Shorten"),
        (Stranger(), "on a single example"),
        (AllAtOnce(), "loop over `cell.model.batches"),
    ],
)
def test_what_cannot_fit_is_an_error_that_says_what_to_change(probe, words):
    data = [*DATA, {"id": "long", "ids": [1] * 40}] if probe != AllAtOnce() else DATA
    with pytest.warns(UserWarning, match=words):
        run(Cramped(30), data, {"probes": [probe]})


@pytest.mark.slow
@pytest.mark.parametrize("label", ["direction", "top_examples", "save_activations"])
def test_what_a_probe_keeps_does_not_grow_with_the_examples(label):
    model, peaks = SIZES["models"]()[0], []
    for count in (9, 800, 1600):
        with SIZES["Peak"](model.module) as peak:
            SIZES["run"](model, label, count, 8, 512)
        peaks.append(peak.most)
    assert peaks[2] < 1.2 * peaks[1]


def test_a_training_step_that_lacks_memory_names_accumulate():
    stage = {"use": "train", "steps": 1, "mode": "eval"}
    FAILED.clear()
    with pytest.warns(UserWarning, match="Raise the stage's `accumulate`"):
        run(Cramped(30), DATA, stage)
    FAILED.clear()
