version: 1
question: Is it the repetition that opens the gap, or the fixed order of replay?
model: {use: ngram_gpt, orders: [3], rows: 65536}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
stages:
  fit: {use: train, passes: 3, batch_size: 8, every: 16, probes: [{use: gap, batches: 16}]}
arms:
  replay: {}
  mixed: {set: {stages.fit.order: mixed}}
claims:
  - says: With all passes shuffled together, over three quarters of the gap remain
    metric: gap
    left: {arm: mixed}
    is: above
    right: {arm: replay}
    factor: 0.75
  - says: In mixed order a gap has already opened after one pass's steps
    metric: gap
    left: {arm: mixed, epoch: 1}
    is: above
    right: {arm: replay, epoch: 1}
analyses:
  - {use: curves, metrics: [gap, gap_fixed, val_loss]}
