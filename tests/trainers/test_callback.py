"""`pk.callback` in transformers' Trainer and TRL's SFTTrainer."""

import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback

import probekit as pk
import small
import tiny
from fine_tuning import (
    CLIP,
    FROZEN,
    MLP,
    ROWS,
    SETTINGS,
    STEPS,
    Halve,
    Mix,
    assert_same,
    batch,
    by_hand,
    layer,
    optimizer_for,
    scheduled,
    trainer,
    weights,
)

pytestmark = pytest.mark.slow
SAVING = {"save_strategy": "steps", "save_steps": 1}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 1}
TABLE = "model.embed_tokens"


class AfterStep(TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_step_end(self, args, state, control, **_):
        self.function(state.global_step)


def hooks_on(net):
    tables = (vars(m)[f"_forward{kind}_hooks"] for m in net.modules() for kind in ("", "_pre"))
    return sum(map(len, tables))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2},
        {"gradient_checkpointing": True},
        {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}},
    ],
    ids=["plain", "accumulated", "checkpointed", "reentrant"],
)
def test_a_run_and_its_evaluations_equal_those_written_by_hand(tmp_path, settings):
    model, (expected, losses) = tiny.model("llama"), by_hand()
    run = trainer(model, scheduled(), tmp_path, **EVALUATING, **settings)
    run.train()
    assert_same(weights(model), expected)
    logged = [row["eval_loss"] for row in run.state.log_history if "eval_loss" in row]
    assert logged == pytest.approx(losses, abs=1e-4)


def test_mixed_precision_equals_autocast_by_hand(tmp_path):
    model = tiny.model("llama")
    trainer(model, scheduled(), tmp_path, bf16=True).train()
    assert_same(weights(model), by_hand(autocast=True)[0])


def test_a_weight_is_bit_identical_for_the_passes_of_its_freeze(tmp_path):
    model, seen = tiny.model("llama"), {}
    weight = model.module.get_submodule(FROZEN).mlp.up_proj.weight
    freeze = pk.intervention("freeze", parameters=FROZEN, after_passes=1, until_passes=2)
    watch = AfterStep(lambda step: seen.update({step: weight.detach().clone()}))
    uneven = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    trainer(model, [freeze], tmp_path, also=[watch], **uneven).train()
    assert [step for step in range(2, 7) if torch.equal(seen[step], seen[step - 1])] == [3, 4]


def on_tables():
    return [
        pk.intervention("hash_reseed", site=TABLE, after_steps=1, until_steps=4),
        pk.intervention("mask_low", site=TABLE, threshold=2, after_steps=2),
    ]


def removing():
    return [
        pk.intervention(
            "orthogonalise", direction=torch.linspace(-1, 2, tiny.WIDTH), until_steps=4
        ),
        pk.intervention("orthogonalise", direction=torch.arange(tiny.WIDTH).cos(), after_steps=1),
    ]


def on_added_tables():
    return [
        pk.intervention("ngram_memory", rows=31),
        pk.intervention("hash_reseed", after_steps=2),
        pk.intervention("mask_high", threshold=2, after_steps=1),
        pk.intervention("table_reset", after_steps=1),
    ]


@pytest.mark.parametrize(
    "items", [lambda: [*scheduled(), small.Jitter(site=MLP)], on_tables, on_added_tables, removing]
)
def test_a_resumed_run_equals_one_that_never_stopped(tmp_path, monkeypatch, items):
    def run(resumed=None):
        monkeypatch.setenv("PROBEKIT_CACHE", str(tmp_path / f"cache-{resumed}"))
        model = tiny.model("llama", attention_dropout=0.2)
        folder = resumed and str(tmp_path / f"checkpoint-{resumed}")
        trainer(model, items(), tmp_path, ROWS, **({} if resumed else SAVING)).train(folder)
        return weights(model), model.state_dict(added=True)

    whole = run()
    for step in (2, 3, 5):
        for found, expected in zip(run(step), whole, strict=True):
            assert_same(found, expected, atol=0)


def test_a_mask_and_a_reseed_equal_hooks_written_by_hand(tmp_path):
    model, net = tiny.model("llama"), tiny.module("llama")
    everything, table = torch.arange(len(tiny.VOCABULARY))[None], net.model.embed_tokens
    with model.intervene(pk.intervention("hash_reseed", site=TABLE)):
        moved = model.module.model.embed_tokens(everything)[0]
    permutation = torch.cdist(moved, table.weight).argmin(1)
    counts = Counter(ROWS[:, :-1].flatten().tolist())
    frequent = torch.tensor([counts[token] > 2 for token in range(len(permutation))])
    trainer(model, on_tables(), tmp_path, ROWS, **SAVING).train()

    optimizer = optimizer_for(list(net.parameters()))
    for step in range(1, STEPS + 1):
        ids = batch(step)
        vectors = table(permutation[ids] if 1 < step <= 4 else ids)
        vectors = vectors * frequent[ids][..., None] if step > 2 else vectors
        net(inputs_embeds=vectors, labels=ids).loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        if step == 3:
            saved = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
            assert_same(
                saved.model.embed_tokens.state_dict(), {"weight": table.weight[permutation]}
            )
    assert_same(weights(model), net.state_dict())


def test_a_reseed_that_cannot_be_saved_is_refused_before_training(tmp_path):
    model = tiny.model("llama", tie_word_embeddings=True)
    run = trainer(model, on_tables()[:1], tmp_path, **SAVING)
    with pytest.raises(pk.InputError, match=r'is tied to.*save_strategy="no"'):
        run.train()
    assert run.state.global_step == 0


def test_a_saved_model_loads_without_probekit_and_its_module_beside_it(tmp_path):
    run = trainer(tiny.model("llama"), scheduled(), tmp_path)
    run.train()
    run.save_model(tmp_path / "final")
    net, report = AutoModelForCausalLM.from_pretrained(tmp_path / "final", output_loading_info=True)
    assert not report["unexpected_keys"]
    loaded = pk.wrap(net)
    pk.load_added(loaded, Mix(site=MLP), tmp_path / "final/probekit/mix.safetensors")
    assert_same(weights(loaded), by_hand()[0])


def test_the_best_model_comes_back_with_its_own_module(tmp_path):
    model, best = tiny.model("llama"), {"load_best_model_at_end": True, "greater_is_better": True}
    run = trainer(model, scheduled(), tmp_path, **SAVING, **EVALUATING, **best)
    run.train()
    losses = by_hand()[1]
    step = 1 + losses.index(max(losses))
    assert step < STEPS
    assert_same(weights(model), by_hand(step)[0])


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_the_hooks_are_gone_when_training_ends_or_raises(tmp_path, error):
    def stop(step):
        assert hooks_on(model.module)
        if error and step == 3:
            raise error

    model = tiny.model("llama")
    run = trainer(model, scheduled(), tmp_path, also=[AfterStep(stop)])
    if error:
        with pytest.raises(error):
            run.train()
    else:
        run.train()
    assert hooks_on(model.module) == 0 and "train" not in vars(model.module)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_the_same_trainer_resumes_after_an_error(tmp_path):
    failures = [RuntimeError]

    def fail(step):
        if step == 5 and failures:
            raise failures.pop()

    model = tiny.model("llama")
    run = trainer(model, scheduled(), tmp_path, also=[AfterStep(fail)], **SAVING)
    with pytest.raises(RuntimeError):
        run.train()
    run.train(resume_from_checkpoint=True)
    assert_same(weights(model), by_hand()[0])


def test_an_added_module_joins_the_users_optimizer_unless_that_has_a_scheduler(tmp_path):
    model = tiny.model("llama")
    optimizer = optimizer_for(list(model.parameters()))
    constant = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    with pytest.raises(pk.InputError, match=r'lacks "added\.mix\.weight"'):
        trainer(model, scheduled(), tmp_path, optimizers=(optimizer, constant)).train()
    trainer(model, scheduled(), tmp_path, optimizers=(optimizer, None)).train()
    assert_same(weights(model), by_hand()[0])


def test_an_added_module_follows_the_mode(tmp_path):
    class Moody(Mix):
        def edit(self, x, context):
            modes.add((torch.is_grad_enabled(), context.built.training))
            return super().edit(x, context)

    modes = set()
    trainer(tiny.model("llama"), [Moody(site=MLP)], tmp_path, max_steps=2, **EVALUATING).train()
    assert modes == {(True, True), (False, False)}


def test_an_orthogonal_matrix_stays_orthogonal_under_weight_decay(tmp_path):
    class Rotate(pk.Edit):
        def build(self, model, data, generator):
            return nn.utils.parametrizations.orthogonal(nn.Linear(tiny.WIDTH, 4, bias=False))

        def edit(self, x, context):
            return x - context.built(x) @ context.built.weight

    model = tiny.model("llama")
    trainer(model, [Rotate(site=MLP)], tmp_path).train()
    basis = model.added["rotate"].weight
    torch.testing.assert_close(basis @ basis.T, torch.eye(4))


def test_lora_equals_peft_from_the_same_start_and_resumes(tmp_path):
    peft, lora = pytest.importorskip("peft"), pk.intervention("lora", rank=2, modules="up_proj")
    model, resumed = tiny.model("llama"), tiny.model("llama")
    run = trainer(model, [lora], tmp_path, gradient_checkpointing=True, **SAVING)
    config = peft.LoraConfig(r=2, target_modules=["up_proj"])
    theirs = peft.get_peft_model(tiny.module("llama"), config)
    expected = [parameter for parameter in theirs.parameters() if parameter.requires_grad]
    pairs = zip(model.added.parameters(), expected, strict=True)
    for ours, other in pairs:
        other.data.copy_(ours)
    run.train()
    trainer(pk.wrap(theirs), [], tmp_path).train()
    torch.testing.assert_close(list(model.added.parameters()), expected)
    assert_same(model.module.state_dict(), tiny.module("llama").state_dict(), atol=0)
    trainer(resumed, [lora], tmp_path).train(str(tmp_path / "checkpoint-2"))
    assert_same(weights(resumed), weights(model), atol=0)


def test_what_would_not_act_is_refused(tmp_path):
    model, late = tiny.model("llama"), Mix(site=MLP, after_steps=STEPS)
    with pytest.raises(pk.InputError, match="would never act"):
        trainer(model, [late], tmp_path).train()
    with pytest.raises(pk.InputError, match="never fired"):
        trainer(model, [pk.intervention("ablate", site=MLP, positions="9:")], tmp_path).train()
    with pytest.raises(pk.InputError, match=r"one pk\.callback"):
        trainer(model, [], tmp_path, also=[pk.callback(model)])
    with pytest.raises(pk.InputError, match="another module"):
        Trainer(
            tiny.module("llama"), trainer(model, [], tmp_path).args, callbacks=[pk.callback(model)]
        )


def test_a_callback_that_is_added_later_is_refused(tmp_path):
    model = tiny.model("llama")
    run = trainer(model, [], tmp_path)
    run.remove_callback(type(added := pk.callback(model, *scheduled())))
    run.add_callback(added)
    with pytest.raises(pk.InputError, match="not to `add_callback`"):
        run.train()


def test_a_checkpoint_without_the_module_is_refused(tmp_path):
    trainer(tiny.model("llama"), scheduled(), tmp_path, **SAVING).train()
    shutil.rmtree(tmp_path / "checkpoint-3" / "probekit")
    with pytest.raises(pk.InputError, match="has no module of mix"):
        trainer(tiny.model("llama"), scheduled(), tmp_path).train(str(tmp_path / "checkpoint-3"))


@pytest.mark.parametrize(
    "packing",
    [{}, {"padding_free": True}, {"packing": True, "max_length": 9}],
    ids=["padded", "padding_free", "packed"],
)
def test_sft_equals_training_on_each_sequence_alone(tmp_path, packing):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    rows = [row[:length] for row, length in zip(ROWS.tolist(), [6, 3, 4, 4, 5], strict=False)]
    model = tiny.model("llama")
    items = pk.intervention("scale", site=MLP, factor=3, positions=[1, -2]), Mix(site=MLP)
    settings = SETTINGS | {"max_steps": 2, "per_device_train_batch_size": 5, "max_length": None}
    trl.SFTTrainer(
        model.module,
        trl.SFTConfig(str(tmp_path), bf16=False, gradient_checkpointing=True, **settings | packing),
        train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        processing_class=model.tokenizer,
        callbacks=[pk.callback(model, *items)],
    ).train()

    def edit(_, args, x):
        factors = torch.ones(x.shape[1], 1)
        factors[[1, -2]] = 3
        x = x * factors
        return x + mix(x)

    net, mix = tiny.module("llama"), layer()
    net.get_submodule(MLP).register_forward_hook(edit)
    parameters = [*net.parameters(), *mix.parameters()]
    optimizer, labelled = optimizer_for(parameters), sum(len(row) - 1 for row in rows)
    for _ in range(2):
        for ids in (torch.tensor([row]) for row in rows):
            net(ids, labels=ids, num_items_in_batch=labelled).loss.backward()
        nn.utils.clip_grad_norm_(parameters, CLIP)
        optimizer.step()
        optimizer.zero_grad()
    assert_same(weights(model), net.state_dict() | mix.state_dict(prefix="added.mix."))


def last_loss(run):
    return [row["eval_loss"] for row in run.state.log_history if "eval_loss" in row][-1]


def test_a_block_after_training_has_the_edits_that_were_trained_with(tmp_path):
    model, rows = tiny.model("llama"), ROWS.tolist()
    items = [pk.intervention("ablate", method="mean", site=MLP), Halve(after_steps=2)]
    run = trainer(model, items, tmp_path, rows, max_steps=3, **EVALUATING)
    run.train()
    for data in (rows, None):
        with model.intervene(*items, step=3, data=data):
            loss = model(batch(1), labels=batch(1)).loss.item()
        assert loss == pytest.approx(last_loss(run), abs=1e-5)
    for wrapper, seed in ((model, 1), (pk.wrap(model.module), 0)):
        with (
            pytest.raises(pk.InputError, match="from the weights of step 3"),
            wrapper.intervene(items[0], step=3, data=rows, seed=seed),
        ):
            pass


@pytest.mark.parametrize(
    ("items", "tied"), [(removing, False), (removing, True), (lambda: on_tables()[:1], False)]
)
def test_every_way_to_save_gives_the_model_that_was_evaluated(tmp_path, items, tied):
    model = tiny.model("llama", tie_word_embeddings=tied)
    run = trainer(model, items(), tmp_path, max_steps=4, **SAVING, **EVALUATING)
    run.train()
    run.save_model(tmp_path / "final")
    with model.intervene(*items(), step=4):
        run.save_model(tmp_path / "in_block")
        model.module.save_pretrained(tmp_path / "own")
    for folder in ("checkpoint-4", "final", "in_block", "own"):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path / folder)
        loss = loaded(batch(1), labels=batch(1)).loss.item()
        assert loss == pytest.approx(last_loss(run), abs=1e-5), folder
    resumed = tiny.model("llama", tie_word_embeddings=tied)
    trainer(resumed, items(), tmp_path, max_steps=4).train(str(tmp_path / "checkpoint-2"))
    assert_same(weights(resumed), weights(model), atol=0)


def test_the_best_model_is_saved_with_the_edits_of_its_step(tmp_path):
    best = {"load_best_model_at_end": True, "greater_is_better": True}
    run = trainer(tiny.model("llama"), removing(), tmp_path, **SAVING, **EVALUATING, **best)
    run.train()
    run.save_model()
    assert run.state.best_global_step < 5
    loss = AutoModelForCausalLM.from_pretrained(tmp_path)(batch(1), labels=batch(1)).loss.item()
    assert loss == pytest.approx(run.state.best_metric, abs=1e-5)


def test_an_untrained_module_does_not_replace_a_trained_one(tmp_path):
    run = trainer(tiny.model("llama"), [Mix(site=MLP)], tmp_path, max_steps=1)
    run.train()
    run.save_model()
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.safetensors")}
    with pytest.raises(pk.InputError, match="is untrained, and would replace"):
        trainer(tiny.model("llama"), [Mix(site=MLP)], tmp_path).save_model()
    assert before == {file: file.read_bytes() for file in before}


@pytest.mark.filterwarnings("ignore:.*compute_loss_func")
def test_an_edit_of_the_head_acts_in_sft_or_is_refused_before_the_first_update(tmp_path):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    model, seen = tiny.model("llama"), []
    settings = SETTINGS | {"max_steps": 2, "gradient_checkpointing": False}

    def sft(after_steps, **options):
        item = pk.intervention("scale", site="lm_head", factor=0, after_steps=after_steps)
        return trl.SFTTrainer(
            model.module,
            trl.SFTConfig(str(tmp_path), bf16=False, **settings),
            train_dataset=datasets.Dataset.from_dict({"input_ids": ROWS.tolist()}),
            processing_class=model.tokenizer,
            callbacks=[pk.callback(model, item)],
            **options,
        )

    def loss(outputs, labels, **_):
        seen.append(bool(outputs.logits.any()))
        return outputs.logits.mean()

    with pytest.raises(pk.InputError, match="without calling the head"):
        sft(1).train()
    assert_same(weights(model), weights(tiny.model("llama")), atol=0)
    assert hooks_on(model.module) == 0
    sft(1, compute_loss_func=loss).train()
    assert seen == [True, False]


def test_importing_probekit_does_not_import_the_trainer():
    code = (
        "import sys, probekit; probekit.callback; sys.exit('transformers.trainer' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
