# Activation patching on indirect object identification (Wang et al., arXiv:2211.00593).
#
#   clean:    When John and Mary went to the shops, John gave the bag to    -> Mary
#   corrupt:  When John and Mary went to the shops, Mary gave the bag to    -> John
#
# The model reads the corrupt prompt, and each cell copies in one activation of the clean one.
# Position 0 is the BOS, 10 the repeated name and 14 the last token.
version: 1
question: Where does GPT-2 carry which name should come next?
model: {use: hf, name: openai-community/gpt2, bos: true}
data:
  use: table
  path: data/ioi.csv
  text: corrupt
  note: 16 model-written pairs of prompts, on one template of the task of Wang et al. (2022).
axes:
  layer: {range: [0, 12]}
stages:
  read: {use: forward, probes: [logit_diff]}
arms:
  corrupt: {}
  clean: {set: {data.text: clean}}
  stream:
    interventions:
      - use: patch
        source: clean
        site: blocks.$layer.hook_resid_pre
        positions: {sweep: {range: [0, 15]}, as: position}
  heads:
    interventions:
      - use: patch
        source: clean
        site: blocks.$layer.attn.hook_z
        heads: {sweep: {range: [0, 12]}, as: head}
analyses:
  - use: heatmap
    title: Patching the residual stream at one token (10 is the repeated name; white is no effect)
    metric: logit_diff
    x: position
    y: layer
    center: {arm: corrupt}
  - use: heatmap
    title: Patching one attention head (blue moves toward the clean answer)
    metric: logit_diff
    x: head
    y: layer
    center: {arm: corrupt}
claims:
  - says: At layer 4, patching the repeated name restores more than patching the last token
    metric: logit_diff
    left: {arm: stream, layer: 4, position: 10}
    is: above
    right: {arm: stream, layer: 4, position: 14}
  - says: By layer 10 the last token restores more than the repeated name
    metric: logit_diff
    left: {arm: stream, layer: 10, position: 14}
    is: above
    right: {arm: stream, layer: 10, position: 10}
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
