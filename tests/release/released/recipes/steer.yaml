version: 1
question: Does a difference of means steer GPT-2's sentiment, more than a random direction does?
model: {use: hf, name: openai-community/gpt2, bos: true}
data: {use: table, path: recipes/data/steering.csv}
axes:
  strength: [-4, -2, -1, 0, 1, 2, 4]
interventions:
  - use: add
    site: blocks.6.hook_resid_pre
    strength: $strength
    toward: [I love this so much, What a delightful surprise, We were thrilled and grateful,
             It made me very happy, A joy from start to finish, Everyone was kind and helpful]
    away: [I hate this so much, What a nasty surprise, We were furious and disgusted,
           It made me very miserable, A disaster from start to finish, Everyone was rude and useless]
stages:
  read: &read {use: forward, probes: [logit_diff, kl]}
  write:
    use: generate
    max_new_tokens: 12
    probes:
      - use: judge
        metric: sentiment
        classifier: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: POSITIVE
      - {use: judge, perplexity: distilbert/distilgpt2}
arms:
  sentiment: {}
  random:
    set:
      interventions.add.random: {sweep: {range: [0, 12]}, as: direction}
      stages: {read: *read}  # the controls write no text
analyses:
  - {use: response, metric: logit_diff, x: strength, over: direction, title: Positive minus negative word}
  - {use: response, metric: log_perplexity, x: strength, title: How odd distilgpt2 finds the text}
  - {use: outputs, knob: strength, native: {strength: 0}}
claims:
  - says: The vector does more than a random direction of its length
    metric: logit_diff
    left: {arm: sentiment, strength: 2}
    is: above
    right: {arm: random, strength: 2}
    over: direction
