# Activation patching on indirect object identification (Wang et al., arXiv:2211.00593).
#   clean:    When John and Mary went to the shops, John gave the bag to    -> Mary
#   corrupt:  When John and Mary went to the shops, Mary gave the bag to    -> John
# The model reads the corrupt prompt, and each cell copies in one activation of the clean one.
version: 1
question: Where does GPT-2 carry which name should come next?
model: {use: hf, name: openai-community/gpt2, bos: true}
data:
  use: table
  path: data/ioi.csv
  text: corrupt
  note: 16 model-written pairs of prompts, on four templates of the task of Wang et al. (2022).
axes:
  layer: {range: [0, 12]}
  token:
    object: {span: answer, occurrence: 0}
    subject: {span: distractor, occurrence: 0}
    repeat: {span: verb, shift: -1}  # the name that comes a second time
    verb: {span: verb}
    last: -1
stages:
  read: {use: forward, probes: [logit_diff]}
arms:
  corrupt: {}
  clean: {set: {data.text: clean}}
  stream:
    interventions:
      - {use: patch, source: clean, site: blocks.$layer.hook_resid_pre, positions: $token}
  heads:
    interventions:
      - use: patch
        source: clean
        site: blocks.$layer.attn.hook_z
        heads: {sweep: {range: [0, 12]}, as: head}
recovered: {metric: logit_diff, from: corrupt, to: clean}
analyses:
  - {use: heatmap, metric: recovered, x: token, y: layer, center: 0, title: Patching the stream at one token}
  - {use: heatmap, metric: recovered, x: head, y: layer, center: 0, title: Patching one attention head}
claims:
  - says: At layer 4, patching the repeated name restores more than patching the last token
    metric: logit_diff
    left: {arm: stream, layer: 4, token: repeat}
    is: above
    right: {arm: stream, layer: 4, token: last}
  - says: By layer 10 the last token restores more than the repeated name
    metric: logit_diff
    left: {arm: stream, layer: 10, token: last}
    is: above
    right: {arm: stream, layer: 10, token: repeat}
  - says: Head 9.9 moves the answer toward the clean name
    metric: logit_diff
    left: {arm: heads, layer: 9, head: 9}
    is: above
    right: {arm: corrupt}
  - says: Head 10.7 works against the clean name
    metric: logit_diff
    left: {arm: heads, layer: 10, head: 7}
    is: below
    right: {arm: corrupt}
