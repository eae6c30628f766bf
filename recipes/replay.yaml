version: 1
question: Does the gap level off when the same data is replayed 20 times?
model: {use: ngram_gpt, rows: 65536}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
stages:
  fit: {use: train, passes: 20, batch_size: 8, probes: [{use: gap, batches: 16}]}
arms:
  trigram:
    set:
      model.orders: [3]
      stages.fit.probes: [{use: gap, batches: 16}, {use: gap_by_frequency, orders: 3, exact: false, top: 0}]
  both: {}
  no_table: {set: {model.orders: []}}
claims:
  - says: With a trigram table the gap still grows in the last five passes
    metric: gap
    left: {arm: trigram}
    is: above
    right: {arm: trigram, epoch: 15}
  - says: After 20 passes a trigram table alone has a larger gap than both tables
    metric: gap
    left: {arm: trigram}
    is: above
    right: {arm: both}
  - says: Without tables the gap stays under a fifth of that with both
    metric: gap
    left: {arm: no_table}
    is: below
    right: {arm: both}
    factor: 0.2
analyses:
  - {use: curves, metrics: [train_loss, val_loss, gap]}
  - recurrence
  - rescaling
