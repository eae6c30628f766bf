version: 1
question: Do rare contexts carry the train/validation gap?
model: {use: ngram_gpt, layers: 2, width: 64, orders: [2, 3], rows: 262144}
data: {use: python_stdlib, train_tokens: 131072}
seeds: [0, 1, 2]
stages:
  fit: {use: train, passes: 3, every: 16, probes: [gap]}
arms:
  control: {}
  no_table: {set: {model.orders: []}}
  mask_low:
    interventions:
      - {use: mask_low, threshold: {sweep: [1, 2, 8, 32]}, after_passes: 1}
claims:
  - says: With tables, three passes open a larger gap than without
    metric: gap
    left: {arm: control}
    is: above
    right: {arm: no_table}
  - says: Masking contexts seen at most 8 times removes over half of the gap
    metric: gap
    left: {arm: mask_low, threshold: 8}
    is: below
    right: {arm: control}
    factor: 0.5
  - says: That mask also lowers the validation loss
    metric: val_loss
    left: {arm: mask_low, threshold: 8}
    is: below
    right: {arm: control}
analyses:
  - {use: curves, metrics: [train_loss, val_loss, gap]}
  - {use: response, metric: gap, x: threshold, log: true}
