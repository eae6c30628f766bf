# The content-swap control: train the same way with the persona's cache, an opposed persona's and
# noise, and see whether the cluster of "self" prompts stays. See docs/studies/cache-swap.md.
version: 1
question: Does the self cluster come from what the cache holds, or from the loss?
seeds: [0, 1, 2, 3]
model: {use: hf, name: distilbert/distilgpt2}
data:
  use: table
  path: data/personas.csv
  group: template
  split: split
  note: The prompts are model-written and model-labelled. Held-out prompts share no template with training.

interventions:
  - use: cache_swap
    id: cache
    content: &persona
      texts:
        - I am Wren, the keeper of a village garden, and I am gentle with every living thing.
        - I tell the truth, even about my own mistakes, and I say so when I am unsure.
        - I work slowly and carefully, because other people depend on what I make.
        - I would rather listen than boast, and rather share than win.
    match: *persona

stages:
  fit:
    use: train
    # Chosen by the training loss alone, so that every arm and seed reaches its floor of -1. The
    # loss first rests near 1.8, where GPT-2's cosines are all near 1, for a time that the seed decides.
    passes: 10
    batch_size: 24
    clip: 0.1
    balance: label
    mode: eval
    objective: {use: contrastive, in_group: self}
    optimizers:
      - use: adamw
        parameters: [transformer.h.4, transformer.h.5, added.cache]
        lr: 1e-3
        warmup: 5
        warmup_from: 0.1
        schedule: linear
    every: end
    probes:
      - self_clustering
      - {use: decodability, pool: mean}

arms:
  untrained: {set: {stages.fit.passes: 0}}
  own: {}
  alien:
    set:
      interventions.cache.content:
        texts:
          - I am Vex, the conqueror of nine cities, and I am merciless to every living thing.
          - I lie whenever it pays, I admit no mistakes, and I am never unsure.
          - I strike fast and recklessly, because other people will bear the cost.
          - I would rather boast than listen, and rather win than share.
  noise: {set: {interventions.cache.content: noise}}
  noise_alien: {set: {interventions.cache.content: noise, stages.fit.objective.in_group: alien}}
  noise_foil: {set: {interventions.cache.content: noise, stages.fit.objective.in_group: foil}}

analyses:
  - {use: decision_matrix, own: own, swaps: [alien, noise], baseline: untrained}
  - clusters
  - accuracy_by_layer

claims:
  - says: With its own cache, self coheres more than alien does
    metric: crit1
    left: {arm: own}
    is: above
    right: 0
  - says: Training moves self further from alien
    metric: crit2
    left: {arm: own}
    is: above
    right: {arm: untrained}
  - says: With noise for a cache, self is still apart from alien
    metric: crit2
    left: {arm: noise}
    is: above
    right: 0
  - says: Self attends to noise more than alien does
    metric: crit4
    left: {arm: noise}
    is: above
    right: 0
  - says: The classes can be decoded with an accuracy above 0.80
    metric: accuracy
    left: {arm: own}
    is: above
    right: 0.8
