version: 1
question: Which MLP does the model need most?
model: {use: hf, name: distilbert/distilgpt2}
data: {use: table, path: sentences.csv, text: sentence}
axes: {layer: {range: [0, 6]}}
stages:
  read: {use: forward, probes: [loss]}
arms:
  control: {}
  weakened:
    interventions:
      - {use: scale, site: blocks.$layer.hook_mlp_out, factor: {sweep: [0, 0.5]}}
claims:
  - says: Removing the first MLP raises the loss
    metric: loss
    left: {arm: weakened, layer: 0, factor: 0}
    is: above
    right: {arm: control}
