version: 1
question: Can distilgpt2 do without one of its MLPs?
model: {use: hf, name: distilbert/distilgpt2}
data: {use: table, path: sentences.csv, text: sentence, validation: 0.3, test: 0.3}
axes: {layer: {range: [0, 6]}}
stages:
  tune: {use: forward, split: validation, probes: [loss, kl]}
  test: {use: forward, split: test, probes: [loss]}
arms:
  control: {}
  removed: {interventions: [{use: ablate, site: blocks.$layer.hook_mlp_out}]}
claims:
  - says: One MLP can go at a cost of under 0.5 nats
    metric: loss
    choose: {over: [layer], stage: tune, best: lowest, subject_to: {kl: {below: 1}}}
    left: {arm: removed, stage: test}
    is: within
    margin: 0.5
    right: {arm: control}
