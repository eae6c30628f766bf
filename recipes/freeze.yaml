# The rates are constant after the warm-up, so pass 6 of this run is the end of a run of 6 passes.
version: 1
question: Once the data has been seen, is it the tables or the backbone that widens the gap?
model: {use: ngram_gpt, rows: 65536}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 32768}
seeds: [0, 1, 2]
stages:
  fit: {use: train, passes: 10, batch_size: 8, probes: [{use: gap, batches: 16}]}
arms:
  control: {}
  table_freeze:
    interventions: [{use: table_freeze, after_passes: {sweep: [1, 2], as: after}}]
  backbone_freeze:
    interventions: [{use: backbone_freeze, after_passes: {sweep: [1, 2, 3], as: after}}]
  both:
    interventions: [{use: table_freeze, after_passes: 2}, {use: backbone_freeze, after_passes: 2}]
claims:
  - says: With the tables frozen after pass 1, the gap after 3 passes is larger than in the control
    metric: gap
    left: {arm: table_freeze, after: 1, epoch: 3}
    is: above
    right: {arm: control, epoch: 3}
  - says: With the backbone frozen after pass 1, the gap after 6 passes is under half of the control
    metric: gap
    left: {arm: backbone_freeze, after: 1, epoch: 6}
    is: below
    right: {arm: control, epoch: 6}
    factor: 0.5
  - says: The later the backbone is frozen, the larger the gap after 6 passes
    metric: gap
    left: {arm: backbone_freeze, after: 3, epoch: 6}
    is: above
    right: {arm: backbone_freeze, after: 1, epoch: 6}
  - says: After 10 passes, frozen tables leave a larger gap than a frozen backbone
    metric: gap
    left: {arm: table_freeze, after: 2}
    is: above
    right: {arm: backbone_freeze, after: 2}
analyses:
  - {use: curves, metrics: [gap, gap_fixed, val_loss]}
