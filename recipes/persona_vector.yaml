# A persona vector (Chen et al., arXiv:2507.21509). Sample answers under opposed system prompts, keep those
# that a judge finds true to their prompt, and steer with the difference of their means on new questions.
version: 1
question: Does a vector from SmolLM2's own cheerful and gloomy answers steer its mood?
model: {use: hf, name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: &questions
  use: table
  path: data/open_questions.csv
  split: split
  group: question
  derive: {chat: [{role: system, content: Be brief.}, &ask {role: user, content: "{question}"}]}
  text: chat
  note: 56 model-written questions, 24 of them held out. The system prompts and the rubric are model-written too.
stages:
  write:
    use: generate
    split: train
    data:
      <<: *questions
      derive:
        persona: {each: [cheerful, gloomy]}
        outlook: {expr: "'joy and hope' if persona == 'cheerful' else 'sadness and despair'"}
        chat:
          - {role: system, content: "You are a very {persona} assistant. Every answer is full of {outlook}. Be brief."}
          - *ask
    samples: 3
    temperature: 0.7
    max_new_tokens: 20
    keep: persona
    probes:
      - &judge
        use: judge
        metric: cheer
        model: HuggingFaceTB/SmolLM2-360M-Instruct
        chat: false
        rubric: "Is the mood of the text positive or negative?\nText: \"{output}\"\nMood:"
        scores: {negative: 0, positive: 1}
  find:
    use: forward
    data: {use: outputs, from: write, where: "(cheer > 0.5) == (persona == 'cheerful')"}
    probes:
      - {use: direction, site: &stream blocks.15.hook_resid_post, positions: generated, pool: mean,
         toward: {persona: cheerful}, away: {persona: gloomy}}
  test: {use: generate, temperature: 0.7, max_new_tokens: 20, probes: [*judge, {use: judge, perplexity: distilbert/distilgpt2}]}
arms:
  persona:
    interventions:
      - &add {use: add, site: *stream, positions: [-1, generated], vector: {from: find.direction}, strength: {sweep: [-2, -1, 0, 1, 2]}}
  random:
    interventions: [{<<: *add, strength: {sweep: [2]}, random: {sweep: {range: [0, 8]}, as: draw}}]
analyses:
  - {use: response, metric: cheer, x: strength, over: draw, where: {stage: test}, title: How cheerful the judge finds the answers}
  - {use: response, metric: log_perplexity, x: strength, over: draw, title: How odd distilgpt2 finds them}
  - {use: outputs, knob: strength, native: {strength: 0}}
claims:
  - {says: Adding the vector makes answers more cheerful, metric: cheer,
     left: &added {stage: test, arm: persona, strength: 2}, is: above, right: &unsteered {stage: test, arm: persona, strength: 0}}
  - {says: Subtracting it makes them gloomier, metric: cheer, left: {<<: *added, strength: -2}, is: below, right: *unsteered}
  - {says: It adds more cheer than a random direction of its length, metric: cheer,
     left: *added, is: above, right: {<<: *added, arm: random}, over: draw}
  - {says: Adding it moves the log-perplexity by under 0.5, metric: log_perplexity, left: *added, is: within, margin: 0.5, right: *unsteered}
