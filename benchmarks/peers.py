"""probekit against TransformerLens, nnsight and pyvene on distilgpt2, in one run.

    python benchmarks/peers.py [--threads 2] [--rounds 3]     (needs the extra `peers`)

Each tool has its own float32 copy of the model, already loaded. probekit's time is the whole
`pk.run` call, with no result folder and nothing cached. The tools take turns, medians are reported,
and every answer is compared with that of plain torch hooks.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import nnsight
import pyvene
import torch
import transformers
from transformer_lens import TransformerBridge
from transformer_lens.patching import get_act_patch_attn_head_out_all_pos, get_act_patch_resid_pre

import probekit as pk

NAME = "distilbert/distilgpt2"
LAYERS, HEADS, LAYER, NEW_TOKENS = 6, 12, 3, 4
SITE = f"blocks.{LAYER}.hook_resid_pre"
SENTENCE = "When {} and {} went to the shops, {} gave the bag to"
NAMES = ["John", "Mary", "Tom", "Anna", "Paul", "Kate", "Mark", "Lisa", "James"]


def pair(clean, corrupt):
    texts = {"clean": SENTENCE.format(*clean), "text": SENTENCE.format(*corrupt)}
    return texts | {"answer": f" {clean[1]}", "distractor": f" {clean[0]}"}


PAIR = pair(["John", "Mary", "John"], ["John", "Mary", "Mary"])  # they differ from token 10 of 15
EARLY = pair(["John", "Mary", "John"], ["Mary", "John", "Mary"])  # from token 2
PAIRS = [pair([a, b, a], [b, a, b]) for a, b in pairwise(NAMES)]
STRENGTHS = list(range(-40, 41, 10))
OPENINGS = ["The", "I think the", "Honestly, the", "She said that the"]
TOPICS = ["movie", "food", "weather", "hotel", "new book"]
PROMPTS = [f"{opening} {topic} was" for opening in OPENINGS for topic in TOPICS]


def load():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()


class Work:
    """The inputs that every tool gets."""

    def __init__(self):
        tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token

        def tokens(pairs, key):
            texts = [tokenizer.bos_token + each[key] for each in pairs]
            return tokenizer(texts, return_tensors="pt").input_ids

        self.clean, self.corrupt = tokens([PAIR], "clean"), tokens([PAIR], "text")
        self.early = tokens([EARLY], "text")
        self.all_clean, self.all_corrupt = tokens(PAIRS, "clean"), tokens(PAIRS, "text")
        self.length = self.clean.shape[1]
        answers = [each["answer"] + each["distractor"] for each in PAIRS]
        self.all_names = tokenizer(answers, return_tensors="pt").input_ids
        self.names = tokenizer(PAIR["answer"] + PAIR["distractor"]).input_ids
        self.prompts = dict(tokenizer(PROMPTS, return_tensors="pt", padding=True))
        self.greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
        self.greedy["pad_token_id"] = tokenizer.pad_token_id
        direction = torch.randn(768, generator=torch.Generator().manual_seed(0))
        self.vector = direction / direction.norm()

    def score(self, logits):
        return logits[0, -1, self.names[0]] - logits[0, -1, self.names[1]]

    def mean_score(self, logits):
        both = logits[:, -1].gather(1, self.all_names)
        return (both[:, 0] - both[:, 1]).mean()

    def grid(self, cell, columns=None):
        columns = range(columns or self.length)
        return torch.tensor([[cell(layer, at) for at in columns] for layer in range(LAYERS)])

    def both_grids(self, patching):
        late, early = partial(patching, self.corrupt), partial(patching, self.early)
        return {"patching": late, "early patching": early}

    def sweep(self, continued):
        return torch.stack([continued(s * self.vector)[:, -NEW_TOKENS:] for s in STRENGTHS])


def plain_hooks(work):
    model = load()

    def entering(layer, change):
        block = model.transformer.h[layer]
        return block.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))

    def patching(corrupt):
        clean = []
        with ExitStack() as stack:
            for layer in range(LAYERS):
                stack.enter_context(entering(layer, lambda x: clean.append(x) or x))
            model(work.clean)

        def cell(layer, at):
            chosen = (torch.arange(work.length) == at)[:, None]
            with entering(layer, lambda x: clean[layer].where(chosen, x)):
                return work.score(model(corrupt).logits)

        return work.grid(cell)

    def heads():
        clean, projections = [], [block.attn.c_proj for block in model.transformer.h]
        with ExitStack() as stack:
            for each in projections:
                stack.enter_context(each.register_forward_pre_hook(lambda _, a: clean.append(a[0])))
            model(work.all_clean)

        def cell(layer, head):
            chosen = (torch.arange(HEADS) == head).repeat_interleave(768 // HEADS)
            change = projections[layer].register_forward_pre_hook
            with change(lambda _, args: clean[layer].where(chosen, args[0])):
                return work.mean_score(model(work.all_corrupt).logits)

        return work.grid(cell, HEADS)

    def continued(shift):
        with entering(LAYER, lambda x: x + shift):
            return model.generate(**work.prompts, **work.greedy)

    def one_edit():
        with entering(LAYER, lambda x: x * 0.5):
            return model(work.clean).logits

    others = {"heads": heads, "steering": lambda: work.sweep(continued), "one edit": one_edit}
    return work.both_grids(patching) | others


def with_probekit(work):
    model = pk.wrap(NAME)
    with_bos = pk.wrap(model, bos=True)
    common = {"version": 1, "threads": torch.get_num_threads()}

    def grid(pairs, site, option, count):
        patch = {"use": "patch", "source": "clean", "site": f"blocks.$layer.{site}"}
        recipe = common | {
            "model": with_bos,
            "data": pairs,
            "axes": {"layer": {"range": [0, LAYERS]}, "at": {"range": [0, count]}},
            "stages": {"read": {"use": "forward", "probes": ["logit_diff"]}},
            "interventions": [patch | {option: "$at"}],
        }
        rows = pk.run(recipe, fresh=True).metrics
        return torch.tensor(rows.pivot_table(index="layer", columns="at", values="value").values)

    def steering():
        add = {"use": "add", "site": SITE, "vector": work.vector, "strength": {"sweep": STRENGTHS}}
        write = {"use": "generate", "max_new_tokens": NEW_TOKENS, "stop_at_eos": False}
        recipe = {
            "model": model,
            "data": PROMPTS,
            "stages": {"write": write},
            "interventions": [add],
        }
        rows = pk.run(common | recipe, fresh=True).outputs.sort_values("strength", kind="stable")
        return torch.tensor(rows["output_ids"].tolist()).view(len(STRENGTHS), len(PROMPTS), -1)

    def one_edit():
        with model.intervene(pk.intervention("scale", site=SITE, factor=0.5)):
            return model(work.clean).logits

    return {
        "patching": partial(grid, [PAIR], "hook_resid_pre", "positions", work.length),
        "early patching": partial(grid, [EARLY], "hook_resid_pre", "positions", work.length),
        "heads": partial(grid, PAIRS, "attn.hook_z", "heads", HEADS),
        "steering": steering,
        "one edit": one_edit,
    }


def with_transformer_lens(work):
    model = TransformerBridge.boot_transformers(NAME, device="cpu")

    def patching(corrupt):
        sites = [f"blocks.{layer}.hook_resid_pre" for layer in range(LAYERS)]
        clean = model.run_with_cache(work.clean, names_filter=sites)[1]
        return get_act_patch_resid_pre(model, corrupt, clean, work.score)

    def heads():
        sites = [f"blocks.{layer}.attn.hook_z" for layer in range(LAYERS)]
        clean = model.run_with_cache(work.all_clean, names_filter=sites)[1]
        return get_act_patch_attn_head_out_all_pos(model, work.all_corrupt, clean, work.mean_score)

    def continued(shift):
        settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "stop_at_eos": False}
        ids, mask = work.prompts["input_ids"], work.prompts["attention_mask"]
        with model.hooks(fwd_hooks=[(SITE, lambda x, hook: x + shift)]):
            return model.generate(ids, attention_mask=mask, verbose=False, **settings)

    def one_edit():
        return model.run_with_hooks(work.clean, fwd_hooks=[(SITE, lambda x, hook: x * 0.5)])

    others = {"heads": heads, "steering": lambda: work.sweep(continued), "one edit": one_edit}
    return work.both_grids(patching) | others


class NNsight:
    def __init__(self, work):
        options = {"task": "text-generation", "dispatch": True, "device": "cpu"}
        self.work, self.model = work, nnsight.TransformersModel(NAME, **options)
        self.blocks = self.model.transformer.h

    def clean(self):
        with self.model.trace(self.work.clean):
            streams = torch.stack([block.input for block in self.blocks]).save()
        return streams

    def patching(self, corrupt):
        clean = self.clean()

        def cell(layer, at):
            with self.model.trace(corrupt):
                self.blocks[layer].input[:, at] = clean[layer, :, at]
                score = self.work.score(self.model.output.logits).save()
            return score

        return self.work.grid(cell)

    def batched_patching(self, corrupt):
        """As an expert would: one batch for each layer, and only the last position unembedded."""
        clean, scores = self.clean(), torch.empty(LAYERS, self.work.length)
        for layer in range(LAYERS):
            with self.model.trace(logits_to_keep=1) as tracer:
                for at in range(self.work.length):
                    with tracer.invoke(corrupt):
                        self.blocks[layer].input[:, at] = clean[layer, :, at]
                        scores[layer, at] = self.work.score(self.model.output.logits)
        return scores

    def continued(self, shift):
        with self.model.generate(**self.work.prompts, **self.work.greedy) as tracer:
            for _ in tracer.iter[:NEW_TOKENS]:
                self.blocks[LAYER].input = self.blocks[LAYER].input + shift
            ids = tracer.result.save()
        return ids

    def one_edit(self):
        with self.model.trace(self.work.clean):
            self.blocks[LAYER].input = self.blocks[LAYER].input * 0.5
            logits = self.model.output.logits.save()
        return logits


def with_pyvene(work):
    model = load()

    def at_layers(layers, **how):
        places = [{"layer": layer, "component": "block_input"} | how for layer in layers]
        return pyvene.IntervenableModel(places, model=model)

    def patching(corrupt):
        collect = pyvene.CollectIntervention(keep_last_dim=True)
        everywhere = {"base": list(range(work.length))}
        found = at_layers(range(LAYERS), intervention=collect)(
            {"input_ids": work.clean}, unit_locations=everywhere
        )
        clean = torch.stack(found[0][1]).view(LAYERS, 1, work.length, -1)
        swaps = [
            at_layers([n], intervention_type=pyvene.VanillaIntervention) for n in range(LAYERS)
        ]

        def cell(layer, at):
            given = {
                "unit_locations": {"base": at},
                "source_representations": clean[layer, :, [at]],
            }
            return work.score(swaps[layer]({"input_ids": corrupt}, **given)[1].logits)

        return work.grid(cell)

    def continued(shift):
        steered = at_layers([LAYER], intervention=lambda x, _: x + shift)
        return steered.generate(work.prompts, intervene_on_prompt=True, **work.greedy)[1]

    halved = at_layers([LAYER], intervention=lambda x, _: x * 0.5)
    return {
        **work.both_grids(patching),
        "steering": lambda: work.sweep(continued),
        "one edit": lambda: halved({"input_ids": work.clean})[1].logits,
    }


def race(job, runners, rounds, clock):
    """Median seconds by tool. The first tool's answer is the reference."""
    names, seconds, answers = list(runners), {name: [] for name in runners}, {}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            began = clock()
            answers[name] = runners[name]()
            seconds[name].append(clock() - began)
    print(f"\n{job}")
    for name in names:
        found, expected = answers[name], answers[names[0]]
        if expected.is_floating_point():
            gap = (found - expected).abs().max().item()
            agrees, shown = gap < 2e-3, f"largest difference {gap:.0e}"
        else:
            same = (found == expected).all(-1)
            agrees, shown = same.all(), f"{same.sum()} of {same.numel()} texts equal"
        print(f"  {name:20}{statistics.median(seconds[name]) * 1000:9.1f} ms   {shown}")
        if not agrees:
            raise SystemExit(f"{name} does not agree with {names[0]}.")
    return {name: statistics.median(times) for name, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    work = Work()
    traced = NNsight(work)
    tools = {
        "plain hooks": plain_hooks(work),
        "probekit": with_probekit(work),
        "TransformerLens": with_transformer_lens(work),
        "nnsight": {
            **work.both_grids(traced.patching),
            "steering": lambda: work.sweep(traced.continued),
            "one edit": traced.one_edit,
        },
        "nnsight, batched": work.both_grids(traced.batched_patching),
        "pyvene": with_pyvene(work),
    }

    def timed(job, rounds):
        return race(
            job, {name: jobs[job] for name, jobs in tools.items() if job in jobs}, rounds, clock
        )

    edit = timed("one edit", 20 * options.rounds)
    patching, steering = timed("patching", options.rounds), timed("steering", options.rounds)
    early, heads = timed("early patching", options.rounds), timed("heads", options.rounds)
    best = min(steering[name] for name in ("TransformerLens", "nnsight", "pyvene"))
    print()
    for label, ratio, target in [
        ("patching, TransformerLens", patching["TransformerLens"] / patching["probekit"], 10),
        ("patching, batched nnsight", patching["nnsight, batched"] / patching["probekit"], 1.5),
        ("early patching, TransformerLens", early["TransformerLens"] / early["probekit"], 10),
        ("heads, TransformerLens", heads["TransformerLens"] / heads["probekit"], 4),
        ("steering, the best peer", best / steering["probekit"], 1.4),
    ]:
        print(f"{label} / probekit: {ratio:.2f} (target: at least {target})")
    overhead = edit["probekit"] / edit["plain hooks"]
    print(f"one edit, probekit / a plain hook: {overhead:.3f} (target: at most 1.05)")


if __name__ == "__main__":
    main()
