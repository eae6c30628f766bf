# LEACE (Belrose et al., arXiv:2306.03819) is fitted on the training rows. A fresh probe then tries to
# read the concept from held-out ones. Removing a random direction is the control.
version: 1
question: Can the number of a subject be erased from distilgpt2's stream?
model: {use: hf, name: distilbert/distilgpt2}
data:
  use: table
  path: data/number.csv
  test: 300
  note: 1,500 phrases from a model-written template and word lists.
stages:
  find:
    split: train
    probes: [{use: direction, site: &site blocks.3.hook_resid_post, toward: {label: plural}, away: {label: singular}}]
  read: {probes: [{use: decodability, site: *site, shuffles: 0}]}
arms:
  unedited: {}
  erased: {interventions: [{use: erase, site: *site, during: read}]}
  projected: {interventions: [&project {use: project, site: *site, direction: {from: find.direction}}]}
  random: {interventions: [{<<: *project, random: 0}]}
analyses:
  - {use: response, metric: accuracy, title: What a fresh probe reads}
claims:
  - {says: The number can be read, metric: accuracy, left: {arm: unedited}, is: above, right: 0.9}
  - says: After erasure a fresh probe is within 0.15 of chance
    metric: accuracy
    left: {arm: erased}
    is: within
    margin: 0.15
    right: 0.5
  - {says: A random direction takes less away, metric: correct, left: {arm: erased}, is: below, right: {arm: random}}
