import torch

import probekit as pk

model = pk.wrap("distilbert/distilgpt2", bos=True)
prompts = ["The Eiffel Tower is in the city of", "My favourite food is"]

halve = pk.intervention("scale", site="blocks.3.hook_mlp_out", factor=0.5, positions=-1)
with torch.no_grad(), model.intervene(halve), model.capture("blocks.*.hook_resid_post") as acts:
    logits = model(prompts).logits
print(logits.shape, acts["blocks.5.hook_resid_post"].shape)


output = model("The cat sat")  # whatever the module returns
logits = model.logits([{"text": "The cat sat"}, {"text": "Hello"}])  # only the logits


two_heads = pk.intervention("ablate", site="blocks.4.attn.hook_z", heads=[1, 7], positions=-1)


clean = "When John and Mary went to the shops, John gave the bag to"
corrupt = "When John and Mary went to the shops, Mary gave the bag to"

patch = pk.intervention("patch", source=[clean], site="blocks.2.hook_resid_mid")
with torch.no_grad():
    with model.intervene(patch):
        patched = model.logits(corrupt)
    assert torch.allclose(patched, model.logits(clean), atol=1e-3)


mean = pk.intervention("ablate", method="mean", site="blocks.4.attn.hook_z", heads=[1, 7])
with torch.no_grad(), model.intervene(mean, data=prompts):
    ablated = model.logits(clean)


def noise(x, context):
    return x + torch.randn(x.shape, generator=context.generator).to(x)


with model.intervene(pk.intervention(noise, site="blocks.1.hook_resid_pre", positions=-1), seed=1):
    print(model.generate(prompts, max_new_tokens=4))


with torch.no_grad(), model.intervene(halve):
    halved = model.logits(clean)
    with model.unedited():
        plain = model.logits(clean)
assert not torch.equal(halved, plain)


with (
    torch.no_grad(),
    model.capture("blocks.4.attn.hook_pattern", positions=-1, heads=[0, 5]) as acts,
):
    model(prompts)
print(acts["blocks.4.attn.hook_pattern"].shape)  # [2, 2, 1, keys]


pooled = model.activations(prompts * 50, "blocks.2.hook_resid_post", pool="mean")
print(pooled["blocks.2.hook_resid_post"].shape)  # [100, 768]


[mary], [john] = model.encode([" Mary", " John"], special=False)


def prefers_mary(logits):
    return logits[:, -1, mary] - logits[:, -1, john]


grads = model.gradients(clean, "blocks.*.hook_mlp_out", prefers_mary)
print(grads["blocks.3.hook_mlp_out"].shape)  # [1, 15, 768], like a capture of that site


steer = pk.intervention(
    "add", site="blocks.3.hook_resid_pre", toward=["I love it"], away=["I hate it"], strength=1
)
with model.intervene(steer):
    greedy = model.generate(prompts, max_new_tokens=6)
    sampled = model.generate(prompts, max_new_tokens=6, temperature=0.8, top_p=0.95, seed=[1, 2])
print(greedy, sampled)


block = model.module.transformer.h[5]
optimizer = torch.optim.AdamW(block.parameters(), lr=1e-5)
batch = model.tokenizer(clean, return_tensors="pt")
before = block.mlp.c_fc.weight.clone()

with model.intervene(halve, pk.intervention("freeze", parameters="transformer.h.5.mlp")):
    for _ in range(2):
        optimizer.zero_grad()
        model.module(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
assert torch.equal(block.mlp.c_fc.weight, before)


def train(steps, *interventions):
    with model.intervene(*interventions):
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model.module(**batch, labels=batch["input_ids"]).loss
            loss.backward()
            optimizer.step()
    return loss.item()


fork = model.fork(optimizer)
control = train(2)
fork.restore()
edited = train(2, pk.intervention("ablate", site="blocks.3.hook_mlp_out"))
fork.restore()
assert train(2) == control != edited
