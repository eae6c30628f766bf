// From a state to what it shows. The axes' menus and the filters say which outputs those are. "Read down"
// and "Side by side" only arrange them.
const PAGE = 100;

function viewOf(state) {
  const [down, across, show, measure, sort] = ["down", "across", "show", "measure", "sort"].map((key) => state.get(key));
  const baseline = baselineNamed(state.get("baseline"));
  const search = searchFor(state.get("find"));
  const [least, most] = ["least", "most"].map((key) => parseFloat(state.get(key)));
  const bounded = !isNaN(least) || !isNaN(most);
  const wanted = categories.map((name) => [name, state.get(`with.${name}`)]).filter(([, value]) => value);

  const inCategories = (output) => wanted.every(([name, value]) => output.source.columns.get(name) === value);
  function isOfKind(output) {
    if (show === "no score") return lacksScore(output, measure);
    if (show !== "changed") return show === "all" || output.flags[show];
    const native = nativeOf(output, baseline);
    return native && differs(output, native);
  }
  function isInBounds(output) {
    const value = measured(output, measure);
    return value !== null && !(value < least) && !(value > most);
  }
  function isFound({ said, source, example }) {
    return [said.text, source.input, source.columns.get("reference"), example.id].some((text) => text?.search(search) >= 0);
  }
  const passes = (output) => (
    output && inCategories(output) && isOfKind(output) && (!bounded || isInBounds(output)) && (!search || isFound(output))
  );

  const held = new Map(axes.map((name) => [name, heldAt(state, name)]));
  const inView = settings.filter(({ at }) => (
    [...held].every(([name, indices]) => !indices.length || at[name] === null || indices.includes(at[name]))
  ));
  const matchesOf = (example) => inView.map((setting) => example.outputs.get(setting)).filter(passes);
  const found = examples.map((example) => ({ example, outputs: matchesOf(example) })).filter(({ outputs }) => outputs.length);
  if (sort !== SORTS[0]) sortByMean(found, measure, sort === SORTS[1] ? -1 : 1);
  return {
    down, across, baseline, measure, search, found, inView, matchesOf,
    ...laidOut(inView, held, down, across),
    word: declared && baseline === declared ? "native" : "baseline",
    sorted: sort !== SORTS[0],
    // A gap has no text or measure, so it passes only the filters that ask for neither.
    showsGaps: (example) => show === "all" && !search && !bounded && [...example.outputs.values()].some(inCategories),
  };
}

// Examples without the measure come last either way.
function sortByMean(found, measure, sign) {
  const means = new Map(found.map((entry) => [entry, meanOf(entry.outputs, measure)]));
  found.sort((a, b) => (means.get(a) === null) - (means.get(b) === null) || sign * (means.get(a) - means.get(b)));
}

// The columns, as indices on the `across` axis, and the rows. These run down the `down` axis, once for each
// combination of the other axes that have several values in view. A setting without the `across` axis fills its row.
function laidOut(inView, held, down, across) {
  let columns = [null];
  if (across) columns = held.get(across).length ? held.get(across) : [...labels.get(across).keys()];
  const others = axes.filter((name) => name !== down && name !== across);
  const varied = others.filter((name) => distinct(inView.map((setting) => setting.at[name])).length > 1);
  const rows = new Map();
  for (const setting of inView) {
    const { at } = setting;
    const wide = !across || at[across] === null;
    const order = [...varied, down].map((name) => at[name] ?? -1);
    const key = `${order} ${wide}`;
    if (!rows.has(key)) {
      const notes = valuesOf(Object.fromEntries(varied.filter((name) => at[name] !== null).map((name) => [name, at[name]])));
      const label = down && (labels.get(down)[at[down]] ?? "none");
      rows.set(key, { order, wide, label, notes, settings: Array(wide ? 1 : columns.length).fill(null) });
    }
    rows.get(key).settings[wide ? 0 : columns.indexOf(at[across])] = setting;
  }
  const byOrder = (a, b) => a.order.map((index, i) => index - b.order[i]).find(Boolean) ?? 0;
  return { columns, rows: [...rows.values()].sort(byOrder) };
}

// The example to open on: one in which something changes, and whose worst output repeats itself least.
function openingExample(view) {
  const first = view.found.slice(0, view.sorted ? 1 : PAGE);
  const eventful = first.filter(({ outputs }) => outputs.some((output) => status(output, view.baseline) !== "same"));
  const worst = ({ outputs }) => outputs.reduce((most, { said }) => Math.max(most, said.repeats + said.loops), 0);
  const [best] = (eventful.length ? eventful : first).sort((a, b) => worst(a) - worst(b));
  return best?.example ?? examples[0];
}
