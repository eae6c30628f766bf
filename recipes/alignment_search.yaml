# Distributed alignment search (Geiger et al., arXiv:2303.02536). A small network learns whether
# (w = x) = (y = z). Then, with the network frozen, we learn a subspace that should hold w = x.
version: 1
question: Does a subspace of the first layer hold whether w equals x?
seeds: [0, 1, 2]
model: equality_net
data: {use: hierarchical_equality, train: 32000}
axes:
  first: {range: [0, 9]}
stages:
  learn: &learn
    use: train
    passes: 12
    batch_size: 128
    objective: classify
    optimizers: &adam [{use: adamw, lr: 0.01, weight_decay: 0, schedule: cosine}]
    every: end
    probes: [classification]
  align:
    use: train
    passes: 3
    batch_size: 128
    objective: {use: classify, label: counterfactual}
    optimizers: *adam
    every: end
  tune: &tune {use: forward, split: validation, probes: &score [{use: interchange_accuracy, answer: counterfactual}]}
  test: &test {use: forward, probes: *score}
arms:
  learned:
    interventions: &search [{use: interchange, site: "0", rank: 8, source: source, during: [align, tune, test]}]
  untrained: {set: {stages.align.passes: 0}, interventions: *search}
  random_model: {set: {stages.learn.passes: 0}, interventions: *search}
  arbitrary_labels:
    set: {stages.align.objective.label: arbitrary, stages.test.probes.0.answer: arbitrary}
    interventions: *search
  neurons:  # no rotation: each window of eight neighbours
    set: {stages: {learn: *learn, tune: *tune, test: *test}}
    interventions:
      - use: patch
        source: source
        site: "0[$first,${first+1},${first+2},${first+3},${first+4},${first+5},${first+6},${first+7}]"
        during: [tune, test]
analyses:
  - use: response
    title: Interchange accuracy, beside its controls
    metric: interchange_accuracy
    where: {stage: test, arm: [learned, untrained, random_model, arbitrary_labels]}
  - {use: response, metric: interchange_accuracy, x: first, where: {stage: test, arm: [neurons, learned]}, title: Eight neurons in place of a subspace}
claims:
  - {says: The network solves the task, metric: class_correct, left: {arm: learned}, is: above, right: 0.95}
  - says: The learned subspace has an interchange accuracy above 0.9
    metric: interchange_accuracy
    left: {arm: learned, stage: test}
    is: above
    right: 0.9
  - says: The best window of neurons does worse
    metric: interchange_accuracy
    choose: {over: first, stage: tune, best: highest}
    left: {arm: neurons, stage: test}
    is: below
    right: {arm: learned}
  - says: The same search does worse on a random network
    metric: interchange_accuracy
    left: {arm: random_model, stage: test}
    is: below
    right: {arm: learned, stage: test}
