version: 1
question: How sure is distilgpt2 of these countries?
model: {use: hf, name: distilbert/distilgpt2}
data:
  use: table
  path: facts.json
  where: {relation: P17}
  derive:
    subject: "{rewrite.subject}"
    clean: {fill: rewrite.prompt, with: subject}
  text: "Fact: {clean}"
stages:
  read: {use: forward, probes: [{use: probability, answer: rewrite.target}]}
