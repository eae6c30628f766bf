version: 1
question: Does distilgpt2 need its first MLP?
model: {use: hf, name: distilbert/distilgpt2}
data: {use: table, path: sentences.csv, text: sentence}
stages:
  read: {use: forward, probes: [loss]}
arms:
  control: {}
  weakened:
    interventions:
      - {use: scale, site: blocks.0.hook_mlp_out, factor: {sweep: [0, 0.25, 0.5, 0.75]}}
claims:
  - {says: Halving it raises the loss, metric: loss, left: {factor: 0.5}, is: above, right: {arm: control}}
