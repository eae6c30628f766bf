version: 1
question: Which edges of GPT-2 pick the indirect object?
model: {use: hf, name: openai-community/gpt2, bos: true}
data: {use: table, path: recipes/data/ioi_three_names.csv, text: clean, split: split}
axes:
  share: [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1]
  draw: [0, 1]
stages:
  score:
    use: forward
    split: train
    probes: [{use: edge_attribution, source: corrupt, metric: logit_diff, steps: 5, rows: 200}]
  test: {use: forward, split: test, probes: [logit_diff]}
arms:
  full: {}
  empty:
    interventions: [{use: circuit, during: test, source: corrupt, top: 0}]
  largest:
    interventions: [&circuit {use: circuit, source: corrupt, scores: {from: score.edges}, share: $share}]
  helpful:
    interventions: [{<<: *circuit, rank: helpful}]
  random:
    interventions: [{<<: *circuit, random: $draw}]
recovered: {metric: logit_diff, from: empty, to: full, name: faithfulness}
analyses:
  - use: circuit_graph
    known:
      name mover: [a9.h9, a9.h6, a10.h0]
      negative name mover: [a10.h7, a11.h10]
      backup name mover: [a9.h0, a9.h7, a10.h1, a10.h2, a10.h6, a10.h10, a11.h2, a11.h9]
      S-inhibition: [a7.h3, a7.h9, a8.h6, a8.h10]
      induction: [a5.h5, a5.h8, a5.h9, a6.h9]
      duplicate token: [a0.h1, a0.h10, a3.h0]
      previous token: [a2.h2, a4.h11]
  - {use: faithfulness, over: draw}
claims:
  - says: The largest 5% of the edges keep more of the behaviour than a random 5%
    metric: faithfulness
    left: {arm: largest, share: 0.05}
    is: above
    right: {arm: random, share: 0.05, draw: 0}
  - says: The largest 1% of the edges keep most of the behaviour
    metric: faithfulness
    left: {arm: largest, share: 0.01}
    is: above
    right: 0.5
