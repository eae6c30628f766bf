import torch

import probekit as pk

model = pk.wrap("distilbert/distilgpt2", bos=True)
clean = "When John and Mary went to the shops, John gave the bag to"
corrupt = "When John and Mary went to the shops, Mary gave the bag to"
site = "blocks.3.hook_resid_post"

no_head = pk.intervention("ablate", site="blocks.4.attn.hook_z", heads=7)
with torch.no_grad(), model.intervene(no_head), model.capture(site) as acts:
    logits = model.logits(clean)

lens = model.unembed(acts[site])  # the logit lens: [batch, position, vocabulary]


patch = {
    "use": "patch",
    "source": "clean",
    "site": "blocks.$layer.hook_resid_pre",
    "positions": "$position",
}
result = pk.run(
    {
        "model": model,
        "data": [{"text": corrupt, "clean": clean, "answer": " Mary", "distractor": " John"}],
        "axes": {"layer": {"range": [0, 6]}, "position": {"range": [10, 15]}},
        "stages": {"read": {"use": "forward", "probes": ["logit_diff"]}},
        "interventions": [patch],
    }
)
print(result.metrics.pivot(index="layer", columns="position", values="value"))
