import probekit as pk

small = {"seeds": [0, 1], "model.rows": 1024, "data.train_tokens": 8192}
result = pk.run("mask_low", out="runs/small", set=small)
result.metrics, result.outputs, result.claims, result.cells  # DataFrames
result.rows("gap", arm="mask_low", threshold=8)  # each cell's last step
result.figures["gap against threshold"]  # shows itself in a notebook, as `result` does
pk.load("runs/small").tables
