// The viewer of generated texts; outputs.py makes its data. A "setting" is one cell in one stage,
// and its `at` gives the index of its value on each axis, or null on an axis that its arm lacks.
(() => {
  "use strict";
  const root = document.currentScript.parentElement;
  const data = JSON.parse(root.querySelector('script[type="application/json"]').textContent);
  const part = (name) => root.querySelector(`.ov-${name}`);
  const ALL = "all", PAGE = 100, MOST_COLUMNS = 4, MOST_DOTS = 60, MOST_CHOICES = 30;
  const LOOP = 0.25, LONG_OPENING = 12;
  const FLAGS = ["empty", "loop", "unfinished"];

  // Strings become text nodes, so nothing in the data is ever parsed as markup.
  function element(tag, className, ...children) {
    const made = document.createElement(tag);
    if (className) made.className = className;
    made.append(...children.flat().filter((child) => child || child === 0));
    return made;
  }

  function button(className, onclick, ...children) {
    return Object.assign(element("button", className, ...children), { type: "button", onclick });
  }

  // ---- The data

  function loopShare(ids) {
    const grams = ids.slice(2).map((id, i) => `${ids[i]} ${ids[i + 1]} ${id}`);
    return grams.length ? 1 - new Set(grams).size / grams.length : 0;
  }

  const { settings } = data;
  const labels = new Map(data.axes.map((axis) => [axis.name, axis.labels]));
  const distinct = (values) => [...new Set(values)];
  const axes = [...labels.keys()].filter((name) => distinct(settings.map((s) => s.at[name])).length > 1);
  const texts = data.texts.map(([text, ids, tokens]) => ({ text, tokens, loops: loopShare(ids) >= LOOP }));
  const specimens = data.examples.map((id) => ({ id, outputs: new Map() }));
  let highestEntropy = 1000;
  for (const [setting, example, source, text, eos, measures, steps] of data.outputs) {
    const said = texts[text];
    const flags = { empty: !said.tokens.length, loop: said.loops, unfinished: !eos };
    const output = { setting: settings[setting], source: data.sources[source], said, eos, measures, steps, flags };
    specimens[example].outputs.set(output.setting, output);
    for (const [entropy] of steps ?? []) highestEntropy = Math.max(highestEntropy, entropy);
  }
  const hasNative = Object.keys(data.native).length > 0;
  const nativeWord = hasNative ? "native" : "baseline";

  // ---- What the reader has chosen

  const state = { fixed: new Map(), columns: new Map(), show: ALL, search: "", specimen: null };
  state.measure = ["char_f2", ...data.measures].find((name) => data.measures.includes(name)) ?? "";

  const fitsAcross = (name) => name !== state.knob && labels.get(name).length <= MOST_COLUMNS;

  function turnTo(knob) {
    state.knob = knob;
    state.across = axes.find((name) => name in data.native && name !== "arm" && fitsAcross(name)) ?? "";
    const turning = settings.filter((s) => s.at[knob] !== null);
    const reach = (some) => distinct(some.map((s) => s.at[knob])).length;
    for (const name of axes) {
      // An axis starts at one value, unless that would hide a part of the knob.
      const first = turning.find((s) => s.at[name] !== null)?.at[name];
      const whole = (value) => reach(turning.filter((s) => s.at[name] === value)) === reach(turning);
      state.fixed.set(name, [data.native[name], first].find(whole) ?? ALL);
    }
    findNatives();
  }

  // A setting's native one has the native values, and its own on every other axis that both have.
  // Without native values, the knob's first value stands in.
  function findNatives() {
    const native = hasNative ? data.native : { [state.knob]: 0 };
    const pool = settings.filter((s) => Object.entries(native).every(([name, value]) => s.at[name] === value));
    const held = axes.filter((name) => !(name in native) && name !== "arm");
    for (const setting of settings) {
      const agrees = (s) => held.every((n) => s.at[n] === setting.at[n] || s.at[n] === null || setting.at[n] === null);
      const fits = pool.filter(agrees);
      const own = fits.filter((s) => s.at.arm === setting.at.arm);
      const best = own.length ? own : fits;
      setting.native = best.length === 1 ? best[0] : null;
    }
  }

  const nativeOf = (specimen, output) => specimen.outputs.get(output.setting.native);

  function status(specimen, output) {
    if (!output) return "missing";
    const native = nativeOf(specimen, output);
    // Many models never stop by themselves. That stands out only where the native output does stop.
    const flag = FLAGS.find((name) => output.flags[name] && (name !== "unfinished" || native?.eos));
    return flag ?? (!native ? "unpaired" : differs(output, native) ? "changed" : "same");
  }

  const differs = (output, native) => output.said !== native.said || output.eos !== native.eos;

  function passes(specimen, output) {
    if (!output) return state.show === ALL && !state.search;
    const native = nativeOf(specimen, output);
    const shown = { [ALL]: true, changed: native && differs(output, native), ...output.flags }[state.show];
    const has = (text) => text?.toLowerCase().includes(state.search);
    return shown && (!state.search || [output.said.text, output.source[0], specimen.id].some(has));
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

  // ---- Changes against the native output

  const SPACELESS = "\\p{sc=Han}\\p{sc=Hiragana}\\p{sc=Katakana}\\p{sc=Thai}";
  const WORD = new RegExp(`\\s*(?:(?:(?![${SPACELESS}])[\\p{L}\\p{N}\\p{M}])+|\\S)|\\s+`, "gu");

  // The words of `text`, with those outside a longest common subsequence with `native` marked.
  function marked(text, native) {
    const [ours, theirs] = [text, native].map((each) => each.match(WORD) ?? []);
    const common = Array.from({ length: ours.length + 1 }, () => new Uint16Array(theirs.length + 1));
    for (let i = ours.length - 1; i >= 0; i--)
      for (let j = theirs.length - 1; j >= 0; j--)
        common[i][j] = ours[i] === theirs[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    const nodes = [];
    let added = "", gone = "";
    const flush = () => {
      const mark = added ? element("ins", "", added) : gone && element("del");
      if (gone) mark.title = `${nativeWord}: ${gone}`;
      if (mark) nodes.push(mark);
      added = gone = "";
    };
    for (let i = 0, j = 0; i < ours.length || j < theirs.length; ) {
      if (ours[i] === theirs[j]) {
        flush();
        nodes.push(ours[i++]);
        j++;
      } else if (j === theirs.length || (i < ours.length && common[i + 1][j] >= common[i][j + 1])) added += ours[i++];
      else gone += theirs[j++];
    }
    flush();
    return nodes;
  }

  // ---- One output

  const number = (value) => String(Number(value.toPrecision(3)));
  const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/^ +$/, "␣") || "∅";
  const measured = (output, name) => output.measures[data.measures.indexOf(name)] ?? null;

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
      const choose = () => {
        steps.forEach((each, i) => each.setAttribute("aria-current", i === index));
        const likeliest = top.flatMap((t, i) => (i % 2 ? [] : `“${visible(data.tokens[t])}” ${top[i + 1] / 1000}`));
        candidates.textContent =
          `Step ${index + 1}: entropy ${entropy / 1000} nats, EOS probability ${eos / 1000}. Likeliest: ${likeliest.join(", ")}`;
      };
      const bars = element("span", "ov-bars", bar("entropy", entropy / highestEntropy), bar("eos", eos / 1000));
      return Object.assign(button("ov-step", choose, bars, visible(token)), { onmouseenter: choose, onfocus: choose });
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
    const measures = data.measures.filter((name) => measured(output, name) !== null);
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
    const flags = [isNative && nativeWord, ...FLAGS.filter((name) => output.flags[name])].filter(Boolean);
    const value = measured(output, state.measure);
    const notes = element(
      "span", "ov-notes",
      flags.map((name) => element("span", `ov-flag ${name === nativeWord ? "native" : name}`, name)),
      value !== null && element("span", "", `${state.measure} ${number(value)}`),
      !native && element("span", "", `no ${nativeWord} output to compare`),
      output.source[0] !== input && element("span", "", `its input: ${output.source[0]}`),
      output.steps && sparkline(output.steps),
    );
    const text = element("span", "ov-text", native ? marked(output.said.text, native.said.text) : output.said.text);
    const kind = isNative ? "native" : native && !differs(output, native) ? "same" : "";
    const box = button(`ov-output ${kind}`, () => {
      const expand = box.getAttribute("aria-expanded") !== "true";
      for (const each of row.querySelectorAll(".ov-output")) each.setAttribute("aria-expanded", expand && each === box);
      if (row.nextElementSibling?.matches(".ov-detail")) row.nextElementSibling.remove();
      if (expand) row.after(detail(output));
    }, text, notes);
    box.setAttribute("aria-expanded", false);
    return box;
  }

  // ---- The page

  function paged(parent, items, draw, from = 0) {
    parent.append(...items.slice(from, from + PAGE).map(draw));
    const left = items.length - from - PAGE;
    if (left <= 0) return;
    const more = button("ov-more", () => {
      more.remove();
      paged(parent, items, draw, from + PAGE);
    }, `Show more (${left.toLocaleString("en")} left)`);
    parent.append(more);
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
      ...(natives.length === 1 && natives[0] !== undefined ? [[nativeWord, natives[0]]] : []),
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
      return line;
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
  const inputs = distinct(data.sources.map(([input]) => input)).sort();
  const firstDifference = inputs[0].split("").findIndex((letter, i) => letter !== inputs.at(-1)[i]);
  const opening = inputs[0].slice(0, Math.max(firstDifference, 0)).replace(/\S*$/, "");
  const caption = (input) => (opening.length > LONG_OPENING ? `… ${input.slice(opening.length)}` : input);

  function draw() {
    const rows = layOut();
    const inView = rows.flatMap((row) => row.settings);
    const chosen = [...state.columns].filter(([, value]) => value !== null);
    const found = specimens.map((specimen) => {
      const wanted = (o) => o && passes(specimen, o) && chosen.every(([i, value]) => o.source[i] === value);
      return { specimen, outputs: inView.map((setting) => specimen.outputs.get(setting)).filter(wanted) };
    }).filter((each) => each.outputs.length);
    const eventful = ({ specimen, outputs }) => outputs.some((output) => status(specimen, output) !== "same");
    const current = found.find((each) => each.specimen === state.specimen) ?? found.slice(0, PAGE).find(eventful) ?? found[0];
    state.specimen = current?.specimen;
    const count = (n) => n.toLocaleString("en");
    const shown = found.reduce((sum, each) => sum + each.outputs.length, 0);
    part("count").textContent =
      `${count(found.length)} of ${count(specimens.length)} examples, ${count(shown)} of ${count(data.outputs.length)} outputs`;
    part("list").replaceChildren();
    paged(part("list"), found, (each) => {
      const item = button("ov-specimen", () => {
        state.specimen = each.specimen;
        for (const other of part("list").children) other.setAttribute("aria-current", other === item);
        drawSheet(each, rows);
      }, element("span", "ov-input", caption(each.outputs[0].source[0]) || each.specimen.id), element("span", "ov-strips", strips(each.specimen, rows)));
      item.setAttribute("aria-current", each === current);
      return item;
    });
    drawSheet(current, rows);
  }

  // `options` are [value, label] pairs.
  function menu(title, options, current, choose) {
    const select = element("select", "", options.map(([, label]) => element("option", "", label)));
    select.setAttribute("aria-label", title);
    select.selectedIndex = options.findIndex(([value]) => value === current);
    select.onchange = () => {
      choose(options[select.selectedIndex][0]);
      draw();
    };
    return element("label", "", title, select);
  }

  const named = (names) => names.map((name) => [name, name]);

  function drawAxes() {
    const redraw = (index) => {
      drawAxes();
      part("axes").querySelectorAll("select")[index].focus();
    };
    const others = axes.filter((name) => name !== state.knob && name !== state.across);
    part("axes").replaceChildren(...(axes.length < 2 ? [] : [
      menu("Read down", named(axes), state.knob, (name) => { turnTo(name); redraw(0); }),
      menu("Side by side", [["", "nothing"], ...named(axes.filter(fitsAcross))], state.across, (name) => { state.across = name; redraw(1); }),
      ...others.map((name) => {
        const options = [[ALL, ALL], ...labels.get(name).map((label, i) => [i, label])];
        return menu(name, options, state.fixed.get(name), (value) => state.fixed.set(name, value));
      }),
    ]));
  }

  function drawFilters() {
    const byColumn = data.columns.flatMap((name, i) => {
      const values = distinct(data.sources.map((source) => source[i + 1])).filter((value) => value !== null);
      const groups = values.length > 1 && values.length <= MOST_CHOICES && name !== "reference";
      if (!groups || (values.length === specimens.length && name !== "category")) return [];
      return menu(name, [[null, ALL], ...named(values)], null, (value) => state.columns.set(i + 1, value));
    });
    const search = Object.assign(element("input"), { type: "search", size: 12 });
    search.oninput = () => {
      state.search = search.value.toLowerCase();
      draw();
    };
    part("filters").append(
      ...byColumn,
      menu("Show", named([ALL, "changed", ...FLAGS]), ALL, (value) => (state.show = value)),
      data.measures.length ? menu("Measure", named(data.measures), state.measure, (name) => (state.measure = name)) : "",
      element("label", "", "Find", search),
    );
  }

  turnTo(axes.includes(data.knob) ? data.knob : axes[0] ?? "arm");
  drawAxes();
  drawFilters();
  draw();
})();
