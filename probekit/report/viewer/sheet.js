// The sheet: one example's outputs, as a table. No output is shown without the one that it is compared with.
const MOST_BOXES = 400;
const withRole = (role, made) => withAttributes(made, { role });
const describe = (baseline) => joined(valuesOf(baseline.at).map((pair) => named(...pair)), ", ");
const textOf = (className, content, search) => highlighted(withAttributes(element("span", className, content), { dir: "auto" }), search);

function aboutOf(view, example, source, matches) {
  const columns = [...source.columns].filter(([name, value]) => value !== null && name !== "reference");
  const natives = distinct(matches.map((output) => nativeOf(output, view.baseline)?.said.text));
  const id = highlighted(isolated(example.id), view.search);
  const facts = [
    ["input", source.input, view.search],
    ["reference", source.columns.get("reference"), view.search],
    [view.word, natives.length === 1 && natives[0]],
  ].filter(([, text]) => text).map(([name, text, search]) => [name, textOf("", text, search)]);
  facts.push(["example", joined([id, ...columns.map(([name, value]) => [isolated(name), ": ", isolated(value)])], " · ")]);
  return element("dl", "ov-about", facts.map(([name, value]) => [element("dt", "", name), element("dd", "", value)]));
}

function outputBox(view, output, input) {
  const native = nativeOf(output, view.baseline), value = measured(output, view.measure);
  const notes = element(
    "span", "ov-notes",
    native === output && element("span", "ov-flag native", view.word),
    FLAGS.filter((name) => output.flags[name]).map((name) => element("span", `ov-flag ${name}`, name)),
    value !== null && element("span", "", named(view.measure, number(value))),
    lacksScore(output, view.measure) && element("span", "ov-flag loop", isolated(view.measure), ": no score"),
    view.baseline && !native && element("span", "", `no ${view.word} output to compare`),
    output.source.input !== input && element("span", "", "its input: ", textOf("", output.source.input, view.search)),
    output.steps && sparkline(output.steps),
  );
  const words = native ? marked(output.said.text, native.said.text, view.word) : output.said.text;
  const kind = native === output ? "native" : native && !differs(output, native) ? "same" : "";
  const box = element("button", `ov-output ${kind}`, textOf("ov-text", words, view.search), notes);
  return withAttributes(box, { type: "button", "aria-expanded": false, "data-setting": output.setting.name });
}

// For an output whose baseline has no place of its own on the sheet.
function comparedWith(view, native) {
  const notes = element(
    "span", "ov-notes",
    element("span", "", "compared with ", describe(view.baseline)),
    native.flags.empty && element("span", "ov-flag empty", "empty"),
  );
  return element("div", "ov-compared", notes, textOf("ov-text", native.said.text));
}

function headOf(view) {
  const headings = view.columns.map((index) => (view.across ? named(view.across, labels.get(view.across)[index]) : "output"));
  const cells = [view.down, ...headings].map((heading) => withRole("columnheader", element("span", "", heading)));
  return withRole("row", element("div", "ov-row ov-head", cells));
}

// `opened` names the setting whose tokens are shown. `onOpen` is told when the reader opens or closes one.
function drawSheet(view, example, opened, onOpen) {
  const matches = view.matchesOf(example), matching = new Set(matches), showsGaps = view.showsGaps(example);
  const outputsOf = (row) => row.settings.map((setting) => example.outputs.get(setting));
  const isShown = (setting) => (example.outputs.has(setting) ? matching.has(example.outputs.get(setting)) : setting && showsGaps);
  const rows = view.rows.filter((row) => row.settings.some(isShown));
  const size = Math.min(PAGE, Math.ceil(MOST_BOXES / view.columns.length));
  const { source } = matches[0] ?? example.outputs.values().next().value;

  function cellOf(setting, output, inRow) {
    if (!setting) return null;
    if (!output) return element("span", "ov-gap", setting.failed ? "This cell failed." : "No output.");
    if (!inRow.includes(output)) return element("span", "ov-left-out", "filtered out");
    const box = outputBox(view, output, source.input), native = nativeOf(output, view.baseline);
    box.onclick = () => {
      opened = opened === setting.name ? "" : setting.name;
      showPanel(opened && box, output);
      revealPanel();
      onOpen(opened);
    };
    const hasPlace = inRow.includes(native) || (matching.has(native) && rows.length <= size);
    return [box, native && !hasPlace && comparedWith(view, native)];
  }

  function lineOf(row) {
    const outputs = outputsOf(row), passed = outputs.filter((output) => matching.has(output));
    const natives = passed.map((output) => nativeOf(output, view.baseline));
    const inRow = outputs.filter((output) => output && (passed.includes(output) || natives.includes(output)));
    const label = element("span", "ov-label", isolated(row.label), row.notes.map((note) => element("small", "", named(...note))));
    const cells = row.settings.map((setting, i) => element("div", row.wide ? "ov-cell ov-wide" : "ov-cell", cellOf(setting, outputs[i], inRow)));
    const line = withRole("row", element("div", "ov-row", withRole("rowheader", label), cells.map((cell) => withRole("cell", cell))));
    const before = rows[rows.indexOf(row) - 1];
    line.classList.toggle("ov-again", Boolean(view.down && before) && `${before.notes}` !== `${row.notes}`);
    const open = inRow.find((output) => output.setting.name === opened);
    if (!open) return line;
    cells[outputs.indexOf(open)].querySelector(".ov-output").setAttribute("aria-expanded", true);
    return [line, panelOf(open)];
  }

  const table = withAttributes(element("div", "ov-table", headOf(view)), { role: "table", "aria-label": `Outputs of example ${example.id}` });
  const long = view.down.length > 6 || rows.some((row) => row.notes.length || row.label.length > 6);
  table.style.setProperty("--columns", view.columns.length);
  table.style.setProperty("--label", long ? "120px" : view.down ? "76px" : "12px");
  const around = rows.findIndex((row) => row.settings.some((setting) => setting?.name === opened));
  appendPaged(table, rows, lineOf, around, size);
  const none = view.found.length ? "No output of this example matches these filters. Those in the list have some." : "No output matches these filters.";
  part("sheet").replaceChildren(aboutOf(view, example, source, matches), rows.length ? table : element("p", "ov-none", none));
}

// Below the row of `box`, or nowhere.
function showPanel(box, output) {
  part("opened")?.remove();
  for (const other of root.querySelectorAll(".ov-output")) other.setAttribute("aria-expanded", other === box);
  if (box) box.closest(".ov-row").after(panelOf(output));
}

// With its output, if there is room for both.
function revealPanel() {
  for (const wanted of [part('output[aria-expanded="true"]'), part("detail")]) wanted?.scrollIntoView({ block: "nearest", inline: "nearest" });
}

part("sheet").onkeydown = (event) => {
  const box = event.key === "Escape" && part('output[aria-expanded="true"]');
  if (!box) return;
  box.focus();
  box.click();
};
