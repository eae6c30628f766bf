version: 1
question: Does the gap depend on where the tables' rows enter the model?
model: {use: ngram_gpt, rows: 65536}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
axes:
  inject: [input, y, v]
stages:
  fit:
    use: train
    passes: 6
    batch_size: 8
    probes: [{use: gap, batches: 16}]
    optimizers:
      - {use: table_rmsprop, parameters: memory, optional: true, lr: 0.0768, warmup: 20}
      - {use: adamw, lr: 3e-3, betas: [0.8, 0.95], weight_decay: 0.1, decay: blocks, warmup: 20}
arms:
  tables: {set: {model.inject: $inject}}
  slow_tables: {set: {model.inject: $inject, stages.fit.optimizers.table_rmsprop.lr: 0.0012}}
  no_table: {set: {model.orders: []}}
claims:
  - says: Rows added at the input open a gap
    metric: gap
    left: {arm: tables, inject: input}
    is: above
    right: {arm: no_table}
  - says: Rows added to the attention result open a gap
    metric: gap
    left: {arm: tables, inject: y}
    is: above
    right: {arm: no_table}
  - says: Rows added to the values open a larger gap than at the input
    metric: gap
    left: {arm: tables, inject: v}
    is: above
    right: {arm: tables, inject: input}
  - says: With slow tables the values open a smaller gap than the input
    metric: gap
    left: {arm: slow_tables, inject: v}
    is: below
    right: {arm: slow_tables, inject: input}
analyses:
  - {use: curves, metrics: [val_loss, gap]}
  - net_gap
