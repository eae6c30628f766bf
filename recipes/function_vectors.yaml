# Function vectors (Todd et al., arXiv:2310.15213): a few heads carry the task that a few-shot prompt shows.
#   few_shot:   Q: hot\nA: cold\n\nQ: win\nA: lose\n\n ... Q: wet\nA:    -> dry
#   shuffled:   Q: hot\nA: lose\n\nQ: win\nA: cold\n\n ... Q: wet\nA:
#   zero_shot:  Q: wet\nA:
# Each head is scored by what restoring it at the last token of a shuffled prompt gives back. The best ten then
# get their mean few-shot outputs at the last token of a zero-shot prompt, on words that no earlier stage has seen.
# Two things differ from the paper. It patches in each head's mean, and here one gradient estimates the patch of the
# prompt's own value. It adds the heads' sum to the stream at one layer, and here each head stays in its place.
version: 1
question: Do ten heads carry the task of a few-shot prompt to a zero-shot one?
model: {use: hf, name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: &words
  use: table
  path: data/antonyms.csv
  test: 0.5
  derive:
    few_shot: &shots {shots: 10, of: "Q: {word}\nA:{answer}\n\n", then: "Q: {word}\nA:"}
    shuffled: {<<: *shots, shuffle: answer}
    zero_shot: "Q: {word}\nA:"
  text: zero_shot
  note: 80 model-written pairs of opposites. No word is in two pairs.
stages:
  score:
    use: forward
    data: {<<: *words, text: shuffled}
    split: train
    probes:
      - use: attribution
        site: blocks.*.attn.hook_z
        by: head
        positions: -1
        source: few_shot
        metric: {use: loss, target: answer, value: log_prob}
  test: {use: forward, split: test, probes: [probability, {use: loss, target: answer}]}
arms:
  zero_shot: {}
  few_shot: {set: {stages.test.data: {<<: *words, text: few_shot}}}
  best_heads:
    interventions:
      - &give
        use: ablate
        method: mean
        source: few_shot
        positions: -1
        site: &best {from: score.attribution, top: 10, rank: highest}
  random_heads:
    interventions: [{<<: *give, site: {<<: *best, random: {sweep: {range: [0, 10]}, as: draw}}}]
analyses:
  - {use: heatmap, metric: attribution, x: at_layer, y: at_head, where: {arm: best_heads}}
  - {use: response, metric: log_prob, over: draw}
  - {use: response, metric: prob, over: draw}
claims:
  - says: Ten examples make the opposite likelier than none do
    metric: log_prob
    left: {arm: few_shot}
    is: above
    right: {arm: zero_shot}
  - says: The best heads' mean outputs make the opposite likelier without examples
    metric: log_prob
    left: {arm: best_heads}
    is: above
    right: {arm: zero_shot}
  - says: They do more than those of ten other heads from the same layers
    metric: log_prob
    left: {arm: best_heads}
    is: above
    right: {arm: random_heads}
    over: draw
