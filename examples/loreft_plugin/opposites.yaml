version: 1
question: Can an edit of rank 4 make distilgpt2 answer with an opposite?
model: {use: hf, name: distilbert/distilgpt2}
data:
  train:
    - {text: "hot:", answer: " cold"}
    - {text: "big:", answer: " small"}
    - {text: "fast:", answer: " slow"}
    - {text: "happy:", answer: " sad"}
    - {text: "old:", answer: " young"}
    - {text: "open:", answer: " closed"}
    - {text: "rich:", answer: " poor"}
    - {text: "high:", answer: " low"}
    - {text: "dry:", answer: " wet"}
    - {text: "weak:", answer: " strong"}
    - {text: "short:", answer: " long"}
    - {text: "bad:", answer: " good"}
  test:
    - {text: "warm:", answer: " cool"}
    - {text: "quick:", answer: " slow"}
    - {text: "light:", answer: " dark"}
    - {text: "hard:", answer: " soft"}
    - {text: "large:", answer: " small"}
    - {text: "early:", answer: " late"}
stages:
  fit:
    use: train
    steps: 20
    mode: eval
    objective: {use: next_token, target: answer}
    optimizers: [{use: adamw, lr: 3e-3}]
    every: end
    save_weights: added
  read: {use: forward, probes: [{use: loss, target: answer}]}
interventions:
  - {use: loreft, site: blocks.3.hook_resid_post, positions: -1, during: [fit, read]}
  - {turn: loreft, during: read, strength: {sweep: [0, 0.5, 1]}}  # after one training
