// The reader's choices live in the page's address, so that reloading, Back and a sent link keep them.
// A notebook's frame has no address of its own. There the document holds them, for all of its scripts.
const address = {
  framed: location.protocol === "about:",
  read: () => new URLSearchParams(address.framed ? document.documentElement.dataset.address : location.hash.slice(1)),

  // Replaces the keys that start with `prefix` by `pairs`, as one step for Back. With `amend` it corrects the
  // last step instead, as for the second letter of a word.
  write(prefix, pairs, { amend = false } = {}) {
    const before = address.read();
    const kept = [...before].filter(([key]) => !key.startsWith(prefix));
    const after = new URLSearchParams([...kept, ...pairs.map(([key, value]) => [prefix + key, value])]);
    before.sort();
    after.sort();
    if (`${after}` === `${before}`) return;
    if (address.framed) document.documentElement.dataset.address = after;
    else if (amend) history.replaceState(null, "", `#${after}`);
    else history.pushState(null, "", `#${after}`);
  },

  // Calls `callback` now, and whenever Back, Forward, a link or typing changes the address. `write` does not call it.
  follow(callback) {
    addEventListener("hashchange", () => callback());
    callback();
  },
};
