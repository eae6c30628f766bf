"""Each shipped probe's peak memory at two values of `batch_tokens`, and how its time grows.

    python benchmarks/sizes.py [--prompts 100] [--length 160] [--only loss kl]

The model is a narrow random Llama with 128,000 words. Memory is the peak of the tensors that the run
allocates, so the weights are not in it. Time is CPU time on one thread, against runs with a tenth
of the prompts and a tenth of their length.
"""

import argparse
import random
import tempfile
import time
import warnings
import weakref

import tokenizers
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import probekit as pk

VOCABULARY, WORDS, BUDGETS = 128_000, 200, (512, 4096)
SITE = "blocks.1.hook_resid_post"
PAIRS = {"source": "other"}
PROBES = {
    "attention": {"heads": ["a0.h0", "a1.h1"]},
    "attribution": PAIRS | {"site": "blocks.*.attn.hook_z", "by": "head"},
    "attribution of loss": PAIRS | {"site": SITE, "metric": "loss"},
    "classification": {"label": "class"},
    "decodability": {"shuffles": 0},
    "decode_measures": {},
    "direction": {"site": SITE, "toward": {"label": "self"}, "away": {"label": "alien"}},
    "edge_attribution": PAIRS | {"batch_tokens": max(BUDGETS)},
    "exact_match": {"max_new_tokens": 2},
    "gap": {"batches": 1},
    "gap_by_frequency": {"batches": 1},
    "head_scores": {},
    "interchange_accuracy": {},
    "judge": {"function": len},
    "kl": {},
    "kl at every token": {"positions": "prompt"},
    "logit_attribution": {},
    "logit_diff": {},
    "logit_lens": {"answer": "answer"},
    "loss": {},
    "minimal_pair": {"bad": "other"},
    "probability": {},
    "save_activations": {"site": SITE},
    "self_clustering": {"permutations": 9},
    "top_examples": {"site": SITE, "features": [0, 1]},
}
"""A label starts with the probe's name. The n-gram audits and `source_cut` run no model, and
`native_scale` and `node_accuracy` only TreeHeap's own."""
OF_OUTPUTS = ("decode_measures", "judge")


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside the block hold at one time."""

    def __init__(self, module):
        super().__init__()
        self.live = {x.untyped_storage().data_ptr() for x in module.state_dict().values()}
        self.now = self.most = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        made = operation(*args, **kwargs or {})
        for x in made if isinstance(made, tuple | list) else [made]:
            if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.is_cpu:
                self.count(x.untyped_storage())
        return made

    def count(self, storage):
        if (address := storage.data_ptr()) not in self.live:
            self.live.add(address)
            self.now += storage.nbytes()
            self.most = max(self.most, self.now)
            weakref.finalize(storage, self.free, address, storage.nbytes())

    def free(self, address, size):
        self.live.discard(address)
        self.now -= size


def models():
    words = ["<unk>", "<eos>", *(f"w{number}" for number in range(WORDS))]
    numbers = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_labels=3, **sizes, **tokens)
    torch.manual_seed(0)
    kinds = transformers.LlamaForCausalLM, transformers.LlamaForSequenceClassification
    return [pk.wrap(kind(config).eval(), tokenizer) for kind in kinds]


def rows(count, length, split):
    draw = random.Random(split)

    def text():
        return " ".join(["w0", *(f"w{draw.randrange(WORDS)}" for _ in range(length - 1))])

    answers = {"answer": " w1", "distractor": " w2", "reference": "w1"}
    labels = "self", "alien", "foil"
    return [
        {"text": text(), "other": text(), "class": n % 3, "label": labels[n % 3]} | answers
        for n in range(count)
    ]


def run(model, label, count, length, batch_tokens):
    """The CPU seconds that it takes."""
    use = label.split()[0]
    stage = {"use": "generate", "max_new_tokens": 2} if use in OF_OUTPUTS else {"use": "forward"}
    probe = {"use": use} | PROBES[label]
    recipe = {
        "threads": 1,
        "model": model,
        "data": {split: rows(count, length, split) for split in ("train", "test")},
        "stages": {"read": stage | {"probes": [probe], "batch_tokens": batch_tokens}},
        "analyses": [],
    }
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        result = pk.run(recipe, folder if use == "save_activations" else None, fresh=True)
        assert not result.failures, result.failures
        return time.process_time() - began


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--length", type=int, default=160)
    parser.add_argument("--only", nargs="+", default=list(PROBES), choices=list(PROBES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    count, length, (causal, classifier) = options.prompts, options.length, models()
    memory = " | ".join(f"MB at {tokens:,}" for tokens in BUDGETS)
    print(f"| Probe | {memory} | Seconds | Time for 10 × the prompts | For 10 × the length |")
    print("|---|---|---|---|---|---|")
    for label in options.only:
        model = classifier if label == "classification" else causal
        run(model, label, 9, 8, max(BUDGETS))  # imports, and finds the model's sites
        sizes = (count, length), (count // 10, length), (count, length // 10)
        whole, fewer, shorter = (run(model, label, *size, max(BUDGETS)) for size in sizes)
        peaks = []
        for tokens in BUDGETS:
            with Peak(model.module) as peak:
                run(model, label, count, length, tokens)
            peaks.append(f"{peak.most / 1e6:.1f}")
        times = f"{whole:.2f} | {whole / fewer:.1f} × | {whole / shorter:.1f} ×"
        print(f"| {label} | {' | '.join(peaks)} | {times} |", flush=True)


if __name__ == "__main__":
    main()
