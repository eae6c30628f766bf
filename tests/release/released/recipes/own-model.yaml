version: 1
question: Which block does my convolutional language model need most?
model: {use: python, factory: "net.py:Net", arguments: {vocabulary: 512}, tokenizer: data}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 131072, held_out: 0.002}
seeds: [0, 1, 2]
axes: {block: [0, 1, 2, 3]}
stages:
  fit: {use: train, passes: 2, batch_size: 16, optimizers: [{use: adamw, lr: 3e-3}]}
  test: {use: forward, probes: [loss]}
arms:
  control: {}
  removed:
    interventions: [{use: ablate, site: layers.$block.mlp, during: test}]
analyses:
  - {use: response, metric: loss, x: block, minus: control}
claims:
  - says: Removing the first block costs more than removing the last
    metric: loss
    left: {arm: removed, block: 0}
    is: above
    right: {arm: removed, block: 3}
