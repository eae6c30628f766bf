// The viewer's data, which outputs.py makes, and what the reader has chosen. A "setting" is one cell in
// one stage, and its `at` gives the index of its value on each axis, or null on an axis that its arm lacks.
const root = document.currentScript.parentElement;
const data = JSON.parse(root.querySelector('script[type="application/json"]').textContent);
const prefix = `v${document.querySelectorAll(".outputs").length}.`;
const ALL = "all", MOST_COLUMNS = 4, LOOP = 0.25;
const FLAGS = ["empty", "loop", "unfinished"], SORTS = ["as in the data", "highest first", "lowest first"];
const isScore = (name) => data.measures.includes(`${name}_unscored`);
const MEASURES = data.measures.filter((name) => !name.endsWith("_unscored") || !data.measures.includes(name.slice(0, -9)));
const SHOWS = [ALL, "changed", ...FLAGS, ...(MEASURES.some(isScore) ? ["no score"] : [])];
const measured = (output, name) => output.measures[data.measures.indexOf(name)] ?? null;

const distinct = (values) => [...new Set(values)];
const repeated = (items) => (items.length ? 1 - new Set(items).size / items.length : 0);
const loopShare = (ids) => repeated(ids.slice(2).map((id, i) => `${ids[i]} ${ids[i + 1]} ${id}`));

const { settings } = data;
const labels = new Map(data.axes.map((axis) => [axis.name, axis.labels]));
const axes = [...labels.keys()].filter((name) => distinct(settings.map((s) => s.at[name])).length > 1);
const texts = data.texts.map(([text, ids, tokens]) => (
  { text, tokens, ids: `${ids}`, loops: loopShare(ids) >= LOOP, repeats: ids.length ? repeated(ids) : 1 }
));
const specimens = data.examples.map((id) => ({ id, outputs: new Map() }));
let highestEntropy = 1000;
for (const [setting, example, source, text, eos, measures, steps] of data.outputs) {
  const said = texts[text];
  const flags = { empty: !said.tokens.length, loop: said.loops, unfinished: !eos };
  const output = { setting: settings[setting], source: data.sources[source], said, eos, measures, steps, flags };
  specimens[example].outputs.set(output.setting, output);
  for (const [entropy] of steps ?? []) highestEntropy = Math.max(highestEntropy, entropy);
}
settings.forEach((setting, index) => (setting.index = index));

// ---- What the reader has chosen. It holds nothing else, so an absent choice follows its default.

let chosen = new Map();
const state = {};

function readAddress() {
  const own = [...address.read()].filter(([key]) => key.startsWith(prefix));
  chosen = new Map(own.map(([key, value]) => [key.slice(prefix.length), value]));
}

function choose(key, value) {
  chosen.set(key, value);
  address.write(prefix, [...chosen]);
}

const among = (key, options) => options.find((option) => option === chosen.get(key));
const fitsAcross = (name) => name !== state.knob && labels.get(name).length <= MOST_COLUMNS;

// From the choices to everything that drawing needs. A choice that does not fit is passed over.
function settle() {
  const first = axes.includes(data.knob) ? data.knob : axes[0] ?? "arm";
  const byKey = (key) => data.baselines.find((each) => each.key === key);
  const declared = byKey(data.native), start = declared?.at ?? {};
  state.knob = among("down", axes) ?? first;
  state.baseline = byKey(chosen.get("baseline")) ?? declared ?? data.baselines.find((each) => each.at[first] === 0);
  state.word = declared && state.baseline === declared ? "native" : "baseline";
  const beside = axes.filter(fitsAcross);
  state.across = among("across", ["", ...beside]) ?? beside.find((name) => name in start && name !== "arm" && name !== first) ?? "";
  const turning = settings.filter((s) => s.at[state.knob] !== null);
  const reach = (some) => distinct(some.map((s) => s.at[state.knob])).length;
  state.fixed = new Map(axes.map((name) => {
    const label = chosen.get(`at.${name}`), index = labels.get(name).indexOf(label);
    if (index >= 0) return [name, index];
    if (label === "*" || (label === undefined && chosen.get("at") === ALL)) return [name, ALL];
    // An axis starts at one value, unless that would hide a part of the knob.
    const whole = (value) => reach(turning.filter((s) => s.at[name] === value)) === reach(turning);
    const opening = name === "stage" ? data.stage : start[name];
    return [name, [opening, turning.find((s) => s.at[name] !== null)?.at[name]].find(whole) ?? ALL];
  }));
  state.show = among("show", SHOWS) ?? ALL;
  state.measure = among("measure", MEASURES) ?? MEASURES.find(isScore) ?? MEASURES.find((name) => name === "char_f2") ?? MEASURES[0];
  state.sort = among("sort", SORTS) ?? SORTS[0];
  [state.least, state.most] = ["least", "most"].map((key) => parseFloat(chosen.get(key)));
  state.search = searchFor(chosen.get("find") ?? "");
  state.columns = data.columns
    .map((name, i) => [i + 1, among(`with.${name}`, data.sources.map((source) => source[i + 1]))])
    .filter(([, value]) => value);
}

// ---- Outputs against their baseline

const nativeOf = (specimen, output, baseline = state.baseline) => specimen.outputs.get(settings[baseline?.of[output.setting.index]]);
const differs = (output, native) => output.said.ids !== native.said.ids;

// Over the whole run. An output that is its own baseline does not count.
function countChanged(baseline) {
  let changed = 0, paired = 0;
  for (const specimen of specimens)
    for (const output of specimen.outputs.values()) {
      const native = nativeOf(specimen, output, baseline);
      if (!native || native === output) continue;
      paired++;
      changed += differs(output, native);
    }
  return [changed, paired];
}

function status(specimen, output) {
  if (!output) return "missing";
  const native = nativeOf(specimen, output);
  // Many models never stop by themselves. That stands out only where the native output does stop.
  const flag = FLAGS.find((name) => output.flags[name] && (name !== "unfinished" || native?.eos));
  return flag ?? (!native ? "unpaired" : differs(output, native) ? "changed" : "same");
}

const lacksScore = (output) => measured(output, `${state.measure}_unscored`) === 1;

// The mean of the chosen measure over some outputs, or null if none has it.
function meanOf(outputs) {
  const values = outputs.map((output) => measured(output, state.measure)).filter((value) => value !== null);
  return values.length ? values.reduce((sum, value) => sum + value) / values.length : null;
}

// Examples without the measure come last either way.
function sorted(found) {
  if (state.sort === SORTS[0]) return found;
  const sign = state.sort === SORTS[1] ? -1 : 1;
  const withMeans = found.map((each) => ({ ...each, mean: meanOf(each.outputs) }));
  return withMeans.sort((a, b) => (a.mean === null) - (b.mean === null) || sign * (a.mean - b.mean));
}

function passes(specimen, output) {
  const bounded = !isNaN(state.least) || !isNaN(state.most);
  if (!output) return state.show === ALL && !state.search && !bounded;
  const native = nativeOf(specimen, output), value = measured(output, state.measure);
  if (bounded && (value === null || value < state.least || value > state.most)) return false;
  const shown = { [ALL]: true, changed: native && differs(output, native), "no score": lacksScore(output), ...output.flags }[state.show];
  const has = (text) => text?.search(state.search) >= 0;
  return shown && (!state.search || [output.said.text, specimen.id, ...output.source].some(has));
}

// The example to open on: one in which something changes, and whose worst output repeats itself least.
function typical(found) {
  const eventful = found.filter(({ specimen, outputs }) => outputs.some((output) => status(specimen, output) !== "same"));
  const worst = ({ outputs }) => outputs.reduce((most, output) => Math.max(most, output.said.repeats + output.said.loops), 0);
  return (eventful.length ? eventful : found).reduce((best, each) => (best && worst(best) <= worst(each) ? best : each), null);
}

// The settings in view, as rows down the knob. One that lacks the `across` axis fills its row.
function layOut() {
  const { knob, across } = state;
  const others = axes.filter((name) => name !== knob && name !== across);
  const open = others.filter((name) => state.fixed.get(name) === ALL);
  const inView = (s) => others.every((n) => open.includes(n) || s.at[n] === null || s.at[n] === state.fixed.get(n));
  const rows = new Map();
  for (const setting of settings.filter(inView)) {
    const { at } = setting;
    const wide = !across || at[across] === null;
    const keys = [knob, ...open].map((name) => at[name] ?? -1);
    const key = `${keys} ${wide}`;
    if (!rows.has(key)) {
      const notes = open.filter((n) => at[n] !== null).map((n) => `${n} ${labels.get(n)[at[n]]}`);
      rows.set(key, { keys, wide, notes, label: labels.get(knob)[at[knob]] ?? "none", settings: [] });
    }
    rows.get(key).settings[wide ? 0 : at[across]] = setting;
  }
  const order = (a, b) => a.keys.map((key, i) => key - b.keys[i]).find(Boolean) ?? 0;
  return [...rows.values()].sort(order);
}
