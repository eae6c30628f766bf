version: 1
question: Do frequent contexts matter to the gap, and does a scar remain when all are masked?
model: {use: ngram_gpt, rows: 65536}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
stages:
  fit: {use: train, passes: 3, batch_size: 8, every: 32, probes: [{use: gap, batches: 16}]}
arms:
  control: {}
  no_table: {set: {model.orders: []}}
  mask_high:
    interventions:
      - {use: mask_high, threshold: {sweep: [1, 2, 9, 100]}, after_passes: 1}
  all_masked:  # threshold 1 still lets contexts that were never seen read the tables
    interventions: [{use: mask_high, threshold: 0, after_passes: 1}]
claims:
  - says: Masking contexts seen 100 times or more leaves over nine tenths of the gap
    metric: gap
    left: {arm: mask_high, threshold: 100}
    is: above
    right: {arm: control}
    factor: 0.9
  - says: Masking every context seen in training still leaves a gap
    metric: gap
    left: {arm: mask_high, threshold: 1}
    is: above
    right: {arm: no_table}
  - says: That gap is gone once unseen contexts are masked too
    metric: gap
    left: {arm: all_masked}
    is: within
    right: {arm: no_table}
    margin: 0.2
analyses:
  - {use: curves, metrics: [gap, val_loss]}
  - {use: response, metric: gap, x: threshold, log: true}
