// Long lists are drawn a page at a time, starting with the page that holds the item at `around`.
function appendPaged(parent, items, draw, around, size = PAGE) {
  const page = (index) => items.slice(index * size, (index + 1) * size).flatMap(draw);
  function onward(index, step) {
    const left = step > 0 ? items.length - index * size : (index + 1) * size;
    if (left <= 0) return [];
    const more = button("ov-more", () => {
      const drawn = page(index), next = step > 0 ? drawn[0] : drawn.at(-1);
      more.replaceWith(...(step > 0 ? [...drawn, ...onward(index + 1, 1)] : [...onward(index - 1, -1), ...drawn]));
      (next.querySelector("button") ?? next).focus();
    }, `Show ${step > 0 ? "more" : "earlier"} (${count(left)} left)`);
    return [more];
  }
  const first = Math.floor(Math.max(around, 0) / size);
  parent.append(...onward(first - 1, -1), ...page(first), ...onward(first + 1, 1));
}

// Of several buttons only the current one is a stop for Tab. The arrow keys reach the others.
function makeCurrent(buttons, current) {
  for (const other of buttons) {
    other.setAttribute("aria-current", other === current);
    other.tabIndex = other === (current ?? buttons[0]) ? 0 : -1;
  }
}

function moveByKey(event, buttons, before, after) {
  const index = buttons.indexOf(event.target);
  const next = buttons[{ [before]: index - 1, [after]: index + 1, Home: 0, End: buttons.length - 1 }[event.key]];
  if (!next || event.altKey || event.metaKey) return null;  // with those, an arrow means Back or Forward
  event.preventDefault();
  next.focus();
  return next;
}
