"""One step of transformers' Trainer under pk.callback, beside the plain step.

Run: python benchmarks/trainer.py [--cuda]

Each variant has a trainer of its own, for a random Llama. They take turns at short runs, and each
figure is the median time from one step's end to the next. On the CPU that is CPU time, of one thread.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise

import torch
import transformers

import probekit as pk

STEPS, ROUNDS, MLP = 5, 20, "blocks.1.hook_mlp_out"
VARIANTS = {
    "nothing active": (1.03, pk.intervention("scale", site=MLP, factor=0.5, until_steps=1)),
    "a freeze": (1.1, pk.intervention("freeze", parameters="model.norm")),
    "one edit": (1.1, pk.intervention("scale", site=MLP, factor=0.5, positions=-1)),
}


class Clock(transformers.TrainerCallback):
    def __init__(self, cuda):
        self.cuda, self.ends, self.seconds = cuda, [], []

    def on_step_end(self, args, state, control, **_):
        if self.cuda:
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter() if self.cuda else time.process_time())

    def on_train_end(self, args, state, control, **_):
        self.seconds += [after - before for before, after in pairwise(self.ends[1:])]
        self.ends = []


def timed_trainer(item, folder, cuda):
    torch.manual_seed(0)
    width, layers, length = (1024, 12, 512) if cuda else (128, 4, 64)
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
    )
    net, clock = transformers.LlamaForCausalLM(config), Clock(cuda)
    settings = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=4,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not cuda,
        bf16=cuda,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(1024, (4 * STEPS, length))]
    callbacks = [clock] if item is None else [pk.callback(pk.wrap(net), item), clock]
    trainer = transformers.Trainer(net, settings, train_dataset=rows, callbacks=callbacks)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer, clock


def main(cuda):
    torch.set_num_threads(1)
    items = {"plain": None} | {name: item for name, (_, item) in VARIANTS.items()}
    with tempfile.TemporaryDirectory() as folder:
        runs = {name: timed_trainer(item, folder, cuda) for name, item in items.items()}
        for _ in range(ROUNDS):
            for trainer, _ in runs.values():
                trainer.train()
    took = {name: statistics.median(clock.seconds) for name, (_, clock) in runs.items()}
    print(f"plain: {1000 * took['plain']:.1f} ms")
    for name, (target, _) in VARIANTS.items():
        print(f"{name} / plain: {took[name] / took['plain']:.3f} (target: at most {target})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true")
    main(parser.parse_args().cuda)
