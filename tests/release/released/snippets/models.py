import probekit as pk

model = pk.wrap("distilbert/distilgpt2")
with model.capture("blocks.3.attn.hook_q", "blocks.3.attn.hook_result") as acts:
    model("The cat sat")
assert acts["blocks.3.attn.hook_q"].shape == (1, 3, 12, 64)
assert acts["blocks.3.attn.hook_result"].shape == (1, 3, 12, 768)
