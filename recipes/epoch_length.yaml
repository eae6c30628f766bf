version: 1
question: After the same number of passes, does a larger training pool leave a smaller gap?
model: {use: ngram_gpt, rows: 65536}
data:
  use: python_stdlib
  vocabulary: 512
  train_tokens: {sweep: [4096, 8192, 16384, 32768, 65536, 131072]}
seeds: [0, 1, 2]
stages:
  fit: {use: train, passes: 3, batch_size: 8, every: end, probes: [{use: gap, batches: 32}]}
claims:
  - says: The largest pool has a smaller gap than the smallest
    metric: gap
    left: {train_tokens: 131072}
    is: below
    right: {train_tokens: 4096}
  - says: The largest pool has a smaller gap than one of a quarter of its size
    metric: gap
    left: {train_tokens: 131072}
    is: below
    right: {train_tokens: 32768}
analyses:
  - {use: response, metric: gap, x: train_tokens, log: true}
  - {use: response, metric: gap_fixed, x: train_tokens, log: true}
