import probekit as pk

model = pk.wrap("distilbert/distilgpt2", bos=True)
pairs = [
    {
        "text": f"When {first} and {second} went to the store, {first} gave a ring to",
        "corrupt": "When Kate and Paul went to the store, Eric gave a ring to",
        "answer": f" {second}",
        "distractor": f" {first}",
    }
    for first, second in [("John", "Mary"), ("Anna", "Tom"), ("Mark", "Lisa")]
]
metric = pk.Metric(use="logit_diff")
print(metric(model, pairs))  # one value for each pair
grads = model.gradients(pairs, "blocks.*.attn.hook_z", metric)


from probekit_circuits import draw_circuit, score_edges

scores = score_edges(model, pairs, source="corrupt", metric="logit_diff", steps=5)
draw_circuit(scores, sizes=[10, 25, 50])  # shows itself in a notebook


best = pk.intervention("circuit", source="corrupt", scores=scores, top=500)
with model.intervene(best):
    print(metric(model, pairs))


from probekit_circuits import draw_attention

draw_attention(model, pairs[0]["text"], ["a4.h9", "a5.h7"])
