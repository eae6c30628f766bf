import datasets

import probekit as pk
from probekit_features import save_control_vector

site = "blocks.3.hook_resid_post"
probes = [
    {"use": "save_activations", "site": site, "positions": "1:"},
    {"use": "direction", "site": site, "toward": "text", "away": "other"},
]
recipe = {
    "model": {"use": "hf", "name": "distilbert/distilgpt2"},
    "data": [{"text": "I love this film", "other": "I hate this film"}],
    "stages": {"find": {"probes": probes}},
}
result = pk.run(recipe, "runs/mine")
rows = datasets.load_from_disk(result.artifact("activations").folder)
assert rows["token"][0] == " love" and len(rows[0][site]) == 768

save_control_vector(result.artifact("direction"), "love.gguf")  # needs ".[gguf]"
