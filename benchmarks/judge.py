"""Judging by a rubric, beside plain transformers in batches of like length.

    python benchmarks/judge.py [--outputs 64] [--threads 2] [--rounds 3] [--numbers]

The judge is SmolLM2-135M-Instruct. A tiny random model writes the outputs, and probekit's time is what
the judge adds to the whole `pk.run` call. Both sides have their judge loaded. Times are CPU times.
"""

import argparse
import statistics
import time
import warnings
from collections import defaultdict

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import probekit as pk

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUBRIC = (
    "You will read a question and an answer. A cheerful answer is warm, hopeful and glad to help. "
    "Judge only its tone.\nQuestion: {text}\nAnswer: {output}\n"
)
YES_OR_NO = RUBRIC + "Is the answer cheerful? Say yes or no.", {"no": 0, "yes": 1}
NUMBER = RUBRIC + "How cheerful is it, from 0 to 100? Give only the number.", {"range": [0, 101]}


def writer(tokenizer):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(NAME, **sizes, **heads)
    return pk.wrap(AutoModelForCausalLM.from_config(config, dtype=torch.float32), tokenizer)


def with_probekit(model, count, rubric=None, scores=None):
    judge = {"use": "judge", "model": NAME, "rubric": rubric, "scores": scores}
    write = {"use": "generate", "max_new_tokens": 24, "temperature": 1}
    write["probes"] = [judge] if rubric else []
    questions = [f"{n} friends are coming. What shall we cook?" for n in range(2, count + 2)]
    recipe = {"model": model, "data": questions, "stages": {"write": write}, "analyses": []}
    with warnings.catch_warnings(action="ignore"):
        return pk.run(recipe).outputs


@torch.no_grad()
def by_hand(judge, tokenizer, outputs):
    """Only spellings of one token count here, so the scores differ a little from probekit's."""
    texts = [YES_OR_NO[0].format(text=row.input, output=row.output) for row in outputs.itertuples()]
    turns = [[{"role": "user", "content": text}] for text in texts]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    no, yes = (
        [ids[0] for ids in tokenizer([*forms, *(f" {f}" for f in forms)]).input_ids if not ids[1:]]
        for forms in (("no", "No", "NO"), ("yes", "Yes", "YES"))
    )
    scores = torch.zeros(len(prompts))
    for batch in torch.tensor(list(map(len, prompts))).argsort().split(16):
        fed = tokenizer.pad({"input_ids": [prompts[i] for i in batch]}, return_tensors="pt")
        positions = (fed.attention_mask.cumsum(1) - 1).clamp(min=0)
        logits = judge(**fed, position_ids=positions, logits_to_keep=1, use_cache=False).logits
        p = logits[:, -1].softmax(1)
        mass = p[:, no + yes].sum(1)
        scores[batch] = (p[:, yes].sum(1) / mass).where(mass >= 0.25, torch.nan)
    return scores


def timed(work, *arguments):
    began = time.process_time()
    return work(*arguments), time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--outputs", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--numbers", action="store_true", help="also time a scale of 0 to 100")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
    judge = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
    model, ratios = writer(tokenizer), defaultdict(list)
    by_hand(judge, tokenizer, with_probekit(model, 1, *YES_OR_NO))
    for _ in range(options.rounds):
        _, writing = timed(with_probekit, model, options.outputs)
        outputs, ours = timed(with_probekit, model, options.outputs, *YES_OR_NO)
        expected, plain = timed(by_hand, judge, tokenizer, outputs)
        ratios["yes or no"].append((ours - writing) / plain)
        if options.numbers:
            _, ours = timed(with_probekit, model, options.outputs, *NUMBER)
            ratios["0 to 100"].append((ours - writing) / plain)
    found = torch.tensor(outputs.reindex(columns=["judge"])["judge"].to_numpy())
    print(f"{int(found.isfinite().sum())} of {len(found)} outputs have a score for yes or no.")
    print(f"The scores differ by at most {(found - expected).nan_to_num().abs().max():.1e}.")
    for name, values in ratios.items():
        print(
            f"{name}: {statistics.median(values):.2f} of the time of plain yes or no ({plain:.1f} s)"
        )


if __name__ == "__main__":
    main()
