// Text from the model or the user only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

export function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

export function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

// A screen reader would announce a text again each time that it was written.
export function write(node, text) {
  if (node.textContent !== text) node.textContent = text;
}
