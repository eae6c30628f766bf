version: 1
question: With the number of steps fixed, how does the gap fall as the pool grows?
model: {use: ngram_gpt, rows: 65536}
data:
  use: python_stdlib
  vocabulary: 512
  train_tokens: {sweep: [8192, 32768, 65536, 196608]}  # 24, 6, 3 passes, and one
seeds: [0, 1, 2]
stages:
  fit: {use: train, steps: 384, batch_size: 8, every: end, probes: [{use: gap, batches: 32}]}
claims:
  - says: Three passes leave a smaller gap than 24
    metric: gap
    left: {train_tokens: 65536}
    is: below
    right: {train_tokens: 8192}
  - says: A single pass leaves under a tenth of the gap of six
    metric: gap
    left: {train_tokens: 196608}
    is: below
    right: {train_tokens: 32768}
    factor: 0.1
analyses:
  - {use: response, metric: gap, x: train_tokens, log: true}
  - {use: response, metric: gap_fixed, x: train_tokens, log: true}
