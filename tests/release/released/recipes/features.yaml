version: 1
question: Does a difference of means carry the subject's number?
model: {use: hf, name: distilbert/distilgpt2}
data:
  use: table
  path: recipes/data/number.csv
  test: 100
  derive: {answer: {value: " are"}, distractor: {value: " is"}}
stages:
  find:
    use: forward
    split: train
    probes: [{use: direction, site: blocks.*.hook_resid_post, toward: {label: plural}, away: {label: singular}}]
  test: {use: forward, probes: [logit_diff]}
arms:
  control: {}
  added:
    interventions: [{use: add, site: blocks.3.hook_resid_post, vector: {from: find.direction}}]
  removed:
    interventions: [{use: project, site: blocks.3.hook_resid_post, direction: {from: find.direction}}]
