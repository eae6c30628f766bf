# For your own corpus: probekit run corpus_audit --set 'data={use: text, path: corpus.txt}'
version: 1
question: How much does this corpus offer an n-gram table to memorise?
data: python_stdlib
seeds: [0, 1, 2]  # each draws a hash
stages:
  count:
    probes: [{use: corpus_audit, orders: [2, 3, 4]}]
claims:
  - says: At 2^18 rows, trigram contexts collide more often than bigram contexts
    metric: collision_rate
    left: {order: 3, rows: 262144}
    is: above
    right: {order: 2, rows: 262144}
  - says: Even so, most tokens belong to their row's commonest trigram context
    metric: owner_mass
    left: {order: 3, rows: 262144}
    is: above
    right: 0.5
analyses: [corpus_summary]
