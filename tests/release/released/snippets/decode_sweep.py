import probekit as pk

model = pk.wrap("distilbert/distilgpt2")
site = "blocks.0.hook_mlp_out"
prompts = [
    "The capital of France is",
    "She opened the door and",
    "To make bread, you need",
    "The results of the study show",
]


with model.intervene(pk.intervention("scale", site=site, factor=0.5)):
    print(model.generate(prompts[0], max_new_tokens=12))
print(model.generate(prompts[0], max_new_tokens=12))


knob = {"knob": "factor", "native": {"factor": 1}}
result = pk.run(
    {
        "question": "What does distilgpt2 say when its first MLP is scaled?",
        "model": model,
        "data": prompts,
        "stages": {
            "decode": {
                "use": "generate",
                "max_new_tokens": 12,
                "candidates": 3,
                "probes": ["decode_measures"],
            }
        },
        "interventions": [
            {"use": "scale", "site": site, "factor": {"sweep": [0, 0.25, 0.5, 0.9, 1, 1.1, 2, 4]}}
        ],
        "analyses": [{"use": "outputs", **knob}, {"use": "zones", **knob}],
    },
    out="runs/decode_sweep",
    fresh=True,
)


outputs = result.outputs
outputs.loc[outputs["input"] == prompts[1], ["factor", "output", "loop"]]


outputs.groupby("factor")[["repetition", "loop", "empty", "eos"]].mean()


result
