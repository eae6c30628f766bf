import probekit as pk

halve = {"use": "scale", "site": "blocks.0.hook_mlp_out", "factor": {"sweep": [0, 0.5, 2]}}
recipe = {
    "model": {"use": "hf", "name": "distilbert/distilgpt2"},
    "data": ["The river froze last night.", "Bread needs time to rise.", "We left at noon."],
    "stages": {"read": {"use": "forward", "probes": ["loss"]}},
    "arms": {"control": {}, "scaled": {"interventions": [halve]}},
}
result = pk.run(recipe, out="runs/first")

figure = pk.figure(result, "response", metric="loss", x="factor", minus="control")
figure.styled(width="8cm", labels={"factor": "Scale of the first MLP"}).save("loss.pdf")


other = pk.run(recipe, set={"arms.scaled.interventions.0.site": "blocks.5.hook_mlp_out"})
comparison = pk.compare(result, other, names=["first block", "last block"])
comparison.tables["Metrics"]
comparison.save("comparison.html")
