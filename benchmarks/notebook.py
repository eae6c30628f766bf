"""What one call to a picture costs on GPT-2 and one sentence, beside the forward passes that it needs.

    python benchmarks/notebook.py

The target for a warm call is 1.5 times those passes plus half a second, and for `model.sites()` one
second. Drawing is timed apart. Times are CPU seconds on one thread.
"""

import time
from functools import partial

import torch

import probekit as pk

CLEAN = "When John and Mary went to the shops, John gave the bag to"
PAIR = {"text": CLEAN.replace(", John", ", Mary"), "clean": CLEAN}
PAIR |= {"answer": " Mary", "distractor": " John"}
PATCH = {"use": "patch", "source": "clean", "site": "blocks.$layer.hook_resid_pre"}
GRID = {
    "axes": {"layer": {"range": [0, "blocks"]}, "position": {"range": [9, 14]}},
    "interventions": [PATCH | {"positions": "$position"}],
}
NEURON = {"use": "token_values", "site": "blocks.5.mlp.hook_post", "features": 3}
CALLS = {  # the probe, other arguments, and the passes that plain torch would make
    "top_tokens": ("top_tokens", {}, 1),
    "logit_lens": ("logit_lens", {}, 1),
    "attention": ({"use": "attention", "heads": "a9.h9"}, {}, 1),
    "token_values": (NEURON, {}, 1),
    "grid of 60 patches": ("logit_diff", GRID, 62),
}


def seconds(work):
    began = time.process_time()
    value = work()
    return time.process_time() - began, value


def main():
    torch.set_num_threads(1)
    model = pk.wrap("openai-community/gpt2")
    ids = model.feed(PAIR["text"]).ids
    with torch.no_grad():
        one_pass = min(seconds(partial(model.module, ids))[0] for _ in range(4))
    print(f"one pass {one_pass:.2f} s; the first model.sites() {seconds(model.sites)[0]:.2f} s")
    for name, (probe, more, passes) in CALLS.items():
        call = partial(pk.measure, model, [PAIR], probe, **more)
        call()._repr_html_()
        took, result = seconds(call)
        drawing, _ = seconds(result._repr_html_)
        target = 1.5 * passes * one_pass + 0.5
        print(
            f"{name:20} {took:5.2f} s, {took / target:.2f} of the target; drawing {drawing:.2f} s"
        )


if __name__ == "__main__":
    main()
