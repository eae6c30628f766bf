# The study gives table rates as multiples of 6e-4. These are its 0.5x, 2x, 16x, 128x and 512x.
version: 1
question: How does the gap depend on the tables' optimizer?
model: {use: ngram_gpt, rows: 65536}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
stages:
  fit:
    use: train
    passes: 3
    batch_size: 8
    every: end
    probes: [{use: gap, batches: 32}]
    optimizers:
      - {use: table_rmsprop, parameters: memory, optional: true, lr: 0.0768, warmup: 20}
      - {use: adamw, lr: 3e-3, betas: [0.8, 0.95], weight_decay: 0.1, decay: blocks, warmup: 20}
arms:
  rmsprop:
    set:
      stages.fit.optimizers.0.lr: {sweep: [0.0003, 0.0012, 0.0096, 0.0768, 0.3072], as: table_rate}
  beta2:
    set:
      stages.fit.optimizers.0.lr: 0.0012
      stages.fit.optimizers.0.beta2: {sweep: [0.95, 0.999]}
  adamw:
    set:
      stages.fit.optimizers.0:
        {use: adamw, parameters: memory, lr: 0.0768, betas: [0, 0.99], weight_decay: 0, warmup: 20}
  sgd:
    set:
      stages.fit.optimizers.0: {use: sgd, parameters: memory, lr: 0.0768, warmup: 20}
claims:
  - says: At the lowest table rate the gap is under half of that at 0.0768
    metric: gap
    left: {table_rate: 0.0003}
    is: below
    right: {table_rate: 0.0768}
    factor: 0.5
  - says: The gap is flat from 0.0096 on, so there it has over four fifths of its value at 0.0768
    metric: gap
    left: {table_rate: 0.0096}
    is: above
    right: {table_rate: 0.0768}
    factor: 0.8
  - says: At a low rate, a longer memory of squared gradients widens the gap
    metric: gap
    left: {beta2: 0.999}
    is: above
    right: {beta2: 0.95}
  - says: AdamW without momentum gives the gap of RMSProp
    metric: gap
    left: {arm: adamw}
    is: within
    right: {table_rate: 0.0768}
    margin: 0.2
  - says: SGD gives under a tenth of it
    metric: gap
    left: {arm: sgd}
    is: below
    right: {table_rate: 0.0768}
    factor: 0.1
analyses:
  - {use: response, metric: gap, x: table_rate, log: true, where: {arm: [rmsprop, adamw, sgd]}}
  - {use: response, metric: gap, x: beta2, where: {arm: beta2}}
