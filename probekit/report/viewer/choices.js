// What the reader can choose. Each choice has a key in the address and an opening value that depends on no
// other choice, so changing one cannot move another. `options`, if any, are its [value, label] pairs.
const MOST_COLUMNS = 4, MOST_CATEGORIES = 30;
const SORTS = ["as in the data", "highest first", "lowest first"];
const choices = new Map();
const asOptions = (names) => names.map((name) => [name, name]);
const offer = (key, opening, rest) => choices.set(key, { opening, ...rest });

// What stands for no particular value of an axis. It differs from each of its labels.
function anyOf(name) {
  let any = "*";
  while (labels.get(name).includes(any)) any += "*";
  return any;
}

const declared = baselineNamed(data.native);
const knob = axes.includes(data.knob) ? data.knob : axes[0] ?? "";
const beside = axes.find((name) => (
  name !== knob && name !== "arm" && name in (declared?.at ?? {}) && labels.get(name).length <= MOST_COLUMNS
)) ?? "";

// An axis opens at one value, unless that would hide a part of the knob.
function openingOf(name) {
  if (name === knob || name === beside) return anyOf(name);
  const turning = settings.filter((setting) => setting.at[knob] !== null);
  const reach = (some) => distinct(some.map((setting) => setting.at[knob])).length;
  const showsWholeKnob = (index) => reach(turning.filter((setting) => setting.at[name] === index)) === reach(turning);
  const preferred = name === "stage" ? data.stage : declared?.at[name];
  const first = turning.find((setting) => setting.at[name] !== null)?.at[name];
  return labels.get(name)[[preferred, first].find(showsWholeKnob)] ?? anyOf(name);
}

const places = [["", "nothing"], ...asOptions(axes)];
offer("down", knob, { title: "Read down", panel: axes.length && "layout", options: places });
offer("across", beside, { title: "Side by side", panel: axes.length && "layout", options: places });
const openingBaseline = declared ?? data.baselines.find((baseline) => baseline.at[knob] === 0) ?? data.baselines[0];
offer("baseline", openingBaseline?.key, {
  title: "Baseline",
  panel: openingBaseline && "layout",
  options: data.baselines.map((baseline) => [baseline.key, valuesOf(baseline.at).map((pair) => pair.join(" ")).join(", ")]),
});

for (const name of axes) {
  const values = asOptions(labels.get(name)), any = anyOf(name);
  offer(`at.${name}`, openingOf(name), { title: name, panel: "axes", options: [[any, "all"], ...values] });
  offer(`and.${name}`, any, {
    title: "and", name: `Second value of ${name}`, panel: values.length > 2 && "axes", options: [[any, "no other"], ...values],
  });
}

const categories = data.columns.filter((name) => {
  const values = distinct(sources.map((source) => source.columns.get(name))).filter(Boolean);
  const groups = name !== "reference" && values.length > 1 && values.length <= MOST_CATEGORIES;
  if (!groups || (values.length === examples.length && name !== "category")) return false;
  offer(`with.${name}`, "", { title: name, panel: "filters", isFilter: true, options: [["", "all"], ...asOptions(values)] });
  return true;
});
const kinds = ["all", "changed", ...FLAGS, ...(MEASURES.some(isScore) ? ["no score"] : [])];
offer("show", "all", { title: "Show", panel: "filters", isFilter: true, options: asOptions(kinds) });
offer("find", "", { title: "Find", panel: "filters", isFilter: true, type: "search" });
const byMeasure = MEASURES.length && "filters";
const openingMeasure = MEASURES.find(isScore) ?? MEASURES.find((name) => name === "char_f2") ?? MEASURES[0];
offer("measure", openingMeasure, { title: "Measure", panel: byMeasure, options: asOptions(MEASURES) });
offer("least", "", { title: "At least", panel: byMeasure, isFilter: true, type: "number" });
offer("most", "", { title: "At most", panel: byMeasure, isFilter: true, type: "number" });
offer("sort", SORTS[0], { title: "Sort", panel: byMeasure, options: asOptions(SORTS) });
offer("example", undefined, { options: asOptions(data.examples) });
offer("open", "");

// ---- A state maps every key to its value.

// From the address's keys and values. A value that does not fit is passed over.
function stateFrom(given) {
  const state = new Map();
  for (const [key, { opening, options, type }] of choices) {
    let value = given.get(key);
    if (given.get("at") === "all" && key.startsWith("at.")) value ??= options[0][0];
    if (options && !options.some(([option]) => option === value)) value = undefined;
    if (type === "number" && !/^-?(\d*\.)?\d+(e[-+]?\d+)?$/i.test(value)) value = undefined;
    state.set(key, value ?? opening);
  }
  if (state.get("down") === state.get("across")) state.set(given.has("down") ? "across" : "down", "");
  return state;
}

const pairsOf = (state) => [...state].filter(([key, value]) => value !== choices.get(key).opening);

// The indices of the values at which an axis is held: one or two, or none if all are in view.
function heldAt(state, name) {
  const [first, second] = ["at", "and"].map((word) => labels.get(name).indexOf(state.get(`${word}.${name}`)));
  return first < 0 ? [] : distinct([first, second]).filter((index) => index >= 0);
}

function withChoice(state, key, value) {
  const next = new Map(state).set(key, value);
  if ((key === "down" || key === "across") && value) {
    // An axis has one place, and needs more than one value to fill it.
    const other = key === "down" ? "across" : "down";
    if (next.get(other) === value) next.set(other, "");
    if (heldAt(next, value).length === 1) next.set(`at.${value}`, anyOf(value));
  }
  for (const name of axes) if (!heldAt(next, name).length) next.set(`and.${name}`, anyOf(name));
  return next;
}
