// Which of several charts is shown, and which part of a graph is marked. The address keeps both.
const unique = (values) => [...new Set(values)];
const partsOf = (figure) => unique(rowsOf(figure).flatMap((row) => row.parts));

// The other marks of rows fade, and the part's rows are listed.
function markPart(figure, part, list) {
  const joins = (row) => row.parts.length > 1;
  for (const mark of figure.querySelectorAll("[data-rows]")) {
    const [row] = rowsAt(figure, [mark]);
    mark.classList.toggle("faded", Boolean(part) && joins(row) && !row.parts.includes(part));
  }
  const rows = rowsOf(figure).filter((row) => joins(row) && row.parts.includes(part));
  list.replaceChildren(part && !rows.length ? `${part} is not in this chart.` : "");
  if (!rows.length) return;
  list.append(Object.assign(tableOf(rows, [...rows[0].names.keys()]), { className: "data", ariaLabel: part }));
}

function offerChoices(section) {
  const figures = [...section.querySelectorAll("figure")];
  const radios = [...section.querySelectorAll(".pk-choice > input")];
  const prefix = `${radios[0]?.name ?? figures[0].id}.`;
  const parts = unique(figures.filter((figure) => "hasParts" in figure.dataset).flatMap(partsOf));
  parts.sort((left, right) => left.localeCompare(right, "en", { numeric: true }));
  const select = element("select", [new Option("none", ""), ...parts.map((part) => new Option(part, part))]);
  const list = element("div", [], { className: "scroll", ariaLive: "polite" });
  if (parts.length) {
    section.querySelector(".pk-choice, figure").before(element("label", ["Part ", select], { className: "parts" }));
    section.querySelector(".pk-choice, figure").after(list);
  }

  const draw = () => parts.length && markPart(shownFigure(section), select.value, list);
  const remember = () => {
    const shown = radios.filter((radio) => radio.checked && !radio.defaultChecked).map((radio) => ["shown", radio.value]);
    address.write(prefix, select.value ? [...shown, ["part", select.value]] : shown);
    draw();
  };
  for (const control of [...radios, select]) control.onchange = remember;
  for (const figure of parts.length ? figures : []) {
    figure.onclick = (event) => {
      const node = rowsAt(figure, marksAt(event)).find((row) => row.parts.length === 1);
      select.value = node && node.parts[0] !== select.value ? node.parts[0] : "";
      remember();
    };
  }
  address.follow(() => {
    const [shown, part] = ["shown", "part"].map((key) => address.read().get(prefix + key));
    const radio = radios.find((one) => one.value === shown) ?? radios.find((one) => one.defaultChecked);
    if (radio) radio.checked = true;
    select.value = parts.includes(part) ? part : "";
    draw();
  });
}

for (const section of document.querySelectorAll("section.is-chart, section.is-charts")) offerChoices(section);
