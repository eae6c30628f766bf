# Causal tracing (Meng et al., arXiv:2202.05262). Noise on the subject's embeddings makes the model
# lose a fact. Each cell restores one token's clean activations, and we see how much comes back.
version: 1
question: Where does GPT-2 recall a fact about a subject?
model: {use: hf, name: openai-community/gpt2}
data:
  use: table
  path: data/facts.json
  derive: {prompt: {fill: template, with: subject}}
  text: prompt
  note: Model-written facts, kept where GPT-2's likeliest next token is the answer.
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
  mlp:  # one block alone does little, so five are restored together
    interventions:
      - {use: patch, source: text, positions: $token, site: "blocks.[${layer-2}:${layer+3}].hook_mlp_out"}
  attention:
    interventions:
      - {use: patch, source: text, positions: $token, site: "blocks.[${layer-2}:${layer+3}].hook_attn_out"}
recovered: {metric: prob, from: corrupt, to: clean}
analyses:
  - {use: heatmap, metric: recovered, x: layer, y: token, where: {arm: stream}, center: 0, title: Restoring the stream}
  - {use: heatmap, metric: recovered, x: layer, y: token, where: {arm: mlp}, center: 0, title: Restoring five MLPs}
  - {use: heatmap, metric: recovered, x: layer, y: token, where: {arm: attention}, center: 0, title: Restoring five attention layers}
claims:
  - says: Early MLPs matter more at the subject's last token than at the prompt's
    metric: recovered
    left: {arm: mlp, layer: 2, token: subject last}
    is: above
    right: {arm: mlp, layer: 2, token: last}
  - says: At the subject's last token, early MLPs matter more than early attention
    metric: recovered
    left: {arm: mlp, layer: 2, token: subject last}
    is: above
    right: {arm: attention, layer: 2, token: subject last}
  - says: Late attention at the last token brings back over half of the probability
    metric: recovered
    left: {arm: attention, layer: 9, token: last}
    is: above
    right: 0.5
