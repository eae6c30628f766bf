# For a pretrained model, replace `model` with {use: hf, name: ...}, take `vocabulary` out of the
# data, give ngram_memory `zero_init: true`, and lower the rate of adamw.
version: 1
question: Do n-gram tables added to a Hugging Face model memorise, and which contexts are to blame?
model:
  use: hf
  name: gpt2
  pretrained: false
  config: {n_layer: 2, n_embd: 64, n_head: 2, n_positions: 64, activation_function: gelu}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
interventions:
  - {use: ngram_memory, rows: 65536, during: [fit, read]}
stages:
  fit:
    use: train
    passes: 3
    batch_size: 8
    mode: eval  # no dropout, so that training and validation losses are comparable
    every: 32
    probes: [{use: gap, batches: 16}]
    optimizers:
      - {use: table_rmsprop, parameters: added, optional: true, lr: 0.0768, warmup: 20}
      - {use: adamw, lr: 3e-3, betas: [0.8, 0.95], weight_decay: 0.1, decay: transformer.h, warmup: 20}
  read:
    probes: [{use: gap_by_frequency, batches: 8, exact: false}]
arms:
  control: {}
  no_table: {set: {interventions.ngram_memory.enabled: false}}
  table_freeze: {interventions: [{use: table_freeze, after_passes: 1, during: [fit, read]}]}
  backbone_freeze: {interventions: [{use: backbone_freeze, after_passes: 1, during: [fit, read]}]}
  hash_reseed: {interventions: [{use: hash_reseed, after_passes: 1, during: [fit, read]}]}
  mask_low: {interventions: [{use: mask_low, threshold: 8, after_passes: 1, during: [fit, read]}]}
  mask_high: {interventions: [{use: mask_high, threshold: 9, after_passes: 1, during: [fit, read]}]}
claims:
  - says: The added tables open a gap
    metric: gap
    left: {arm: control}
    is: above
    right: {arm: no_table}
  - says: Masking contexts seen at most 8 times removes over half of it
    metric: gap
    left: {arm: mask_low}
    is: below
    right: {arm: control}
    factor: 0.5
  - says: Masking all the other contexts instead leaves over half of it
    metric: gap
    left: {arm: mask_high}
    is: above
    right: {arm: control}
    factor: 0.5
analyses:
  - {use: curves, metrics: [gap, val_loss]}
  - {use: frequency_profile, where: {arm: control}}
