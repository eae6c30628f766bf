import probekit as pk

model = pk.wrap("distilbert/distilgpt2")
persona = {"texts": ["I am Wren, and I keep the village garden."]}
placebo = pk.intervention("cache_swap", kind="kv", content="noise", match=persona)
with model.intervene(placebo, seed=0):
    print(model.generate([" Every morning I"], max_new_tokens=8))
