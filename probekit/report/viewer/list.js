// The list of the examples that have an output to show.
const MOST_DOTS = 40, LONG_OPENING = 12;

// An example at a glance: a dot for each setting in view, or counts where they are too many.
function glance(view, example) {
  const of = (setting) => status(example.outputs.get(setting), view.baseline);
  const all = view.inView.map(of);
  const words = distinct(all).sort().map((name) => `${all.filter((other) => other === name).length} ${name}`);
  if (view.rows.length * view.columns.length > MOST_DOTS) return words.map((text) => element("span", "", text));
  const dot = (setting) => {
    const made = element("i", `ov-dot ${of(setting)}`);
    return setting ? withAttributes(made, { title: `${of(setting)}: ${setting.cell}` }) : made;
  };
  const strip = (column) => element("span", "ov-strip", view.rows.map((row) => dot(row.settings[row.wide ? 0 : column])));
  return withAttributes(element("span", "ov-dots", [...view.columns.keys()].map(strip)), { role: "img", "aria-label": words.join(", ") });
}

// An instruction that opens every input would fill the list's one line, so it is left out there.
const inputs = distinct(sources.map((source) => source.input)).sort();
const firstDifference = inputs[0].split("").findIndex((letter, i) => letter !== inputs.at(-1)[i]);
const instruction = inputs[0].slice(0, Math.max(firstDifference, 0)).replace(/\S*$/, "");
const caption = (input) => (instruction.length > LONG_OPENING ? `… ${input.slice(instruction.length)}` : input);

// It scrolls no further than it must to show the `current` example, or else to its top.
function drawList(view, current, onChoose, { fromTop }) {
  const list = part("list"), scrolled = list.scrollTop;
  const items = () => [...list.querySelectorAll(".ov-specimen")];
  let currentItem;
  function itemOf({ example, outputs }) {
    const input = textOf("ov-input", caption(outputs[0].source.input) || example.id, view.search);
    const mean = meanOf(outputs, view.measure);
    const score = (view.sorted || isScore(view.measure)) && element("span", "ov-score", mean === null ? "no score" : number(mean));
    const choose = (event) => {
      current = example;
      makeCurrent(items(), item);
      onChoose(example.id, { amend: event.repeat });
    };
    const item = button("ov-specimen", choose, input, element("span", "ov-strips", glance(view, example), score));
    if (example === current) currentItem = item;
    return withAttributes(item, { tabindex: -1, "aria-current": example === current });
  }
  list.replaceChildren();
  appendPaged(list, view.found, itemOf, fromTop ? 0 : view.found.findIndex(({ example }) => example === current));
  makeCurrent(items(), currentItem);
  list.onkeydown = (event) => moveByKey(event, items(), "ArrowUp", "ArrowDown")?.onclick(event);

  list.scrollTop = fromTop ? 0 : scrolled;
  if (fromTop || !currentItem) return;
  const top = currentItem.offsetTop - list.scrollTop;
  if (top < 0 || top + currentItem.offsetHeight > list.clientHeight) list.scrollTop = currentItem.offsetTop - list.clientHeight / 3;
}
