# Train a small TreeHeap translator once, freeze it, and read 20 sentences at 54 settings.
# docs/studies/treeheap.md explains the knobs, and how to use a parallel file of your own.
version: 1
question: What does a frozen TreeHeap say when its FOLD scale is turned, with and without K_up?
model: {use: treeheap}
data: {use: bilingual_grammar}
axes:
  depth: [5, 6, 7]
stages:
  fit: {use: train, steps: 2400, every: end}
  held_out:
    split: test
    inputs: {depth: $depth}
    probes: [exact_match, {use: native_scale, fixed: true}]
  decode:
    use: generate
    split: specimens
    inputs: {depth: $depth}
    max_new_tokens: 64
    candidates: 3
    probes: [decode_measures, source_cut]
interventions:
  - use: fold_scale
    during: decode
    # The native scale is the square root of one half.
    scale: {sweep: [0, 0.125, 0.25, 0.375, 0.5, 0.625, &native 0.7071067811865476, 0.8, 1]}
  - use: kup_bypass
    during: decode
    enabled: {sweep: {native: false, bypass: true}, as: kup}
analyses:
  - {use: outputs, knob: scale, native: {scale: *native, kup: native}}
  - {use: zones, knob: scale, native: {scale: *native, kup: native}}
  - {use: changed_outputs, knob: scale, native: {kup: native}}
  - {use: category_focus, knob: scale, native: {scale: *native}}
  - use: response
    title: Held-out sentences that the unedited model translates exactly
    metric: exact_match
    x: depth
    where: {scale: *native, kup: native}
# There is one checkpoint, so the claims are about it, and not about every seed.
claims:
  - says: At depth 6, over 90% of held-out sentences are translated exactly
    metric: exact_match
    left: {depth: 6, scale: *native, kup: native}
    is: above
    right: 0.9
    over: group
  - says: At depth 7, over 90% of held-out sentences are translated exactly
    metric: exact_match
    left: {depth: 7, scale: *native, kup: native}
    is: above
    right: 0.9
    over: group
  - says: At depth 7, scale 0 loses meaning
    metric: char_f2
    left: {depth: 7, scale: 0, kup: native}
    is: below
    right: {depth: 7, scale: *native, kup: native}
    over: example
  - says: At depth 7, fewer outputs are formed at scale 1 than at the native scale, as published
    metric: formed
    left: {depth: 7, scale: 1, kup: native}
    is: below
    right: {depth: 7, scale: *native, kup: native}
    over: example
  - says: At depth 7 and the native scale, bypassing K_up loses meaning
    metric: char_f2
    left: {depth: 7, scale: *native, kup: bypass}
    is: below
    right: {depth: 7, scale: *native, kup: native}
    over: example
