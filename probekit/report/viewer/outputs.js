// The viewer: it holds the state, draws it, and keeps it in the address.
const prefix = `v${document.querySelectorAll(".outputs").length}.`;
let state, view;

const currentExample = () => examples.find((example) => example.id === state.get("example"));
const ownPairs = (pairs) => [...pairs].filter(([key]) => key.startsWith(prefix)).map(([key, value]) => [key.slice(prefix.length), value]);

function drawCounts() {
  const shown = view.found.reduce((sum, { outputs }) => sum + outputs.length, 0);
  part("count").textContent =
    `${count(view.found.length)} of ${count(examples.length)} examples, ${count(shown)} of ${count(data.outputs.length)} outputs`;
  if (!view.baseline) return;
  const tally = countChanged(view.baseline).map(count).join(" of ");
  const elsewhere = data.baselines.filter((baseline) => data.counted.includes(baseline.key) && baseline !== view.baseline);
  part("changed").replaceChildren(element(
    "span", "",
    "The baseline is ", describe(view.baseline), `, all else being equal. In the whole run, ${tally} outputs differ from it.`,
    elsewhere.map((baseline) => [" The count at the top of the page has another baseline, ", describe(baseline), ", which you can choose here."]),
  ));
}

function drawCurrent() {
  drawSheet(view, currentExample(), state.get("open"), (name) => {
    state.set("open", name);
    remember();
  });
}

function draw({ fromTop = false } = {}) {
  showChoices(state);
  drawCounts();
  drawCurrent();
  drawList(view, currentExample(), chooseExample, { fromTop });
}

let remembered;  // this viewer's part of the address, as it last wrote or read it
const addressed = () => `${new URLSearchParams(ownPairs(address.read()))}`;

function remember(how) {
  address.write(prefix, pairsOf(state), how);
  remembered = addressed();
}

function chooseExample(id, how) {
  if (id === state.get("example")) return;
  state.set("example", id);
  drawCurrent();
  remember(how);
}

// The example stays, unless a filter has just ruled it out and left others. Returns whether anything changed.
function choose(key, value, how) {
  if (value === state.get(key)) return false;
  state = withChoice(state, key, value);
  view = viewOf(state);
  const ruledOut = choices.get(key).isFilter && view.found.length && !view.matchesOf(currentExample()).length;
  if (ruledOut) state.set("example", view.found[0].example.id);
  draw({ fromTop: key === "sort" });
  remember(how);
  return true;
}

function show(pairs) {
  state = stateFrom(new Map(pairs));
  view = viewOf(state);
  if (!currentExample()) state.set("example", openingExample(view).id);
  draw();
}

function followAddress() {
  if (addressed() === remembered) return;  // another part of the page has changed it
  const loading = remembered === undefined;
  remembered = addressed();
  show(ownPairs(address.read()));
  if (!remembered) return;
  if (loading) return addEventListener("load", arrive);
  const { top, bottom } = root.getBoundingClientRect();
  if (bottom < 0 || top > innerHeight) root.scrollIntoView();
  revealPanel();
}

// Of several viewers, one with an open output is where a link leads.
function arrive() {
  if (!part("detail") && document.querySelector(".ov-detail")) return;
  root.scrollIntoView();
  revealPanel();
}

// Left to the browser, a link to this viewer would drop the page's other choices, do nothing the second
// time, and lead a notebook's frame away from the report.
document.addEventListener("click", (event) => {
  const link = event.target.closest?.(`a[href^="#${prefix}"]`);
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  show(ownPairs(new URLSearchParams(link.getAttribute("href").slice(1))));
  remember();
  root.scrollIntoView();
  root.focus({ preventScroll: true });
});

makeControls(choose);
address.follow(followAddress);
