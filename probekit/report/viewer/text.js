// The viewer's texts: as elements, with their changes marked, and with what was searched for marked.

// A mark that overrides the direction of writing is spelt out, so that it reverses nothing.
const spelt = (text) => text.replace(/[\u202a-\u202e\u2066-\u2069]/g, (mark) => `\\u${mark.charCodeAt(0).toString(16)}`);

// Strings become text nodes, so nothing in the data is ever parsed as markup.
function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children.flat(Infinity)) if (child) made.append(typeof child === "string" ? spelt(child) : child);
  return made;
}

function withAttributes(made, attributes) {
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, spelt(`${value}`));
  return made;
}

function button(className, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { type: "button", onclick });
}

// A name in Hebrew or Arabic would otherwise trade places with the number beside it.
const isolated = (text) => element("bdi", "", text);
const named = (name, value) => [isolated(name), " ", isolated(value)];
const joined = (parts, between) => parts.map((part, index) => (index ? [between, part] : part));
const count = (n) => n.toLocaleString("en");
const number = (value) => String(Number.isInteger(value) ? value : Number(value.toPrecision(3)));

const SPACELESS = "\\p{sc=Han}\\p{sc=Hiragana}\\p{sc=Katakana}\\p{sc=Thai}";
const WORD = new RegExp(`\\s*(?:(?:(?![${SPACELESS}])[\\p{L}\\p{N}\\p{M}])+|\\S)|\\s+`, "gu");

// The words of `text`, with those outside a longest common subsequence with `native` marked.
function marked(text, native, nativeWord) {
  const [ours, theirs] = [text, native].map((each) => each.match(WORD) ?? []);
  const common = Array.from({ length: ours.length + 1 }, () => new Uint16Array(theirs.length + 1));
  for (let i = ours.length - 1; i >= 0; i--)
    for (let j = theirs.length - 1; j >= 0; j--)
      common[i][j] = ours[i] === theirs[j] ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
  const nodes = [];
  let added = "", gone = "";
  const flush = () => {
    const mark = added ? element("ins", "", added) : gone && element("del");
    if (gone) mark.title = spelt(`${nativeWord}: ${gone}`);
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

// Spaces around the words do not count, and any run of white space matches any other.
function searchFor(typed) {
  const words = typed.split(/\s+/).filter(Boolean).map((word) => word.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&"));
  return words.length ? new RegExp(words.join("\\s+"), "giu") : null;
}

// A match may run over several of the element's text nodes.
function highlighted(parent, pattern) {
  if (!pattern) return parent;
  const matches = [...parent.textContent.matchAll(pattern)].map((found) => [found.index, found.index + found[0].length]);
  const walker = document.createTreeWalker(parent, NodeFilter.SHOW_TEXT), nodes = [];
  for (let start = 0; walker.nextNode(); start += walker.currentNode.length) nodes.push([walker.currentNode, start]);
  for (const [node, start] of nodes)
    for (const [from, to] of matches.toReversed()) {
      if (to <= start || from >= start + node.length) continue;
      const range = new Range();
      range.setStart(node, Math.max(from - start, 0));
      range.setEnd(node, Math.min(to - start, node.length));
      range.surroundContents(element("mark"));
    }
  return parent;
}
