"""Every shipped recipe, shrunk, on a device and on the CPU. It needs no network.

    python tests/check_device.py DEVICE [RECIPE ...]

DEVICE is cuda, mps, or the tests' stand-in for either: pretend, pretend-mps.
"""

import os
import sys
import tempfile
import traceback
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer

import pretend_device
import probekit as pk
import tiny
from check_placement import block_on_a_second_device, no_gradient_enters_float64, tf32

RECIPES = Path(__file__).parents[1] / "recipes"
TEXT = {"use": "text", "path": torch.nn.functional.__file__, "length": 8, "vocabulary": 257}
NGRAM = {"data": TEXT | {"train_tokens": 256}, "model.width": 8, "model.rows": 4096}
NGRAM |= {"stages.fit.batch_size": 16}
KERNEL = {"model.width": 16, "model.hidden": 32, "data.windows": 200, "stages.fit.passes": 1}
PATH = {"source": "corrupt", "sender": "a1.h0", "receiver": "a3.h1<v>"}
CHAT = (
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
ON_HEADS = [
    {"use": "attribution", "site": "blocks.*.attn.hook_z", "source": "corrupt", "by": "position"},
    {"use": "head_scores", "length": 4, "count": 1},
    {"use": "attention", "heads": "a1.h0"},
    "logit_attribution",
]


def judge(tokenizer):
    """A random model that says only "Yes" or "No". Any other would leave outputs without a score."""
    module = tiny.module(vocab_size=len(tokenizer), n_positions=256)
    module.transformer.ln_f.bias.data[0] = 10
    module.lm_head.weight.data[tokenizer.convert_tokens_to_ids(["Yes", "No"]), 0] = 3
    return module


def save_models(folder):
    """Tiny random ones, with a tokenizer that has each word of the recipes' data."""
    bare, files = ByteLevelBPETokenizer(), sorted((RECIPES / "data").iterdir())
    texts = [file.read_text(encoding="utf-8") for file in files]
    bare.train_from_iterator(texts, 9000, 1, False, tiny.SPECIAL)
    special = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
    bare.save(str(folder / "tokenizer.json"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"), **special
    )
    size = {"vocab_size": len(tokenizer)}
    still = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "max_position_embeddings": 256}
    config = tiny.module("bert", **size, **labels).config
    modules = {
        "gpt2": tiny.module(**size, **still, n_layer=7, n_positions=256),
        "llama": tiny.module("llama", **size, max_position_embeddings=256),
        "chat": tiny.module("llama", **size, max_position_embeddings=256),
        "judge": judge(tokenizer),
        "t5": tiny.module("t5", **size),
        "bert": transformers.BertForSequenceClassification(config),
    }
    for name, module in modules.items():
        module.save_pretrained(folder / name)
        tokenizer.chat_template = CHAT if name == "chat" else None
        tokenizer.save_pretrained(folder / name)
    return {name: str(folder / name) for name in modules}


def shrunk(models):
    """By recipe, the changes that make it small."""
    gpt2 = {"model.name": models["gpt2"]}
    sweep = gpt2 | {"data.limit": 4, "axes.layer": [0, 5], "recovered": [], "analyses": []}
    pools = {"data.train_tokens": {"sweep": [256, 512]}}
    plain = "mask_low injection freeze hash_reseed mask_high table_size replay replay_mixed"
    changes = dict.fromkeys(f"{plain} optimizer optimizer_backbone optimizer_budget".split(), NGRAM)
    stream = "blocks.1.hook_resid_post"
    rubric = {
        "use": "judge",
        "metric": "cheer",
        "model": models["judge"],
        "rubric": "Glad? {output}",
    }
    rubric |= {"scores": {"no": 0, "yes": 1}}
    answer = {"use": "generate", "temperature": 0.7, "max_new_tokens": 3, "probes": [rubric]}
    chat = {"model.name": models["chat"], "data.limit": 12}
    chat |= {"stages.find.probes.direction.site": stream}
    return changes | {
        "persona_vector": chat
        | {
            "stages.write.data.limit": 4,
            "stages.write.max_new_tokens": 3,
            "stages.write.probes": [rubric],
            "stages.find.data.where": "cheer > 0",
            "stages.test": answer,
            "arms.persona.interventions.add.site": stream,
            "arms.random.interventions.add.site": stream,
            "arms.random.interventions.add.random.sweep": [0, 1],
            "analyses": [],
        },
        "steered_teacher": chat
        | {
            "stages.teach": answer | {"split": "train"},
            "stages.learn.steps": 3,
            "stages.test": answer,
            "arms.steered.interventions.add.site": stream,
            "arms.untrained.set": {"stages": {"test": answer}, "interventions": []},
        },
        "frequency": NGRAM | {"data.train_tokens": 8192, "stages.fit.batch_size": 128},
        "epoch_length": NGRAM | pools,
        "replay_dose": NGRAM | pools | {"stages.fit.steps": 6},
        "full_size": NGRAM | {"model.heads": 2, "model.layers": 1, "stages.fit.autocast": None},
        "corpus_audit": {"data": TEXT},
        "ngram_memory": {"data": NGRAM["data"], "interventions.ngram_memory.rows": 512},
        "fold_microscope": {
            "model.width": 16,
            "model.hidden": 24,
            "data.pairs": 200,
            "stages.fit.steps": 3,
            "stages.held_out.split": "specimens",
            "stages.held_out.probes.exact_match": {"use": "exact_match", "max_new_tokens": 3},
            "stages.decode.max_new_tokens": 3,
            "axes.depth": [7],
            "interventions.fold_scale.scale.sweep": [0, 0.7071067811865476, 1],
        },
        "t5_microscope": {
            "model.name": models["t5"],
            "data.limit": 3,
            "stages.decode.max_new_tokens": 3,
        },
        "read_kernel": KERNEL | {f"arms.{arm}_32.set": {} for arm in ("root", "kernel")},
        "read_kernel_controls": KERNEL,
        "cache_swap": gpt2
        | {
            "stages.fit.passes": 1,
            "stages.fit.batch_size": 60,
            "stages.fit.probes": ["self_clustering"],
            "analyses": [],
        },
        "kv_swap": {
            "model.name": models["llama"],
            "data.limit": 4,
            "stages.speak.max_new_tokens": 2,
        },
        "decodability": gpt2 | {"data.limit": 36, "stages.read.probes.decodability.shuffles": 1},
        "ioi_patching": sweep | {"arms.heads.interventions.patch.heads.sweep": [0, 3]},
        "causal_tracing": sweep,
        "ioi_circuit": gpt2
        | {
            "data.where": {"answer": " Lucy"},
            "axes": {"share": [0.01, 0.5], "draw": [0]},
            "stages.score.probes.edge_attribution.steps": 2,
            "arms.full.set": {"stages.test.probes": ["logit_diff", *ON_HEADS]},
            "arms.path": {"interventions": [{"use": "path_patch", "during": "test"} | PATH]},
            "recovered": [],
            "analyses": [],
        },
        "language_direction": {
            "model": {"use": "hf", "name": models["llama"]},
            "data.limit": 10,
            "axes": {"layer": [0, 1], "draw": [0, 1]},
            "stages.write.max_new_tokens": 2,
        },
        "function_vectors": {
            "model.name": models["llama"],
            "data.limit": 24,
            "stages.score.data.limit": 24,
            "arms.few_shot.set": {},
            "arms.best_heads.interventions.ablate.site.top": 2,
            "arms.random_heads.interventions.ablate.site.top": 2,
            "arms.random_heads.interventions.ablate.site.random.sweep": [0, 1],
        },
        "erasure": gpt2 | {"data.limit": 120, "data.test": 40},
        "concept_ablation": gpt2 | {"stages.fit.steps": 2},
        "alignment_search": {
            "data": {"use": "hierarchical_equality", "train": 128, "validation": 9, "test": 9},
            "axes.first": [0, 8],
        },
        "steering": gpt2
        | {
            "data.limit": 3,
            "axes.strength": [0, 2],
            "stages.write.max_new_tokens": 2,
            "stages.write.temperature": 1,
            "stages.write.probes.0.classifier": models["bert"],
            "stages.write.probes.1.perplexity": models["gpt2"],
            "arms.random.set.interventions.add.random.sweep": [0, 1],
        },
    }


def compare(name, changes, device):
    """Counts and ranks may flip with rounding, and training amplifies it, so most values must agree."""
    recipe, changes = RECIPES / f"{name}.yaml", {"seeds": [0], "claims": []} | changes
    places = [None, None] if name == "corpus_audit" else [device, "cpu"]
    exports = name == "concept_ablation"  # which needs a result folder
    outs = [tempfile.mkdtemp(dir=os.environ["PROBEKIT_CACHE"]) if exports else None for _ in places]
    runs = zip(places, outs, strict=True)
    results = [pk.run(recipe, out, set=changes, device=place, workers=1) for place, out in runs]
    for result in results:
        assert not (failed := [c["traceback"] for c in result.run["cells"] if c["error"]]), failed[
            0
        ]
        assert not result.run["problems"], result.run["problems"]
    there, here = (result.metrics["value"] for result in results)
    assert len(there) == len(here) > 0
    agreeing = np.isclose(there, here, rtol=2e-2, atol=2e-3).mean()
    assert agreeing > 0.9, f"only {agreeing:.0%} of its values are those of the CPU"


def five_checks(device):
    model, z = pk.wrap(tiny.module("llama"), tiny.tokenizer(), device=device), "attn.hook_z"
    for site in ("hook_mlp_out", z, "attn.hook_k", "attn.hook_result", "hook_v_input"):
        scale = {"site": f"blocks.1.{site}", "positions": "1:"}
        strong, neutral = (pk.intervention("scale", factor=f, **scale) for f in (-3, 1))
        pk.testing.check_identity(model, tiny.TEXTS, neutral)
        pk.testing.check_liveness(model, tiny.TEXTS, strong)
        pk.testing.check_invariance(model, tiny.TEXTS, strong)
        pk.testing.check_restoration(model, tiny.TEXTS, strong)


def resampling(device):
    """With two examples, each must be given the other's activations."""
    model, images = pk.wrap(tiny.convnet(), device=device), tiny.images(2).to(device)
    examples = pk.Examples({"input": image} for image in images)
    for seed in range(6):
        ablate = pk.intervention("ablate", site="0", method="resample")
        with torch.no_grad(), model.intervene(ablate, data=examples, seed=seed):
            found = model(examples)
        torch.testing.assert_close(found.cpu(), model(images).flip(0).cpu(), atol=1e-3, rtol=1e-3)


def dropout(device):
    """It follows the cell's seed, and leaves the device's own generator as it was."""
    fit = {"use": "train", "steps": 3, "every": 1}
    recipe = {"model": tiny.module, "data": [[5, 6, 7, 8]] * 4, "stages": {"fit": fit}}
    generators = torch.get_device_module(torch.device(device).type)
    torch.rand(1, device=device)
    before, losses = generators.get_rng_state(), []
    for _ in range(2):
        losses.append(pk.run(recipe, device=device).metrics["value"].tolist())
        assert torch.equal(generators.get_rng_state(), before)
        torch.rand(1, device=device)
        before = generators.get_rng_state()
    np.testing.assert_allclose(*losses, rtol=1e-4)


def main(device, *names):
    if device.startswith("pretend"):
        device = str(pretend_device.install("mps" if device.endswith("mps") else "cuda"))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PROBEKIT_CACHE"] = folder
        recipes = shrunk(save_models(Path(folder)))
        assert recipes.keys() == {file.stem for file in RECIPES.glob("*.yaml")}
        checks = {name: partial(compare, name, changes) for name, changes in recipes.items()}
        others = five_checks, resampling, dropout
        others += block_on_a_second_device, no_gradient_enters_float64, tf32
        checks |= {check.__name__: check for check in others}
        failures = 0
        for name in names or checks:
            try:
                checks[name](device)
                print(f"ok      {name}", flush=True)
            except Exception:
                failures += 1
                print(f"FAILED  {name}\n{traceback.format_exc(limit=-6)}", flush=True)
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
