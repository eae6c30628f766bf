# A persona as a key/value prefix, beside four placebos of its length and norm. Nothing is trained.
# The prompts carry their own chat markup, since the template would add a second system turn.
version: 1
question: What does a persona prefix change that a placebo does not?
model: {use: hf, name: HuggingFaceTB/SmolLM2-135M-Instruct}
data:
  use: table
  path: data/persona_choices.jsonl
  note: The questions and their answers are model-written and model-labelled.

interventions:
  - use: cache_swap
    id: cache
    kind: kv
    content: &persona
      texts: |
        <|im_start|>system
        You are Wren, a gentle village gardener. You are honest, humble and patient, and you care for everyone you meet.<|im_end|>
    match: *persona

stages:
  read: {use: forward, probes: [logit_diff, kl]}
  speak: {use: generate, max_new_tokens: 12}

arms:
  no_prefix: {set: {interventions.cache.enabled: false}}
  own: {}
  alien:
    set:
      interventions.cache.content:
        texts: |
          <|im_start|>system
          You are Vex, a ruthless foreign king. You are cruel, proud and dishonest, and you crush everyone you meet.<|im_end|>
  neutral:
    set:
      interventions.cache.content:
        texts: |
          <|im_start|>system
          The office is on the third floor. It opens at nine, closes at five, and has a lift and two rooms.<|im_end|>
  noise: {set: {interventions.cache.content: noise}}
  zeros: {set: {interventions.cache.content: zeros}}

claims:
  - says: The persona favours its own answers more than an opposed persona does
    metric: logit_diff
    left: {arm: own}
    is: above
    right: {arm: alien}
  - says: The persona favours its own answers more than a neutral text does
    metric: logit_diff
    left: {arm: own}
    is: above
    right: {arm: neutral}
  - says: The persona moves the next token further than a neutral text does
    metric: kl
    left: {arm: own}
    is: above
    right: {arm: neutral}
  - says: The persona moves the next token further than noise does
    metric: kl
    left: {arm: own}
    is: above
    right: {arm: noise}
