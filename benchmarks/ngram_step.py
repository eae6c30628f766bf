"""One training step of ngram_gpt, beside plain PyTorch with dense tables and fused Adam.

Run: python benchmarks/ngram_step.py          the laptop size, on one CPU thread
     python benchmarks/ngram_step.py --cuda   the full size in bf16; add --compile to compile blocks

On the CPU the variants take turns, and each figure is a median. Both sides run the same network.
"""

import argparse
import gc
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F

import probekit as pk
from probekit import kit
from probekit_basics.data.corpora.files import PythonStdlib
from probekit_basics.training import NextToken
from probekit_ngram.gpt import NgramGPT
from probekit_ngram.optimizer import RowRMSProp


class Variant:
    def __init__(self, data, batch_size, parts=1, dense=False, mask=False, compiled=False, **model):
        torch.manual_seed(0)
        self.model, self.dense = NgramGPT(**model).place(data), dense
        self.cell, self.cuda = pk.Cell(self.model, data), self.model.device.type == "cuda"
        self.batches = [b for b in data.split("train").batches(batch_size) if len(b) == batch_size]
        self.part, self.seconds, self.stack = batch_size // parts, [], ExitStack()
        backbone = [p for name, p in self.model.named_parameters() if "memory" not in name]
        self.optimizers = [torch.optim.AdamW(backbone, 6e-4, (0.8, 0.95), fused=True)]
        if tables := list(self.model.memory.parameters()):
            self.optimizers.append(
                torch.optim.Adam(tables, 0.0768, (0.0, 0.99), 1e-10, fused=True)
                if dense
                else RowRMSProp(tables)
            )
        for table in self.model.memory.tables.values():
            table.embedding.sparse = not dense
        for block in self.model.blocks if compiled else ():
            block.compile()
        if mask:
            item = pk.intervention("mask_low", threshold=8)
            self.stack.enter_context(self.model.intervene(item, data=data))

    def loss(self, batch):
        if not self.dense:
            return NextToken().loss(self.cell, batch)
        tokens = batch.tokens().to(self.model.device)
        logits = self.model.module(tokens[:, :-1]).flatten(0, 1).float()
        return F.cross_entropy(logits, tokens[:, 1:].flatten())

    def step(self):
        batch = self.batches[len(self.seconds) % len(self.batches)]
        start = time.perf_counter()
        for part in batch.batches(self.part):
            with torch.autocast("cuda", torch.bfloat16) if self.cuda else ExitStack():
                loss = self.loss(part) * len(part) / len(batch)
            loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if self.cuda:
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - start)

    @property
    def median(self):
        return statistics.median(self.seconds[3:])


def laptop(cache):
    torch.set_num_threads(1)
    data = PythonStdlib(train_tokens=131072).load(None, cache)
    variants = {"no table": Variant(data, 32, orders=[])}
    for bits in (18, 20):
        variants[f"sparse 2^{bits}"] = Variant(data, 32, rows=1 << bits)
        variants[f"dense 2^{bits}"] = Variant(data, 32, rows=1 << bits, dense=True)
    variants["masked 2^18"] = Variant(data, 32, mask=True)
    # A dense step empties the CPU's caches for whichever comes next, so those run apart.
    for dense, steps in ((False, 128), (True, 15)):
        turns = [variant for variant in variants.values() if variant.dense == dense]
        for step in range(steps):
            for variant in random.Random(step).sample(turns, len(turns)):
                variant.step()
    variants["masked 2^18"].stack.close()
    took = {name: variant.median for name, variant in variants.items()}
    for name, seconds in took.items():
        print(f"{name:12} {1000 * seconds:7.1f} ms")
    for slow, fast, target in [
        ("dense 2^18", "sparse 2^18", "at least 2.5"),
        ("dense 2^20", "sparse 2^20", "at least 6"),
        ("sparse 2^18", "no table", "at most 1.25"),
        ("sparse 2^20", "no table", "at most 1.25"),
        ("masked 2^18", "sparse 2^18", "under 1.05"),
    ]:
        print(f"{slow} / {fast}: {took[slow] / took[fast]:.2f} (target: {target})")


def full_size(cache, compiled):
    data = PythonStdlib(length=2048, vocabulary=8192).load(None, cache)
    model = {"layers": 8, "heads": 6, "width": 768, "rows": 1 << 20, "device": "cuda"}
    took = {}
    print(torch.cuda.get_device_name())
    for name in ("dense", "sparse"):
        torch.cuda.reset_peak_memory_stats()
        variant = Variant(data, 72, 3, name == "dense", compiled=compiled, **model)
        for _ in range(15):
            variant.step()
        took[name] = variant.median
        print(f"{name:7} {took[name]:.3f} s {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
        del variant
        gc.collect()
    print(
        f"estimated for sparse: {NgramGPT(**model).footprint(data, 72, 3, True).total / 2**30:.1f} GiB"
    )
    print(
        f"dense / sparse: {took['dense'] / took['sparse']:.2f} (target: 1.3, and 0.25 s on an H100)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    if arguments.cuda and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.cuda:
            full_size(kit.Cache(Path(folder)), arguments.compile)
        else:
            laptop(kit.Cache(Path(folder)))
