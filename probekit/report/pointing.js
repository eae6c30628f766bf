// Showing the rows of the marks under the pointer, or of the one that the arrow keys have reached.
// A figure's `data-said` has its rows, and a mark's `data-rows` their numbers.
const ROWS_A_COLUMN = 30;
const NEAR = [[0, 0], [3, 0], [-3, 0], [0, 3], [0, -3], [6, 0], [-6, 0], [0, 6], [0, -6]];

function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const tooltip = element("div", [], { id: "tooltip", role: "status" });
const cursor = element("div", [], { id: "cursor", hidden: true });
document.body.append(tooltip, cursor);

const rowsByFigure = new Map();
function rowsOf(figure) {
  if (!rowsByFigure.has(figure)) {
    const { names, rows } = JSON.parse(figure.dataset.said);
    rowsByFigure.set(figure, rows.map(([kind, values, ...parts]) => ({ names: names[kind], values, parts })));
  }
  return rowsByFigure.get(figure);
}

function rowsAt(figure, marks) {
  const numbers = new Set(marks.flatMap((mark) => mark.dataset.rows.split(" ")));
  return [...numbers].map((number) => rowsOf(figure)[number]);
}

function tableOf(rows, columns) {
  const line = (tag, texts) => element("tr", columns.map((column) => element(tag, [texts[column]])));
  return element("table", [element("thead", [line("th", rows[0].names)]), element("tbody", rows.map((row) => line("td", row.values)))]);
}

// Rows of one kind: what they share is said once, and the rest is a table.
function described(rows) {
  const [{ names, values }] = rows;
  const filled = [...names.keys()].filter((column) => rows.some((row) => row.values[column]));
  const differs = (column) => new Set(rows.map((row) => row.values[column])).size > 1;
  const shared = filled.filter((column) => !differs(column));
  const tables = [];
  for (let start = 0; rows.length > 1 && start < rows.length; start += ROWS_A_COLUMN) {
    tables.push(tableOf(rows.slice(start, start + ROWS_A_COLUMN), filled.filter(differs)));
  }
  const pairs = shared.flatMap((column) => [element("dt", [names[column]]), element("dd", [values[column]])]);
  return element("div", [element("dl", pairs), element("div", tables, { className: "tables" })]);
}

// A strip stands for the upright line at its x.
function outline(mark) {
  const box = mark.getBoundingClientRect();
  if (!mark.dataset.x) return box;
  const { x } = new DOMPoint(mark.dataset.x, 0).matrixTransform(mark.getScreenCTM());
  return new DOMRect(x, box.y, 0, box.height);
}

function hide() {
  tooltip.replaceChildren();
  cursor.hidden = true;
}

function show(figure, marks, { x, y }) {
  if (!marks.length) return hide();
  const kinds = new Map();
  for (const row of rowsAt(figure, marks)) kinds.set(row.names, [...(kinds.get(row.names) ?? []), row]);
  tooltip.replaceChildren(...[...kinds.values()].map(described));
  const { clientWidth, clientHeight } = document.documentElement;
  const placed = (at, size, room) => Math.max(4, at + 14 + size < room ? at + 14 : at - 14 - size);
  tooltip.style.left = `${placed(x, tooltip.offsetWidth, clientWidth)}px`;
  tooltip.style.top = `${placed(y, tooltip.offsetHeight, clientHeight)}px`;
  const box = outline(marks[0]);
  for (const side of ["left", "top", "width", "height"]) cursor.style[side] = `${box[side]}px`;
  cursor.hidden = marks[0].getAttribute("aria-roledescription") === "line mark";
}

// All the marks at the pointer, covered ones too. A thin one may be missed by a few pixels.
function marksAt({ x, y }) {
  const at = ([right, down]) => document.elementsFromPoint(x + right, y + down).filter((found) => found.matches("[data-rows]:not(.faded)"));
  const dashed = [...document.querySelectorAll("figure:hover [data-rows][stroke-dasharray]")];
  for (const line of dashed) line.classList.add("undashed"); // or the gaps would miss it
  const found = NEAR.map(at);
  for (const line of dashed) line.classList.remove("undashed");
  const strip = found[0].filter((mark) => mark.dataset.x).slice(0, 1);
  const nearest = found.map((marks) => marks.filter((mark) => !mark.dataset.x)).find((marks) => marks.length);
  return [...strip, ...(nearest ?? [])];
}

// Marks of the same rows, such as a tile and its label, are one step.
function steps(figure) {
  const byRows = new Map();
  for (const mark of figure.querySelectorAll("[data-rows]:not(.faded)")) {
    if (!byRows.has(mark.dataset.rows)) byRows.set(mark.dataset.rows, mark);
  }
  return [...byRows.values()];
}

function listen(figure) {
  let at = -1;
  const showStep = (mark) => {
    const box = outline(mark);
    show(figure, [mark], { x: box.right, y: box.top + box.height / 2 });
  };
  const pointed = (event) => show(figure, marksAt(event), event);
  figure.addEventListener("pointermove", pointed);
  figure.addEventListener("pointerdown", pointed);
  figure.addEventListener("pointerleave", (event) => event.pointerType === "touch" || hide());
  figure.addEventListener("blur", hide);
  figure.addEventListener("keydown", (event) => {
    if (event.key === "Escape") return hide();
    const marks = steps(figure);
    const leap = Math.ceil(marks.length / 10);
    const moves = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1, PageDown: leap, PageUp: -leap, Home: -Infinity, End: Infinity };
    if (!(event.key in moves) || !marks.length || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    at = Math.max(0, Math.min(marks.length - 1, at + moves[event.key]));
    marks[at].scrollIntoView({ block: "nearest", inline: "nearest" });
    showStep(marks[at]);
  });
}

for (const figure of document.querySelectorAll("figure[data-said]")) listen(figure);
addEventListener("wheel", hide, { passive: true });
