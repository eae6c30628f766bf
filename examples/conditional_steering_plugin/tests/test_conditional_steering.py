from contextlib import contextmanager

import torch

import probekit as pk

TEXTS = ["The cat sat on the", "Hello there", "Two and two make", "Rain"]
CONDITION, BEHAVIOR = torch.randn(2, 768, generator=torch.Generator().manual_seed(0))


def steering(**options):
    return pk.intervention(
        "conditional_steering",
        condition_site="blocks.1.hook_resid_post",
        condition=pk.Artifact("condition", {"vector": CONDITION}),
        site="blocks.3.hook_resid_post",
        behavior=pk.Artifact("behavior", {"vector": BEHAVIOR}),
        **options,
    )


def similarity(hidden):
    """Of one prompt `[position, width]`, as the paper writes it."""
    h, projector = hidden.mean(0), torch.outer(CONDITION, CONDITION) / CONDITION.dot(CONDITION)
    return torch.cosine_similarity(h, torch.tanh(projector @ h), dim=0).item()


def test_conditional_steering_passes_the_five_checks():
    model = pk.wrap("distilbert/distilgpt2")
    prompts = model.encode(TEXTS)
    passes = (model.module(torch.tensor([ids]), output_hidden_states=True) for ids in prompts)
    scores = [similarity(output.hidden_states[2][0]) for output in passes]
    threshold = sum(sorted(scores)[1:3]) / 2  # two prompts meet it

    @contextmanager
    def by_hand(module):
        def steer(_, args, x):
            x = x.clone()
            for row, ids in enumerate(prompts):
                if scores[row] > threshold:
                    x[row, len(ids) - 1] += BEHAVIOR
            return x

        with module.transformer.h[3].register_forward_hook(steer):
            yield

    strong, neutral = steering(threshold=threshold), steering(threshold=1)
    pk.testing.check(model, TEXTS, strong, neutral=neutral, oracle=by_hand)
