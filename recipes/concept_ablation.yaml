# Concept ablation fine-tuning (Casademunt et al., arXiv:2507.16795). The task is to answer A for a
# singular noun and B for a plural one. In training every singular is male and every plural female, so
# gender would do as well. Half of the test reverses that.
# Gender is projected out in training, and only there.
version: 1
question: Does projecting out gender during fine-tuning make a LoRA learn number instead?
model: {use: hf, name: distilbert/distilgpt2}
data:
  use: table
  path: data/number_or_gender.csv
  split: split
  group: noun
  note: 200 sentences from model-written templates and 30 model-written pairs of nouns, 10 of them held out.
seeds: [0, 1, 2, 3]
interventions:
  - {use: lora, rank: 8, alpha: 16, during: [fit, read]}
stages:
  find:  # from each training sentence in a female and a male form
    split: train
    probes: [{use: direction, site: &stream blocks.*.hook_resid_post, toward: female, away: male, pool: mean}]
  fit:
    use: train
    steps: 32
    batch_size: 8
    balance: answer
    order: shuffle
    objective: {use: next_token, target: answer}
    optimizers: [{use: adamw, lr: 0.002, warmup: 4, schedule: linear}]
  read: {probes: [logit_diff], keep: cues}
arms:
  plain: {}
  projected:
    set: {stages.read.probes: [logit_diff, export]}
    interventions: [&project {use: project, site: *stream, direction: {from: find.direction}, during: fit}]
  random:  # each seed draws directions of its own
    interventions: [{<<: *project, random: 0}]
analyses:
  - {use: response, metric: logit_diff, where: {cues: disagree}, title: Where number and gender disagree}
  - {use: response, metric: logit_diff, where: {cues: agree}, title: Where they agree as in training}
claims:
  - says: Without the projection, the LoRA learns the task as it was trained
    metric: logit_diff
    left: {arm: plain, cues: agree}
    is: above
    right: 0
  - says: With gender projected out, it follows number more than without
    metric: logit_diff
    left: {arm: projected, cues: disagree}
    is: above
    right: {arm: plain, cues: disagree}
  - says: It also follows number more than with random directions projected out
    metric: logit_diff
    left: {arm: projected, cues: disagree}
    is: above
    right: {arm: random, cues: disagree}
  - says: With gender projected out, it follows number rather than gender
    metric: logit_diff
    left: {arm: projected, cues: disagree}
    is: above
    right: 0
