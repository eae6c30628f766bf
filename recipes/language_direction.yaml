# Find a direction on one set of prompts, choose its layer on a second, and test it on a third.
# Adding it should make answers to English questions French, and removing it the other way round.
version: 1
question: Does one direction decide which language SmolLM2 answers in?
model: {use: hf, name: HuggingFaceTB/SmolLM2-135M-Instruct, system: Be brief.}
data:
  use: table
  path: data/languages.csv
  text: english
  split: split
  note: 40 model-written questions, each with a short answer, in English and in French.
axes:
  layer: [10, 16, 22, 27]
  draw: {range: [0, 6]}
stages:
  find: &find
    use: forward
    split: train
    probes: [{use: direction, site: blocks.*.hook_resid_post, toward: french, away: english}]
  tune:
    use: forward
    split: validation
    probes: &french [{use: logit_diff, answer: french_answer, distractor: english_answer}]
  test: &test {use: forward, split: test, probes: *french}
  write: {use: generate, split: validation, max_new_tokens: 10}
arms:
  english: {}
  french: {set: {data.text: french}}
  added:
    interventions: [&add {use: add, site: blocks.$layer.hook_resid_post, vector: {from: find.direction}}]
  added_random:
    set: {stages: &brief {find: *find, test: *test}}
    interventions: [{<<: *add, random: $draw}]
  removed:
    set: {data.text: french}
    interventions:
      - &project
        use: project
        site: blocks.*.hook_resid_post
        direction: {from: find.direction, tensor: blocks.$layer.hook_resid_post}
  removed_random:
    set: {data.text: french, stages: *brief}
    interventions: [{<<: *project, random: $draw}]
analyses:
  - {use: response, metric: logit_diff, x: layer, over: draw, where: {stage: test}, title: French minus English answer}
  - {use: outputs, knob: arm, native: {arm: english}}
claims:
  - says: Adding the direction favours French more than a random direction does
    metric: logit_diff
    choose: &highest {over: layer, stage: tune, best: highest}
    left: {arm: added, stage: test}
    is: above
    right: {arm: added_random}
    over: draw
  - says: With it, the French answer to an English question is the likelier one
    metric: logit_diff
    choose: *highest
    left: {arm: added, stage: test}
    is: above
    right: 0
  - says: Removing it disfavours French more than removing a random direction does
    metric: logit_diff
    choose: {over: layer, stage: tune, best: lowest}
    left: {arm: removed, stage: test}
    is: below
    right: {arm: removed_random}
    over: draw
