version: 1
model: {use: hf, name: distilbert/distilgpt2}
data: {use: table, path: prompts.csv}      # text, and optionally reference and category
stages:
  decode: {use: generate, candidates: 3, probes: [decode_measures]}
interventions:
  - {use: scale, site: blocks.0.hook_mlp_out, factor: {sweep: [0, 0.5, 0.9, 1, 1.1, 2]}}
analyses:
  - {use: outputs, knob: factor, native: {factor: 1}}
  - {use: zones, knob: factor, native: {factor: 1}}
