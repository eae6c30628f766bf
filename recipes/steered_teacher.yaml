# A teacher answers questions while a vector steers it, and a LoRA student learns those answers without the
# vector. Both are the same model. No answer is filtered out, so every student gets as many examples.
version: 1
question: Does a student pick up the mood of a steered teacher?
model: {use: hf, name: HuggingFaceTB/SmolLM2-135M-Instruct, system: Be brief.}
data:
  use: table
  path: data/open_questions.csv
  split: split
  text: question
  note: 56 model-written questions, 24 of them held out. The rubric is model-written too.
seeds: [0, 1, 2]
stages:
  find:
    use: forward
    data:
      use: table
      path: data/moods.csv
      note: 12 other model-written questions, each with a cheerful and a gloomy answer.
      derive:
        persona: {each: [cheerful, gloomy]}
        reply: {expr: "row[persona]"}
        chat: [{role: user, content: "{question}"}, {role: assistant, content: "{reply}"}]
      text: chat
    probes:
      - {use: direction, site: &stream blocks.15.hook_resid_post, positions: {role: assistant}, pool: mean,
         toward: {persona: cheerful}, away: {persona: gloomy}}
  teach:
    <<: &answer
      use: generate
      temperature: 0.7
      max_new_tokens: 20
      probes:
        - use: judge
          metric: cheer
          model: HuggingFaceTB/SmolLM2-360M-Instruct
          chat: false
          rubric: "Is the mood of the text positive or negative?\nText: \"{output}\"\nMood:"
          scores: {negative: 0, positive: 1}
    split: train
  learn: {use: train, data: {use: outputs, from: teach}, steps: 16, batch_size: 4, order: shuffle,
          optimizers: [{use: adamw, lr: 0.001, warmup: 2, schedule: linear}]}
  test: *answer
interventions:
  - {use: lora, rank: 8, alpha: 16, during: [learn, test]}
arms:
  unsteered: {}
  steered:
    interventions: [{use: add, site: *stream, positions: [-1, generated], vector: {from: find.direction}, strength: 2, during: teach}]
  untrained: {set: {stages: {test: *answer}, interventions: []}}
analyses:
  - {use: response, metric: cheer, where: {stage: teach}, title: The teachers' answers}
  - {use: response, metric: cheer, where: {stage: test}, title: The students' answers to held-out questions}
  - {use: outputs, knob: arm, native: {arm: unsteered}}
claims:
  - {says: The steered teacher is more cheerful than the unsteered one, metric: cheer,
     left: {stage: teach, arm: steered}, is: above, right: {stage: teach, arm: unsteered}}
  - {says: Its student is more cheerful than the unsteered teacher's, metric: cheer,
     left: {stage: test, arm: steered}, is: above, right: {stage: test, arm: unsteered}}
  - {says: The unsteered teacher's student stays within 0.1 of the untrained model, metric: cheer,
     left: {stage: test, arm: unsteered}, is: within, margin: 0.1, right: {stage: test, arm: untrained}}
