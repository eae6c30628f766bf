version: 1
question: Where does GPT-2 recall a fact about a subject?
model: {use: hf, name: openai-community/gpt2}
data:
  use: table
  path: recipes/data/facts.json
  derive: {prompt: {fill: template, with: subject}}
  text: prompt
axes:
  layer: {range: [0, 12]}
  token:
    subject first: {span: subject, take: first}
    subject last: {span: subject, take: last}
    next: {span: subject, take: last, shift: 1}
    last: -1
interventions:
  - {use: noise, site: hook_embed, positions: {span: subject}, deviations: 3}
stages:
  read: {use: forward, probes: [probability]}
arms:
  clean: {set: {interventions.noise.enabled: false}}
  corrupt: {}
  stream:
    interventions:
      - {use: patch, source: text, positions: $token, site: blocks.$layer.hook_resid_post}
  mlp:
    interventions:
      - {use: patch, source: text, positions: $token, site: "blocks.[${layer-2}:${layer+3}].hook_mlp_out"}
  attention:
    interventions:
      - {use: patch, source: text, positions: $token, site: "blocks.[${layer-2}:${layer+3}].hook_attn_out"}
recovered: {metric: prob, from: corrupt, to: clean}
analyses:
  - {use: heatmap, metric: recovered, x: layer, y: token, where: {arm: stream}, center: 0, title: Restoring the stream}
  - {use: heatmap, metric: recovered, x: layer, y: token, where: {arm: mlp}, center: 0, title: Restoring five MLPs}
claims:
  - says: At the subject's last token, early MLPs matter more than early attention
    metric: recovered
    left: {arm: mlp, layer: 2, token: subject last}
    is: above
    right: {arm: attention, layer: 2, token: subject last}
