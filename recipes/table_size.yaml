version: 1
question: How does the gap grow with the size of a table?
model: {use: ngram_gpt, rows: 65536}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
axes:
  rows: [64, 256, 1024, 4096, 16384, 65536]
stages:
  fit: {use: train, passes: 3, batch_size: 8, every: end, probes: [{use: gap, batches: 32}, collisions]}
arms:
  bigram:
    set:
      model.orders: [2]
      model.rows: $rows
      stages.fit.probes: [{use: gap, batches: 32}, collisions, {use: gap_by_frequency, orders: 2, exact: false}]
  trigram:
    set:
      model.orders: [3]
      model.rows: $rows
      stages.fit.probes: [{use: gap, batches: 32}, collisions, {use: gap_by_frequency, orders: 3, exact: false}]
  trigram_collision_free: {set: {model.orders: [3], model.collision_free: true}}
  trigram_narrow: {set: {model.orders: [3], model.row_width: 8}}
  no_table: {set: {model.orders: []}}
claims:
  - says: A trigram table of 65,536 rows has over twice the gap of one of 1,024
    metric: gap_fixed
    left: {arm: trigram, rows: 65536}
    is: above
    right: {arm: trigram, rows: 1024}
    factor: 2
  - says: At 65,536 rows, trigrams open a larger gap than bigrams
    metric: gap_fixed
    left: {arm: trigram, rows: 65536}
    is: above
    right: {arm: bigram, rows: 65536}
  - says: Collisions do not cause the gap, for a table without any has over half of it
    metric: gap_fixed
    left: {arm: trigram_collision_free}
    is: above
    right: {arm: trigram, rows: 65536}
    factor: 0.5
  - says: Rows of 8 channels memorise less than rows of 64
    metric: gap_fixed
    left: {arm: trigram_narrow}
    is: below
    right: {arm: trigram, rows: 65536}
analyses:
  - {use: table_size_fit, window: [256, 4096], floor: 0.02}
  - {use: response, metric: gap_fixed, x: rows, log: true}
  - {use: response, metric: owner_mass, x: rows, log: true, where: {arm: [bigram, trigram]}}
  - {use: dilution, below: 64}
