version: 1
question: At the same backbone rate times steps, is the gap the same?
model:
  use: ngram_gpt
  rows: 65536
  orders: {sweep: {both: [2, 3], none: []}, as: tables}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
stages:
  fit:
    use: train
    passes: 8
    batch_size: 8
    probes: [{use: gap, batches: 8}]
    optimizers:
      - {use: table_rmsprop, parameters: memory, optional: true, lr: 0.0768, warmup: 20}
      - {use: adamw, lr: 3e-3, betas: [0.8, 0.95], weight_decay: 0.1, decay: blocks, warmup: 20}
arms:  # each sweeps one value, which puts its rate in the column `rate`
  slow: {set: {stages.fit.passes: 16, stages.fit.optimizers.adamw.lr: {sweep: [1.5e-3], as: rate}}}
  usual: {set: {stages.fit.passes: 8, stages.fit.optimizers.adamw.lr: {sweep: [3e-3], as: rate}}}
  fast: {set: {stages.fit.passes: 4, stages.fit.optimizers.adamw.lr: {sweep: [6e-3], as: rate}}}
claims:
  - says: Many slow passes leave a larger gap than few fast ones
    metric: gap
    left: {arm: slow, tables: both}
    is: above
    right: {arm: fast, tables: both}
analyses:
  - {use: net_gap, metric: gap, baseline: {tables: none}}
  - {use: recurrence, baseline: {tables: none}, rate: rate}
