# The study's open questions: other targets, no taught route, and baselines of the kernel's size.
version: 1
question: What does the read kernel owe to its target, to the taught route, and to the tree?
model: {use: read_kernel}
data: {use: heap_windows}
stages:
  fit: {use: train, passes: 40, every: end, probes: [node_accuracy]}
arms:
  ordered: {}
  bag: {set: {model.target: bag}}
  length: {set: {model.target: length}}
  first: {set: {model.target: first}}
  last: {set: {model.target: last}}
  phrase: {set: {model.target: phrase}}
  no_route: {set: {stages.fit.objective: {use: node_read, read: soft}}}
  flat: {set: {model.reader: flat}}
  pointer: {set: {model.reader: pointer}}
  transformer: {set: {model.reader: transformer}}
analyses:
  - read_table
  - {use: response, metric: span_accuracy, x: span, title: Accuracy at inner nodes by the tokens in their span}
# One model is trained for each arm, so the unit is the held-out window.
claims:
  - says: An inner node can give its span's first token over 90% of the time
    metric: inner_accuracy
    left: {arm: first}
    is: above
    right: 0.9
    over: example
  - says: A checksum without order is easier than one with it
    metric: inner_accuracy
    left: {arm: bag}
    is: above
    right: {arm: ordered}
    over: example
  - says: Without a taught route, the soft read still finds over 90% of leaves
    metric: soft_leaf_accuracy
    left: {arm: no_route}
    is: above
    right: 0.9
    over: example
  - says: The kernel is more accurate than a flat MLP of its size
    metric: accuracy
    left: {arm: ordered}
    is: above
    right: {arm: flat}
    over: example
  - says: The kernel is more accurate than a pointer of its size
    metric: accuracy
    left: {arm: ordered}
    is: above
    right: {arm: pointer}
    over: example
  - says: The kernel is more accurate than a Transformer of its size
    metric: accuracy
    left: {arm: ordered}
    is: above
    right: {arm: transformer}
    over: example
