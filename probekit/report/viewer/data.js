// The viewer's data, which outputs.py makes. A "setting" is one cell in one stage, and its `at` gives
// the index of its value on each axis, or null on an axis that its arm lacks.
const root = document.currentScript.parentElement;
const part = (name) => root.querySelector(`.ov-${name}`);
const data = JSON.parse(root.querySelector('script[type="application/json"]').textContent);
const LOOP = 0.25, FLAGS = ["empty", "loop", "unfinished"];

const distinct = (values) => [...new Set(values)];
const repeated = (items) => (items.length ? 1 - new Set(items).size / items.length : 0);
const loopShare = (ids) => repeated(ids.slice(2).map((id, i) => `${ids[i]} ${ids[i + 1]} ${id}`));

const labels = new Map(data.axes.map((axis) => [axis.name, axis.labels]));
const settings = data.settings.map((setting, index) => (
  { ...setting, index, name: `${setting.cell}/${labels.get("stage")[setting.at.stage]}` }
));
const axes = [...labels.keys()].filter((name) => distinct(settings.map((setting) => setting.at[name])).length > 1);
const texts = data.texts.map(([text, ids, tokens]) => (
  { text, tokens, ids: `${ids}`, loops: loopShare(ids) >= LOOP, repeats: ids.length ? repeated(ids) : 1 }
));
const sources = data.sources.map(([input, ...values]) => (
  { input: input ?? "", columns: new Map(data.columns.map((name, i) => [name, values[i]])) }
));
const examples = data.examples.map((id) => ({ id, outputs: new Map() }));
let highestEntropy = 1000;
for (const [setting, example, source, text, eos, measures, steps] of data.outputs) {
  const said = texts[text];
  const flags = { empty: !said.tokens.length, loop: said.loops, unfinished: !eos };
  const output = { setting: settings[setting], example: examples[example], source: sources[source], said, eos, measures, steps, flags };
  output.example.outputs.set(output.setting, output);
  for (const [entropy] of steps ?? []) highestEntropy = Math.max(highestEntropy, entropy);
}

// ---- Measures. A judge's score has a companion, which says that the judge gave none.

const isScore = (name) => data.measures.includes(`${name}_unscored`);
const MEASURES = data.measures.filter((name) => !name.endsWith("_unscored") || !data.measures.includes(name.slice(0, -9)));
const measured = (output, name) => output.measures[data.measures.indexOf(name)] ?? null;
const lacksScore = (output, name) => measured(output, `${name}_unscored`) === 1;

function meanOf(outputs, name) {
  const values = outputs.map((output) => measured(output, name)).filter((value) => value !== null);
  return values.length ? values.reduce((sum, value) => sum + value) / values.length : null;
}

// ---- Outputs against a baseline

const baselineNamed = (key) => data.baselines.find((baseline) => baseline.key === key);
const valuesOf = (at) => Object.entries(at).map(([name, index]) => [name, labels.get(name)[index]]);
const nativeOf = (output, baseline) => output.example.outputs.get(settings[baseline?.of[output.setting.index]]);
const differs = (output, native) => output.said.ids !== native.said.ids;

// Over the whole run. An output that is its own baseline does not count.
function countChanged(baseline) {
  let changed = 0, paired = 0;
  for (const example of examples)
    for (const output of example.outputs.values()) {
      const native = nativeOf(output, baseline);
      if (!native || native === output) continue;
      paired++;
      changed += differs(output, native);
    }
  return [changed, paired];
}

function status(output, baseline) {
  if (!output) return "missing";
  const native = nativeOf(output, baseline);
  // Many models never stop by themselves. That stands out only where the native output does stop.
  const flag = FLAGS.find((name) => output.flags[name] && (name !== "unfinished" || native?.eos));
  return flag ?? (!native ? "unpaired" : differs(output, native) ? "changed" : "same");
}
