"""Decoding on a chat model: probekit, hooks around transformers' `generate`, nnsight, and a limit.

    python benchmarks/decoding.py [--shape sampled] [--way probekit] [--rounds 1] [--cpu-time]

The limit is written by hand for this one model. It reads what the prompts share once, reads each
prompt once where no edit acts on it, and drops a row when it ends. The hooks and nnsight have every
row in one batch, which is the best that they can do. The ways sample differently, so they are
compared by their time for each new token. Greedy texts are compared too.
"""

import argparse
import copy
import importlib.util
import statistics
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers

import probekit as pk

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You answer questions for the visitors of a small town library. Keep each answer short and plain, "
    "and never make up opening hours, prices or names. If you do not know something, say so in one "
    "sentence. Do not use lists or headings. Many visitors are children, so choose simple words, and "
    "do not talk about anything that would frighten them. Answer in English."
)
QUESTIONS = [
    "What is the capital of Italy?",
    "Why is the sky blue?",
    "Say hello.",
    "How do bees make honey?",
    "What is two plus two?",
    "Tell me a story about a fox.",
]
ASKED = [
    "What do {} eat?",
    "Where do {} live?",
    "Are {} dangerous? Say yes or no.",
    "Name one thing that {} are good at.",
    "My daughter would like to know how long {} sleep.",
    "Describe {} in three words.",
    "Can {} swim?",
    "Write a line of a song about {}.",
    "How big do {} get, compared with a person?",
    "Is there a famous book about {}?",
]
ANIMALS = (
    "cats dogs owls bees whales foxes frogs horses spiders penguins bears goats crabs bats ducks wolves "
    "snails camels eagles rabbits"
)
MANY = [asked.format(animal) for asked in ASKED for animal in ANIMALS.split()]


@dataclass(frozen=True)
class Shape:
    questions: list
    seeds: list
    strengths: list
    positions: str
    new: int
    temperature: float = 0


SHAPES = {
    "sampled": Shape(QUESTIONS, [0, 1, 2, 3], [0.5, 1], "generated", 96, 0.7),
    "greedy": Shape(QUESTIONS, [0], [0, 0.25, 0.5, 0.75, 1], "all", 48),
    "many": Shape(MANY, [0], [0.5], "generated", 24),
}


class Race:
    """Each way returns the rows' new tokens, by strength, then seed, then prompt."""

    def __init__(self, model, shape, prompts, batch_tokens=4096):
        self.model, self.shape, self.prompts, self.net = model, shape, prompts, model.module
        self.batch_tokens, config = batch_tokens, self.net.config
        self.layer, self.eos = config.num_hidden_layers // 2, config.eos_token_id
        drawn = torch.randn(config.hidden_size, generator=torch.Generator().manual_seed(0))
        self.vector = drawn.to(model.device)
        self.copies = len(shape.seeds) * len(shape.strengths)
        strengths = torch.tensor(shape.strengths, device=model.device)
        by_row = strengths.repeat_interleave(len(shape.seeds) * len(prompts))
        self.shifts = by_row[:, None, None] * self.vector
        self.options = {"max_new_tokens": shape.new, "pad_token_id": self.eos, "do_sample": False}
        if shape.temperature:
            self.options |= {"do_sample": True, "temperature": shape.temperature, "top_k": 0}

    def padded(self, rows):
        width = max(map(len, rows))
        ids = [[self.eos] * (width - len(row)) + row for row in rows]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        return (torch.tensor(x, device=self.model.device) for x in (ids, mask))

    def ended(self, rows):
        return [row[: row.index(self.eos)] if self.eos in row else row for row in rows]

    def steering(self, shifts):
        def steer(_, __, x):
            return x + shifts() if x.shape[1] == 1 or self.shape.positions == "all" else x

        return self.net.model.layers[self.layer].register_forward_hook(steer)

    def probekit(self):
        shape = self.shape
        steer = {"use": "add", "site": f"blocks.{self.layer}.hook_resid_post"}
        steer |= {"vector": self.vector.tolist(), "positions": shape.positions}
        write = {"use": "generate", "max_new_tokens": shape.new, "temperature": shape.temperature}
        recipe = {
            "model": self.model,
            "data": self.prompts,
            "seeds": shape.seeds,
            "threads": torch.get_num_threads(),
            "stages": {"write": write | {"batch_tokens": self.batch_tokens}},
            "interventions": [steer | {"strength": {"sweep": shape.strengths}}],
            "analyses": [],
        }
        return pk.run(recipe).outputs["output_ids"].tolist()

    def hooks(self):
        ids, mask = self.padded(self.prompts * self.copies)
        with self.steering(lambda: self.shifts):
            made = self.net.generate(ids, attention_mask=mask, **self.options)
        return self.ended(made[:, ids.shape[1] :].tolist())

    def nnsight(self):
        ids, mask = self.padded(self.prompts * self.copies)
        block, first = self.traced.model.layers[self.layer], int(self.shape.positions != "all")
        with self.traced.generate(**self.options) as tracer:
            with tracer.invoke(input_ids=ids, attention_mask=mask):
                for _ in tracer.iter[first : self.shape.new]:
                    block.output = block.output + self.shifts
            with tracer.invoke():
                made = tracer.result.save()
        return self.ended(made[:, ids.shape[1] :].tolist())

    def limit(self):
        net, shape, cache = self.net, self.shape, transformers.DynamicCache()
        count, columns = len(self.prompts), zip(*self.prompts, strict=False)
        shared = next(n for n, tokens in enumerate(columns) if len(set(tokens)) > 1)
        readers = self.copies if shape.positions == "all" else 1
        shifts = self.shifts[::count]
        with self.steering(lambda: shifts):
            opening, _ = self.padded([self.prompts[0][:shared]] * readers)
            net.model(opening, past_key_values=cache)
            cache.batch_repeat_interleave(count)
            ids, mask = self.padded([row[shared:] for row in self.prompts] * readers)
            mask, shifts = F.pad(mask, (shared, 0), value=1), self.shifts
            numbers = (mask.cumsum(1) - 1)[:, shared:]
            logits = net(ids, mask, numbers, cache, logits_to_keep=1).logits[:, 0]
            rows = torch.arange(len(shifts), device=ids.device)
            cache.batch_select_indices(rows % len(ids))
            logits, mask = logits[rows % len(ids)], mask[rows % len(ids)]
            written = ids.new_full((len(rows), shape.new), self.eos)
            for step in range(shape.new):
                chosen = logits.argmax(1, keepdim=True)
                if shape.temperature:
                    chosen = torch.multinomial((logits / shape.temperature).softmax(1), 1)
                written[rows, step] = chosen[:, 0]
                live = (chosen[:, 0] != self.eos).nonzero()[:, 0]
                if not len(live) or step == shape.new - 1:
                    break
                if len(live) < len(chosen):
                    rows, chosen, mask, shifts = rows[live], chosen[live], mask[live], shifts[live]
                    cache.batch_select_indices(live)
                mask = F.pad(mask, (0, 1), value=1)
                logits = net(chosen, mask, mask.sum(1, keepdim=True) - 1, cache).logits[:, 0]
        return self.ended(written.tolist())

    @torch.no_grad()
    def run(self, ways, rounds, clock=time.perf_counter):
        """Print each way's median time for a new token, and how it compares with the first's."""
        self.model.generate_ids(self.prompts[:2], 2)  # probekit tries a model out once
        if "nnsight" in ways:
            import nnsight

            own = {"task": "text-generation", "tokenizer": copy.deepcopy(self.model.tokenizer)}
            self.traced = nnsight.TransformersModel(copy.deepcopy(self.net), **own)
        found = {way: [] for way in ways}
        for _ in range(rounds):
            for way in ways:
                began = clock()
                rows = getattr(self, way)()
                found[way].append(((clock() - began) / sum(map(len, rows)), rows))
        medians = {way: statistics.median_low(runs) for way, runs in found.items()}
        first, expected = medians[ways[0]]
        for way, (seconds, rows) in medians.items():
            tokens = sum(map(len, rows))
            line = f"  {way:9}{seconds * tokens:6.1f} s for {tokens:,} tokens: {seconds * 1e3:6.2f} ms each"
            if way != ways[0]:
                line += f", {seconds / first:.2f} times {ways[0]}'s"
            if way != ways[0] and not self.shape.temperature:
                same = sum(ours == theirs for ours, theirs in zip(rows, expected, strict=True))
                line += f"; {same} of {len(rows)} texts equal"
            print(line, flush=True)


def on_random_weights(device, layers):
    """Without a download: the same shapes on a model of the same build. No token ends an output by itself,
    so the head is tilted until about one token in fifty is the EOS."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
    config = transformers.LlamaConfig(
        vocab_size=49152,
        num_hidden_layers=layers,
        num_key_value_heads=3,
        initializer_range=0.1,
        **sizes,
    )
    net = transformers.LlamaForCausalLM(config).eval()
    net.lm_head.weight.data[config.eos_token_id] *= 2
    model, opening = pk.wrap(net, device=device), torch.randint(3, 49152, (90,)).tolist()
    for name, shape in SHAPES.items():
        lengths = [len(question.split()) + 6 for question in shape.questions]
        prompts = [opening + torch.randint(3, 49152, (length,)).tolist() for length in lengths]
        print(f"decoding, {name}")
        Race(model, shape, prompts, batch_tokens=32768).run(["probekit", "hooks", "limit"], 2)


def main():
    ways = ["probekit", "hooks", "limit"]
    if importlib.util.find_spec("nnsight"):  # of the extra `peers`
        ways.append("nnsight")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--way", nargs="+", choices=ways, default=ways)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--layers", type=int, help="keep only so many, for a quick look")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    parser.add_argument("--random-on", metavar="DEVICE", help="all shapes, with random weights")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    if options.random_on:
        return on_random_weights(options.random_on, options.layers or 12)
    cut = {"num_hidden_layers": options.layers} if options.layers else {}
    net = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, **cut)
    model = pk.wrap(net.eval(), transformers.AutoTokenizer.from_pretrained(NAME), system=SYSTEM)
    for name in options.shape:
        print(name)
        race = Race(model, SHAPES[name], model.encode(SHAPES[name].questions))
        race.run(
            options.way,
            options.rounds,
            time.process_time if options.cpu_time else time.perf_counter,
        )


if __name__ == "__main__":
    main()
