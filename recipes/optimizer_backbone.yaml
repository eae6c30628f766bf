# The rates lie around 3e-3 as the study's lie around 6e-4. The table rate stays fixed here.
version: 1
question: How does the gap depend on the backbone's rate and weight decay?
model: {use: ngram_gpt, rows: 65536}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
axes:
  rate: [5e-4, 1.5e-3, 3e-3, 1e-2, 2e-2]
stages:
  fit:
    use: train
    passes: 3
    batch_size: 8
    every: end
    probes: [{use: gap, batches: 16}]
    optimizers:
      - {use: table_rmsprop, parameters: memory, optional: true, lr: 0.0768, warmup: 20}
      - {use: adamw, lr: 3e-3, betas: [0.8, 0.95], weight_decay: 0.1, decay: blocks, warmup: 20}
arms:
  tables: {set: {stages.fit.optimizers.adamw.lr: $rate}}
  no_table: {set: {stages.fit.optimizers.adamw.lr: $rate, model.orders: []}}
  decay:
    set:
      stages.fit.passes: 6
      stages.fit.optimizers.adamw.weight_decay: {sweep: [0, 0.1, 0.3]}
claims:
  - says: A slow backbone opens a smaller gap
    metric: gap
    left: {arm: tables, rate: 5e-4}
    is: below
    right: {arm: tables, rate: 3e-3}
  - says: So does a very fast one
    metric: gap
    left: {arm: tables, rate: 2e-2}
    is: below
    right: {arm: tables, rate: 3e-3}
  - says: Weight decay of 0.3 lowers the gap
    metric: gap
    left: {weight_decay: 0.3}
    is: below
    right: {weight_decay: 0}
  - says: It lowers it by less than a tenth
    metric: gap
    left: {weight_decay: 0.3}
    is: above
    right: {weight_decay: 0}
    factor: 0.9
analyses:
  - {use: net_gap, metric: gap, x: rate}
  - {use: response, metric: gap, x: weight_decay, where: {arm: decay}}
