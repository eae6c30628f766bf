# The published table: a read that walks to the node, against one that asks the root.
version: 1
question: Can a read walk to a node of the tree, instead of asking the root for everything?
model: {use: read_kernel}
data: {use: heap_windows}
stages:
  fit: {use: train, passes: 40, every: end, probes: [node_accuracy]}
arms:
  root_128: {set: {model.reader: root}}
  kernel_128: {}
  root_32: {set: {model.reader: root, model.buckets: 32, stages.fit.passes: 80}}
  kernel_32: {set: {model.buckets: 32, stages.fit.passes: 80}}
analyses:
  - read_table
  - {use: response, metric: span_accuracy, x: span, title: Accuracy at inner nodes by the tokens in their span}
# One model is trained for each arm, so the unit is the held-out window.
claims:
  - {says: The kernel reads over 99% of leaves, metric: leaf_accuracy, left: {arm: kernel_128}, is: above, right: 0.99, over: example}
  - {says: Over 99% of its walks end at the queried node, metric: route_accuracy, left: {arm: kernel_128}, is: above, right: 0.99, over: example}
  - says: With 128 buckets the kernel is over 5 times as accurate as the root
    metric: accuracy
    left: {arm: kernel_128}
    is: above
    right: {arm: root_128}
    factor: 5
    over: example
  - says: With 32 buckets the kernel is over 5 times as accurate as the root
    metric: accuracy
    left: {arm: kernel_32}
    is: above
    right: {arm: root_32}
    factor: 5
    over: example
