version: 1
question: Where does GPT-2 carry which name should come next?
model: {use: hf, name: openai-community/gpt2, bos: true}
data: {use: table, path: recipes/data/ioi.csv, text: corrupt}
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
      - {use: patch, source: clean, site: blocks.$layer.attn.hook_z, heads: {sweep: {range: [0, 12]}, as: head}}
recovered: {metric: logit_diff, from: corrupt, to: clean}
analyses:
  - {use: heatmap, metric: recovered, x: token, y: layer, center: 0, title: Patching the stream at one token}
  - {use: heatmap, metric: recovered, x: head, y: layer, center: 0, title: Patching one attention head}
claims:
  - says: Head 9.9 moves the answer toward the clean name
    metric: logit_diff
    left: {arm: heads, layer: 9, head: 9}
    is: above
    right: {arm: corrupt}
