// The reader's choices live in the page's address, so that reloading, Back and a sent link keep them.
const address = {
  read: () => new URLSearchParams(location.hash.slice(1)),
  // Replaces the keys that start with `prefix` by `pairs`.
  write(prefix, pairs) {
    const kept = [...this.read()].filter(([key]) => !key.startsWith(prefix));
    const all = new URLSearchParams([...kept, ...pairs.map(([key, value]) => [prefix + key, value])]);
    try {
      history.replaceState(null, "", `#${all}`);
    } catch {} // a notebook's frame has no address of its own
  },
};
