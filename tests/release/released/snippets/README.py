import probekit as pk

model = pk.wrap("distilbert/distilgpt2")
halve = pk.intervention("scale", site="blocks.3.hook_mlp_out", factor=0.5, positions=[-1])
with model.intervene(halve), model.capture("blocks.*.hook_resid_post") as acts:
    print(model.generate(["The cat sat on"], max_new_tokens=8))
