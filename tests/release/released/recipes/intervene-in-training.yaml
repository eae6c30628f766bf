version: 1
question: Once training is under way, must attention or the MLPs keep learning?
model: {use: ngram_gpt, layers: 2, width: 64, orders: []}
data: {use: python_stdlib, vocabulary: 512, train_tokens: 131072}
seeds: [0, 1, 2]
stages:
  fit: {use: train, steps: 250, batch_size: 8, every: 25, probes: [{use: gap, batches: 16}]}
arms:
  control: {}
  attention_frozen:
    interventions: [{use: freeze, parameters: "blocks.*.attn", after_steps: 50}]
  mlp_frozen:
    interventions: [{use: freeze, parameters: "blocks.*.mlp", after_steps: 50}]
analyses:
  - {use: curves, metrics: [val_loss], minus: control}
  - {use: curves, metrics: [val_loss]}
claims:
  - says: Freezing the MLPs costs more than freezing attention
    metric: val_loss
    left: {arm: mlp_frozen}
    is: above
    right: {arm: attention_frozen}
