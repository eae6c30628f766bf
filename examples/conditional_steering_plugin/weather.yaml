version: 1
question: Can distilgpt2 be steered only when a prompt is about the weather?
model: {use: hf, name: distilbert/distilgpt2}
data:
  train:
    - {text: The rain fell all night, topic: weather}
    - {text: A cold wind blew from the north, topic: weather}
    - {text: The sun broke through the clouds, topic: weather}
    - {text: Snow is expected on the hills, topic: weather}
    - {text: The bank raised its rates, topic: money}
    - {text: Share prices fell again, topic: money}
    - {text: The company reported a profit, topic: money}
    - {text: Taxes are due in the spring, topic: money}
  test:
    - {text: A storm is coming from the sea, topic: weather}
    - {text: The fog lifted by noon, topic: weather}
    - {text: It was a hot and dry summer, topic: weather}
    - {text: Investors sold their bonds, topic: money}
    - {text: The budget was cut by half, topic: money}
    - {text: Wages rose faster than prices, topic: money}
stages:
  find:
    use: forward
    probes:
      - {use: direction, site: "blocks.*.hook_resid_post", toward: {topic: weather}, away: {topic: money}}
  write: {use: generate, max_new_tokens: 8, keep: topic}
interventions:
  - use: conditional_steering
    condition_site: blocks.1.hook_resid_post
    condition: {from: find.direction}
    threshold: {sweep: [0.016, 1]}  # the first parts the topics in `train`, and 1 is never met
    site: blocks.3.hook_resid_post
    behavior: {from: find.direction}
    strength: -1
