version: 1
question: Where in GPT-2 can a sentence's persona be read, and is it more than its words?
model: {use: hf, name: openai-community/gpt2}
data: {use: table, path: recipes/data/personas.csv, group: template}
stages:
  read:
    use: forward
    probes: [{use: decodability, site: blocks.*.hook_resid_post, pool: mean}]
arms:
  pretrained: {}
  random_weights: {set: {model.pretrained: false}}
analyses: [accuracy_by_layer]
claims:
  - says: The persona can be decoded with an accuracy above 0.80
    metric: accuracy
    left: {arm: pretrained}
    is: above
    right: 0.8
  - says: Pretrained weights do better than random ones
    metric: correct
    left: {arm: pretrained}
    is: above
    right: {arm: random_weights}
