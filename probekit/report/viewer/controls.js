// The menus and fields. They are made once, so they keep the focus, and the browser may not fill them in itself.
const controls = new Map();

function menuOf(options, onChoose) {
  const menu = element("select", "", options.map(([, label]) => element("option", "", label)));
  menu.onchange = () => onChoose(options[menu.selectedIndex][0]);
  return menu;
}

// What is typed at one go is one step for Back.
function fieldOf(type, onChoose) {
  const field = withAttributes(element("input"), type === "number" ? { type, step: "any" } : { type });
  let typing = false;
  field.oninput = () => {
    if (onChoose(field.value, { amend: typing })) typing = true;
  };
  field.onblur = () => (typing = false);
  addEventListener("hashchange", field.onblur);
  return field;
}

function makeControls(onChoose) {
  for (const [key, { title, name, panel, options, type }] of choices) {
    if (!panel) continue;
    const choose = (...chosen) => onChoose(key, ...chosen);
    const input = options ? menuOf(options, choose) : fieldOf(type, choose);
    withAttributes(input, { "aria-label": name ?? title, autocomplete: "off" });
    const label = element("label", "", isolated(title), input);
    if (key.startsWith("and.")) part(panel).lastChild.append(label);
    else part(panel).append(element("span", "ov-control", label));
    controls.set(key, { input, label, options });
  }
}

function showChoices(state) {
  for (const [key, { input, label, options }] of controls) {
    const chosen = state.get(key);
    if (options) input.selectedIndex = options.findIndex(([value]) => value === chosen);
    else if (input.value !== chosen) input.value = chosen;
    if (key.startsWith("and.")) label.hidden = !heldAt(state, key.slice("and.".length)).length;
  }
}
