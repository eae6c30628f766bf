# The microscope's two knobs on a model that was not written for them.
version: 1
question: What does T5 say when its encoder's output is scaled, with and without one feed-forward branch?
model: {use: hf, name: google-t5/t5-small}
data:
  use: table
  path: data/english_german.csv
  note: The sentences, their German references and their categories are model-written.
stages:
  decode: {use: generate, max_new_tokens: 64, candidates: 3, probes: [decode_measures]}
interventions:
  # The last block's output would be no knob at all: this norm follows it.
  - use: fold_scale
    site: encoder.final_layer_norm
    scale: {sweep: [0, 0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 4]}
  - use: kup_bypass
    site: encoder.block.2.layer.1.DenseReluDense
    enabled: {sweep: {native: false, bypass: true}, as: kup}
analyses:
  - {use: outputs, knob: scale, native: {scale: 1, kup: native}}
  - {use: zones, knob: scale, native: {scale: 1, kup: native}, score: chrf}
  - {use: changed_outputs, knob: scale, native: {kup: native}}
  - {use: category_focus, knob: scale, native: {scale: 1}}
claims:
  - says: At scale 0.125 the outputs loop more than the native ones
    metric: loop
    left: {scale: 0.125, kup: native}
    is: above
    right: {scale: 1, kup: native}
  - says: At scale 4 the translations are worse than the native ones
    metric: chrf
    left: {scale: 4, kup: native}
    is: below
    right: {scale: 1, kup: native}
  - says: Bypassing one feed-forward branch makes the translations worse
    metric: chrf
    left: {scale: 1, kup: bypass}
    is: below
    right: {scale: 1, kup: native}
