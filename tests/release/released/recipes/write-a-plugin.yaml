version: 1
question: How many bits does distilgpt2's residual stream need?
plugins: [rounding.py]
model: {use: hf, name: distilbert/distilgpt2}
data: {use: table, path: recipes/data/steering.csv}
stages:
  read: {use: forward, probes: [same_token]}
interventions:
  - {use: round_to_bits, site: blocks.2.hook_resid_post, bits: {sweep: [2, 3, 4, 6, 8, 12]}}
analyses:
  - {use: response, metric: same_token, x: bits}
claims:
  - {says: Eight bits keep over 80% of the predictions, metric: same_token, left: {bits: 8}, is: above, right: 0.8}
