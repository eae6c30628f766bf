# The study's own size, on one CUDA GPU. It needs a corpus of at least 56M tokens:
#   probekit run full_size
#   probekit run full_size --set 'data={use: token_shards, path: shards, length: 2048, train_tokens: 49692672}'
# To compile the blocks, add --set 'stages.fit.compile=["blocks.*"]'.
version: 1
question: Do rare contexts carry the train/validation gap at full size?
model: {use: ngram_gpt, layers: 8, heads: 6, width: 768, rows: 1048576, device: cuda}
data:
  use: hub_text
  name: HuggingFaceFW/fineweb-edu
  subset: sample-10BT
  documents: 60000
  vocabulary: 8192
  length: 2048
  train_tokens: 49692672  # 337 steps of 72 rows
seeds: [0, 1, 2]
stages:
  fit:
    use: train
    passes: 3
    batch_size: 72
    accumulate: 3
    autocast: bfloat16
    every: 10
    probes: [gap]
    optimizers:
      - {use: table_rmsprop, parameters: memory, optional: true, lr: 0.0768, warmup: 100}
      - {use: adamw, lr: 6e-4, betas: [0.8, 0.95], weight_decay: 0.1, decay: blocks, warmup: 100}
arms:
  control: {}
  no_table: {set: {model.orders: []}}
  mask_low:
    interventions:
      - {use: mask_low, threshold: {sweep: [1, 2, 8]}, after_passes: 1}
claims:
  - says: Masking contexts seen at most 8 times removes over half of the gap
    metric: gap
    left: {arm: mask_low, threshold: 8}
    is: below
    right: {arm: control}
    factor: 0.5
analyses:
  - {use: curves, metrics: [train_loss, val_loss, gap]}
  - {use: response, metric: gap, x: threshold, log: true}
