version: 1
question: How few MLP neurons does distilgpt2 need for each token?
model: {use: hf, name: distilbert/distilgpt2}
data:
  - The river froze early that winter.
  - She put the kettle on and opened the letter.
  - Most of the trains were running late.
  - The committee will meet again in March.
  - He had never seen the sea before.
  - Bread rises faster in a warm kitchen.
stages:
  read:
    use: forward
    probes: [loss, {use: active_share, site: blocks.2.mlp.hook_post}]
arms:
  dense: {}
  sparse:
    interventions:
      - {use: top_k, site: "blocks.*.mlp.hook_post", k: {sweep: [12, 48, 192, 768]}}
claims:
  - {says: Twelve neurons are too few, metric: loss, left: {k: 12}, is: above, right: {arm: dense}}
