// Builds and updates elements. Text only ever becomes a text node, never markup.

/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: Event) => unknown)>} Attributes */

/** @type {WeakMap<Element, Record<string, unknown>>} */
const handlers = new WeakMap();

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes A function value becomes an event handler, such as onclick.
 * @param {Child[]} children
 */
function populate(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") {
      handlers.set(element, { ...handlers.get(element), [name]: value });
    } else if (value !== false && value != null) {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
  element.append(...nodesOf(children));
  return Object.assign(element, handlers.get(element));
}

/** @type {(child: Child) => Node[]} */
function nodesOf(child) {
  if (Array.isArray(child)) return child.flatMap(nodesOf);
  if (child === false || child == null || child === "") return [];
  return [child instanceof Node ? child : document.createTextNode(String(child))];
}

/**
 * Creates an HTML element.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} [attributes]
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export const h = (tag, attributes = {}, ...children) => populate(document.createElement(tag), attributes, children);

/** @type {(tag: string, attributes: Attributes, ...children: Child[]) => Element} */
export const svg = (tag, attributes, ...children) =>
  populate(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** @type {(parent: Element, ...children: Child[]) => void} */
export const replace = (parent, ...children) => parent.replaceChildren(...nodesOf(children));

/**
 * Changes parent's content to match the children. It reuses existing elements, which preserves
 * the focus and the selection. An element is never reused for another data-key.
 * @type {(parent: Element, ...children: Child[]) => void}
 */
export function update(parent, ...children) {
  const unmatched = [...parent.childNodes];
  const nodes = nodesOf(children).map((wanted) => {
    const i = unmatched.findIndex((old) => old.nodeName === wanted.nodeName && keyOf(old) === keyOf(wanted));
    if (i < 0) return wanted;
    const [match] = unmatched.splice(i, 1);
    return patch(match, wanted);
  });
  for (const old of unmatched) old.remove();
  nodes.forEach((node, i) => {
    if (parent.childNodes[i] !== node) parent.insertBefore(node, parent.childNodes[i] ?? null);
  });
}

/** @param {Node} node */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/** @type {(old: Node, wanted: Node) => Node} */
function patch(old, wanted) {
  if (!(old instanceof Element && wanted instanceof Element)) {
    if (old.nodeValue !== wanted.nodeValue) old.nodeValue = wanted.nodeValue;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "aria-busy") old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of Object.keys(handlers.get(old) ?? {})) Object.assign(old, { [name]: null });
  Object.assign(old, handlers.get(wanted));
  handlers.set(old, handlers.get(wanted) ?? {});
  update(old, ...wanted.childNodes);
  return old;
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
