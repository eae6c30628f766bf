// One output's steps: its entropy at a glance, and the panel of its tokens and measures.
const visible = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "⇥").replace(/^ +$/, "␣") || "∅";

function sparkline(steps) {
  const shape = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);
  const [svg, line, title] = ["svg", "polyline", "title"].map(shape);
  line.setAttribute("points", steps.map(([entropy], i) => `${i},${1 - entropy / highestEntropy}`).join(" "));
  title.append("Entropy along the output");
  svg.append(title, line);
  const viewBox = `0 -0.08 ${Math.max(steps.length - 1, 1)} 1.16`;
  return withAttributes(svg, { class: "ov-spark", viewBox, preserveAspectRatio: "none", "aria-hidden": true });
}

function bar(kind, share) {
  const made = element("i", kind);
  made.style.height = `${100 * share}%`;
  return made;
}

// The tokens as buttons, each of which tells its step's alternatives. The least certain one does at first.
function stepsOf(tokens, steps) {
  const candidates = withAttributes(element("p", "ov-candidates"), { "aria-live": "polite" });
  const buttons = steps.slice(0, tokens.length).map(([entropy, eos, ...top], index) => {
    const tell = () => {
      makeCurrent(buttons, buttons[index]);
      const likeliest = top.flatMap((token, i) => (i % 2 ? [] : [["“", isolated(visible(data.tokens[token])), `” ${top[i + 1] / 1000}`]]));
      const opening = `Step ${index + 1}: entropy ${entropy / 1000} nats, EOS probability ${eos / 1000}. Likeliest: `;
      candidates.replaceChildren(element("span", "", opening, joined(likeliest, ", ")));
    };
    const bars = element("span", "ov-bars", bar("entropy", entropy / highestEntropy), bar("eos", eos / 1000));
    return Object.assign(button("ov-step", tell, bars, visible(tokens[index])), { onmouseenter: tell, onfocus: tell });
  });
  const entropies = buttons.map((_, index) => steps[index][0]);
  buttons[entropies.indexOf(Math.max(...entropies))]?.onclick();
  const line = element("div", "ov-steps", buttons, tokens.slice(buttons.length).map(plainToken));
  line.onkeydown = (event) => moveByKey(event, buttons, "ArrowLeft", "ArrowRight");
  const key = element(
    "p", "",
    element("i", "ov-dot entropy"), `entropy, 0 to ${number(highestEntropy / 1000)} nats  `,
    element("i", "ov-dot eos"), "EOS probability, 0 to 1",
  );
  return [line, candidates, key];
}

const plainToken = (token) => element("span", "ov-step", visible(token));

function panelOf(output) {
  const tokens = output.said.tokens.map((token) => data.tokens[token]);
  if (output.eos) tokens.push("EOS");
  const measures = MEASURES.filter((name) => measured(output, name) !== null);
  const panel = element(
    "div", "ov-detail",
    output.steps ? stepsOf(tokens, output.steps) : element("div", "ov-steps", tokens.map(plainToken)),
    element("p", "", joined(measures.map((name) => named(name, number(measured(output, name)))), " · ")),
    element("p", "", "Cell ", isolated(output.setting.cell)),
  );
  withAttributes(panel, { role: "cell", "aria-label": "Tokens and measures" });
  return withAttributes(element("div", "ov-opened", panel), { role: "row" });
}
