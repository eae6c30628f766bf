version: 1
question: How does the gap fall with a context's count, and does the missing mass explain it?
model: ngram_gpt
data: {use: python_stdlib, train_tokens: 131072}
seeds: [0, 1, 2]
stages:
  fit: {use: train, passes: 3, probes: [gap]}
  read:
    probes: [{use: gap_by_frequency, batches: 64}]  # the whole training pool
claims:
  - says: Bigram contexts seen once have over twice the gap of those seen 64 to 127 times
    metric: bin_gap
    left: {order: 2, frequency: 1}
    is: above
    right: {order: 2, frequency: 64}
    factor: 2
  - says: So do trigram contexts
    metric: bin_gap
    left: {order: 3, frequency: 1}
    is: above
    right: {order: 3, frequency: 64}
    factor: 2
  - says: Bigram contexts seen 64 to 127 times still have a gap
    metric: bin_gap
    left: {order: 2, frequency: 64}
    is: above
    right: 0
analyses: [frequency_profile, gap_exponent, kernel_test]
