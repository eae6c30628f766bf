// Drawing the viewer of generated texts. Only what is in view is drawn.
const part = (name) => root.querySelector(`.ov-${name}`);
const PAGE = 100, MOST_DOTS = 60, MOST_CHOICES = 30, LONG_OPENING = 12;
const count = (n) => n.toLocaleString("en");

// ---- One output

const number = (value) => String(Number(value.toPrecision(3)));
const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/^ +$/, "␣") || "∅";

function sparkline(steps) {
  const shape = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [svg, line, title] = ["svg", "polyline", "title"].map(shape);
  svg.setAttribute("class", "ov-spark");
  svg.setAttribute("viewBox", `0 -0.08 ${Math.max(steps.length - 1, 1)} 1.16`);
  svg.setAttribute("preserveAspectRatio", "none");
  line.setAttribute("points", steps.map(([entropy], i) => `${i},${1 - entropy / highestEntropy}`).join(" "));
  title.append("Entropy along the output");
  svg.append(title, line);
  return svg;
}

function detail(output) {
  const tokens = output.said.tokens.map((token) => data.tokens[token]);
  if (output.eos) tokens.push("EOS");
  const candidates = element("p", "ov-candidates");
  const bar = (kind, share) => {
    const made = element("i", kind);
    made.style.height = `${100 * share}%`;
    return made;
  };
  const steps = tokens.map((token, index) => {
    const step = output.steps?.[index];
    if (!step) return element("span", "ov-step", visible(token));
    const [entropy, eos, ...top] = step;
    const showStep = () => {
      steps.forEach((each, i) => each.setAttribute("aria-current", i === index));
      const likeliest = top.flatMap((t, i) => (i % 2 ? [] : `“${visible(data.tokens[t])}” ${top[i + 1] / 1000}`));
      candidates.textContent =
        `Step ${index + 1}: entropy ${entropy / 1000} nats, EOS probability ${eos / 1000}. Likeliest: ${likeliest.join(", ")}`;
    };
    const bars = element("span", "ov-bars", bar("entropy", entropy / highestEntropy), bar("eos", eos / 1000));
    return Object.assign(button("ov-step", showStep, bars, visible(token)), { onmouseenter: showStep, onfocus: showStep });
  });
  if (output.steps) {
    const entropies = output.steps.map(([entropy]) => entropy);
    steps[entropies.indexOf(Math.max(...entropies))]?.onclick();
  }
  const key = output.steps && element(
    "p", "",
    element("i", "ov-dot entropy"), `entropy, 0 to ${number(highestEntropy / 1000)} nats  `,
    element("i", "ov-dot eos"), "EOS probability, 0 to 1",
  );
  const measures = MEASURES.filter((name) => measured(output, name) !== null);
  return element(
    "div", "ov-detail",
    element("div", "ov-steps", steps), candidates, key,
    element("p", "", measures.map((name) => `${name} ${number(measured(output, name))}`).join(" · ")),
    element("p", "", `Cell ${output.setting.cell}`),
  );
}

function outputBox(specimen, output, input, row) {
  const native = nativeOf(specimen, output);
  const isNative = native === output;
  const flags = [isNative && state.word, ...FLAGS.filter((name) => output.flags[name])].filter(Boolean);
  const value = measured(output, state.measure);
  const notes = element(
    "span", "ov-notes",
    flags.map((name) => element("span", `ov-flag ${name === state.word ? "native" : name}`, name)),
    value !== null && element("span", "", `${state.measure} ${number(value)}`),
    lacksScore(output) && element("span", "ov-flag loop", `${state.measure}: no score`),
    !native && element("span", "", `no ${state.word} output to compare`),
    output.source[0] !== input && element("span", "", `its input: ${output.source[0]}`),
    output.steps && sparkline(output.steps),
  );
  const text = element("span", "ov-text", native ? marked(output.said.text, native.said.text, state.word) : output.said.text);
  const kind = isNative ? "native" : native && !differs(output, native) ? "same" : "";
  const name = `${output.setting.cell}/${labels.get("stage")[output.setting.at.stage]}`;
  const box = button(`ov-output ${kind}`, () => {
    const expand = box.getAttribute("aria-expanded") !== "true";
    for (const each of root.querySelectorAll(".ov-output")) each.setAttribute("aria-expanded", expand && each === box);
    part("detail")?.remove();
    if (expand) row.after(detail(output));
    choose("open", expand ? name : "");
  }, text, notes);
  box.setAttribute("aria-expanded", chosen.get("open") === name);
  if (chosen.get("open") === name) row.opened = output;
  if (state.search) highlight(text, state.search);
  return box;
}

// ---- The page

function paged(parent, items, draw, from = 0, until = from + PAGE) {
  const drawn = items.slice(from, until).flatMap(draw);
  parent.append(...drawn);
  if (items.length > until) {
    const more = button("ov-more", () => {
      more.remove();
      const [next] = paged(parent, items, draw, until);
      (next.querySelector("button") ?? next).focus();
    }, `Show more (${count(items.length - until)} left)`);
    parent.append(more);
  }
  return drawn;
}

const acrossLabels = () => (state.across ? labels.get(state.across) : [""]);
const slots = (row) => (row.wide ? [row.settings[0]] : acrossLabels().map((_, i) => row.settings[i]));

function drawSheet(found, rows) {
  const sheet = part("sheet");
  if (!found) return sheet.replaceChildren(element("p", "ov-gap", "No output matches these filters."));
  const { specimen, outputs } = found;
  const [input, ...values] = outputs[0].source;
  const columns = data.columns.map((name, i) => [name, values[i]]).filter(([, value]) => value !== null);
  const natives = distinct(outputs.map((output) => nativeOf(specimen, output)?.said.text));
  const facts = [
    ["input", input],
    ...columns.filter(([name]) => name === "reference"),
    ...(natives.length === 1 && natives[0] !== undefined ? [[state.word, natives[0]]] : []),
    ["example", [specimen.id, ...columns.filter(([name]) => name !== "reference").map((c) => c.join(": "))].join(" · ")],
  ];
  const headings = [state.knob, ...acrossLabels().map((label) => (state.across ? `${state.across} ${label}` : "output"))];
  sheet.style.setProperty("--columns", acrossLabels().length);
  const long = state.knob.length > 6 || rows.some((row) => row.notes.length || row.label.length > 6);
  sheet.style.setProperty("--label", long ? "150px" : "76px");
  sheet.replaceChildren(
    element("dl", "ov-about", facts.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", value)])),
    element("div", "ov-row ov-head", headings.map((heading) => element("span", "", heading))),
  );
  if (state.search) for (const fact of sheet.querySelectorAll("dd")) highlight(fact, state.search);
  const wanted = (setting) => setting && passes(specimen, specimen.outputs.get(setting));
  paged(sheet, rows.filter((row) => row.settings.some(wanted)), (row) => {
    const label = element("span", "ov-label", row.label, row.notes.map((note) => element("small", "", note)));
    const line = element("div", "ov-row", label);
    for (const setting of slots(row)) {
      const output = specimen.outputs.get(setting);
      const box = !wanted(setting) ? element("span") : output ? outputBox(specimen, output, input, line)
        : element("span", "ov-gap", setting.failed ? "This cell failed." : "No output.");
      box.classList.toggle("ov-wide", row.wide);
      line.append(box);
    }
    return line.opened ? [line, detail(line.opened)] : line;
  });
}

// A specimen at a glance: a dot for each setting in view, or counts where they are too many.
function strips(specimen, rows) {
  const of = (setting) => status(specimen, specimen.outputs.get(setting));
  if (rows.length * acrossLabels().length > MOST_DOTS) {
    const all = rows.flatMap((row) => row.settings).map(of);
    return distinct(all).map((name) => element("span", "", `${all.filter((s) => s === name).length} ${name}`));
  }
  return acrossLabels().map((_, column) => element("span", "ov-strip", rows.map((row) => {
    const name = of(row.settings[row.wide ? 0 : column]);
    return Object.assign(element("i", `ov-dot ${name}`), { title: `${state.knob} ${row.label}: ${name}` });
  })));
}

// An instruction that opens every input would fill the list's one line, so it is left out there.
const inputs = distinct(data.sources.map(([input]) => input ?? "")).sort();
const firstDifference = inputs[0].split("").findIndex((letter, i) => letter !== inputs.at(-1)[i]);
const opening = inputs[0].slice(0, Math.max(firstDifference, 0)).replace(/\S*$/, "");
const caption = (input) => (opening.length > LONG_OPENING ? `… ${input.slice(opening.length)}` : input);

function drawList(found, current, rows) {
  const list = part("list");
  const mark = (item) => {
    for (const other of list.querySelectorAll(".ov-specimen")) {
      other.setAttribute("aria-current", other === item);
      other.tabIndex = other === item ? 0 : -1;
    }
  };
  list.replaceChildren();
  const items = paged(list, found, (each) => {
    const input = element("span", "ov-input", caption(each.outputs[0].source[0] ?? "") || each.specimen.id);
    if (state.search) highlight(input, state.search);
    const mean = (state.sort !== SORTS[0] || isScore(state.measure)) && meanOf(each.outputs);
    const score = mean !== false && element("span", "ov-score", mean === null ? "no score" : number(mean));
    const item = button("ov-specimen", () => {
      choose("example", each.specimen.id);
      mark(item);
      drawSheet(each, rows);
    }, input, element("span", "ov-strips", strips(each.specimen, rows), score));
    return Object.assign(item, { tabIndex: -1 });
  }, 0, PAGE * (1 + Math.floor(Math.max(found.indexOf(current), 0) / PAGE)));
  const item = items[found.indexOf(current)];
  mark(item);
  if (item) list.scrollTop = item.offsetTop - list.clientHeight / 3;
}

part("list").onkeydown = (event) => {
  const next = { ArrowDown: event.target.nextElementSibling, ArrowUp: event.target.previousElementSibling }[event.key];
  if (!next) return;
  event.preventDefault();
  next.focus();
  next.click();
};

const nameOf = (baseline) => Object.entries(baseline.at).map(([name, at]) => `${name} ${labels.get(name)[at]}`).join(", ");

function draw() {
  const rows = layOut();
  const inView = rows.flatMap((row) => row.settings);
  const found = sorted(specimens.map((specimen) => {
    const wanted = (o) => o && passes(specimen, o) && state.columns.every(([i, value]) => o.source[i] === value);
    return { specimen, outputs: inView.map((setting) => specimen.outputs.get(setting)).filter(wanted) };
  }).filter((each) => each.outputs.length));
  const wished = chosen.get("example") ?? state.example;
  const current = found.find((each) => each.specimen.id === wished) ?? (state.sort === SORTS[0] ? typical(found.slice(0, PAGE)) : found[0]);
  state.example = current?.specimen.id;
  const shown = found.reduce((sum, each) => sum + each.outputs.length, 0);
  part("count").textContent =
    `${count(found.length)} of ${count(specimens.length)} examples, ${count(shown)} of ${count(data.outputs.length)} outputs`;
  const tally = (baseline) => countChanged(baseline).map(count).join(" of ");
  const elsewhere = data.baselines.filter((each) => data.counted.includes(each.key) && each !== state.baseline);
  part("changed").textContent = !state.baseline ? "" : [
    `The baseline is ${nameOf(state.baseline)}, all else being equal. In the whole run, ${tally(state.baseline)} outputs differ from it.`,
    ...elsewhere.map((each) => `The count at the top of the page has another baseline, ${nameOf(each)}, which you can choose here.`),
  ].join(" ");
  drawList(found, current, rows);
  drawSheet(current, rows);
}

// ---- The controls. They are made from the state, and the browser may not fill them in itself.

function change(key, value) {
  // What the reader sees stays, though the defaults may depend on what changes.
  if (state.example !== undefined && !chosen.has("example")) chosen.set("example", state.example);
  if (key === "sort") {  // but a new order is read from its top
    chosen.delete("example");
    state.example = undefined;
  }
  if (key === "down") {
    if (!chosen.has("across")) chosen.set("across", state.across);
    for (const [name, at] of state.fixed)
      if (name !== state.knob && name !== state.across && at === ALL) chosen.set(`at.${name}`, "*");
  }
  choose(key, value);
  settle();
  draw();
}

// `options` are [value, label] pairs.
function menu(title, key, options, current) {
  const select = element("select", "", options.map(([, label]) => element("option", "", label)));
  select.setAttribute("aria-label", title);
  select.setAttribute("autocomplete", "off");
  select.selectedIndex = options.findIndex(([value]) => value === current);
  select.onchange = () => {
    change(key, options[select.selectedIndex][0]);
    if (key !== "down" && key !== "across") return;
    drawAxes();
    part("axes").querySelectorAll("select")[key === "down" ? 0 : 1].focus();
  };
  return element("label", "", title, select);
}

const named = (names) => names.map((name) => [name, name]);

function drawAxes() {
  const others = axes.filter((name) => name !== state.knob && name !== state.across);
  part("axes").replaceChildren(
    ...(axes.length < 2 ? [] : [
      menu("Read down", "down", named(axes), state.knob),
      menu("Side by side", "across", [["", "nothing"], ...named(axes.filter(fitsAcross))], state.across),
      ...others.map((name) => (
        menu(name, `at.${name}`, [["*", ALL], ...named(labels.get(name))], labels.get(name)[state.fixed.get(name)] ?? "*")
      )),
    ]),
    ...(state.baseline ? [menu("Baseline", "baseline", data.baselines.map((each) => [each.key, nameOf(each)]), state.baseline.key)] : []),
  );
}

function drawFilters() {
  const byColumn = data.columns.flatMap((name, i) => {
    const values = distinct(data.sources.map((source) => source[i + 1])).filter(Boolean);
    const groups = values.length > 1 && values.length <= MOST_CHOICES && name !== "reference";
    if (!groups || (values.length === specimens.length && name !== "category")) return [];
    return menu(name, `with.${name}`, [["", ALL], ...named(values)], among(`with.${name}`, values) ?? "");
  });
  const search = Object.assign(element("input"), { type: "search", size: 12, autocomplete: "off", value: chosen.get("find") ?? "" });
  search.oninput = () => change("find", search.value);
  const bound = (title, key) => {
    const field = Object.assign(element("input", "ov-bound"), { type: "number", step: "any", autocomplete: "off", value: chosen.get(key) ?? "" });
    field.oninput = () => change(key, field.value);
    return element("label", "", title, field);
  };
  const byMeasure = !MEASURES.length ? [] : [
    menu("Measure", "measure", named(MEASURES), state.measure),
    bound("At least", "least"),
    bound("At most", "most"),
    menu("Sort", "sort", named(SORTS), state.sort),
  ];
  part("filters").replaceChildren(
    ...byColumn,
    menu("Show", "show", named(SHOWS), state.show),
    ...byMeasure,
    element("label", "", "Find", search),
  );
}

function start() {
  readAddress();
  state.example = undefined;
  settle();
  drawAxes();
  drawFilters();
  draw();
  if (chosen.size) root.scrollIntoView();
}

addEventListener("hashchange", start);
start();
