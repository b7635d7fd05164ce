// Text from the model or the user only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

export function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

// The parts of `text`, with `make(span, part)` in the place of each span. Offsets are the server's,
// which count an emoji as one character where a string counts two.
export function spliced(text, spans, make) {
  const characters = [...text];
  const nodes = [];
  let done = 0;
  for (const span of spans.toSorted((one, other) => one.start - other.start)) {
    const start = Math.max(span.start, done);
    const part = characters.slice(start, Math.max(span.end, start)).join("");
    if (!part) continue;
    nodes.push(characters.slice(done, start).join(""), make(span, part));
    done = span.end;
  }
  return [...nodes, characters.slice(done).join("")];
}

export function keepFocus(home) {
  const focused = document.activeElement;
  const lost = focused === document.body || !focused.checkVisibility({ visibilityProperty: true });
  if (lost) home.focus({ preventScroll: true });
}

// Redrawing must not take the focus from a reader who is on one of the old nodes.
export function redraw(parent, nodes) {
  const place = [...parent.children].indexOf(document.activeElement);
  parent.replaceChildren(...nodes);
  parent.children[place]?.focus({ preventScroll: true });
}

// A screen reader would announce a text again each time that it was written.
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
