version: 1
question: Does the gap survive when contexts lose the rows that they were learnt in?
model: {use: ngram_gpt, rows: 65536}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
stages:
  fit: {use: train, passes: 3, batch_size: 8, every: 16, probes: [{use: gap, batches: 16}]}
arms:
  control: {}
  no_table: {set: {model.orders: []}}
  once:
    interventions: [{use: hash_reseed, after_passes: 1}]
  each_pass:
    interventions: [{use: hash_reseed, after_passes: 1}, {use: hash_reseed, after_passes: 2}]
  table_reset:
    interventions: [{use: table_reset, after_passes: 1}]
claims:
  - says: One reseed after pass 1 lowers the gap
    metric: gap
    left: {arm: once}
    is: below
    right: {arm: control}
  - says: Reseeding at each boundary removes over nine tenths of the gap
    metric: gap
    left: {arm: each_pass}
    is: below
    right: {arm: control}
    factor: 0.1
  - says: The latest pass is memorised all the same, as a fixed training sample shows
    metric: gap_fixed
    left: {arm: each_pass}
    is: above
    right: {arm: no_table}
  - says: Resetting the tables after pass 1 lowers the gap
    metric: gap
    left: {arm: table_reset}
    is: below
    right: {arm: control}
analyses:
  - {use: curves, metrics: [gap, gap_fixed, val_loss]}
