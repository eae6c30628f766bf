import probekit as pk

model = pk.wrap("openai-community/gpt2", bos=True)
model.sites()


prompt = "When John and Mary went to the shops, John gave the bag to"
silence = pk.intervention("ablate", site="blocks.*.hook_attn_out", positions=-1)

with model.intervene(silence), model.capture("blocks.11.hook_resid_post", positions=-1) as acts:
    edited = model.generate([prompt], max_new_tokens=1)

model.generate([prompt], max_new_tokens=1), edited, acts


pair = {
    "text": "When John and Mary went to the shops, Mary gave the bag to",
    "clean": prompt,
    "answer": " Mary",
    "distractor": " John",
}
patch = {
    "use": "patch",
    "source": "clean",
    "site": "blocks.$layer.hook_resid_pre",
    "positions": {"sweep": {"range": [0, 15]}, "as": "position"},
}
recipe = {
    "question": "Where does GPT-2 keep who gets the bag?",
    "model": model,
    "data": [pair],
    "axes": {"layer": {"range": [0, 12]}},
    "stages": {
        "read": {
            "use": "forward",
            "probes": [{"use": "logit_diff", "answer": "answer", "distractor": "distractor"}],
        }
    },
    "interventions": [patch],
    "analyses": [{"use": "heatmap", "metric": "logit_diff", "x": "position", "y": "layer"}],
}
result = pk.run(recipe)
result


result.metrics.nlargest(3, "value")[["layer", "position", "value"]]


class Clamp(pk.Edit):
    """Limit activations to plus or minus `limit`."""

    limit: float

    def edit(self, x, context):
        return x.clamp(-self.limit, self.limit)


clamp = {"use": Clamp, "site": "blocks.*.mlp.hook_post", "limit": {"sweep": [0.25, 0.5, 1, 2, 4]}}
changes = {
    "data": [pair | {"text": prompt}],
    "axes": {},
    "interventions": [clamp],
    "analyses": [{"use": "response", "metric": "logit_diff", "x": "limit", "log": True}],
}
pk.run(recipe, set=changes).figures["logit_diff against limit"]


from probekit_circuits import draw_attention, draw_circuit, score_edges

twins = [pair | {"text": prompt, "corrupt": pair["text"]}]
draw_circuit(score_edges(model, twins, source="corrupt", steps=5), sizes=[10, 25, 50])


draw_attention(model, prompt, ["a9.h9", "a10.h7"])
