version: 1
question: Do rare contexts carry the train/validation gap?
model: {use: ngram_gpt, layers: 2, width: 64, orders: [2, 3], rows: 262144}
data: {use: python_stdlib, train_tokens: 131072}
seeds: [0, 1, 2]
stages:
  fit: {use: train, passes: 3, every: 16, probes: [gap]}
arms:
  control: {}
  no_table: {set: {model.orders: []}}
  mask_low:
    interventions:
      - {use: mask_low, threshold: {sweep: [1, 2, 8, 32]}, after_passes: 1}
