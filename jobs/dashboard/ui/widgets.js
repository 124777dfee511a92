// The components that pages are built from.

import { messageOf } from "./api.js";
import { byId, h } from "./dom.js";
import { duration } from "./format.js";
import { poll, secondsSince } from "./store.js";

/** @typedef {"good" | "busy" | "warn" | "bad" | "quiet"} Tone */

/** @type {(title: Child, description: Child, ...actions: Child[]) => HTMLElement} */
export const heading = (title, description, ...actions) =>
  h(
    "div",
    { class: "heading", "data-key": "heading" },
    h("div", {}, h("h1", {}, title), description && h("p", {}, description)),
    buttons(actions),
  );

/** @type {(...children: Child[]) => HTMLElement} */
export const buttons = (...children) => h("div", { class: "buttons" }, children);

/** @type {(title: string, ...children: Child[]) => HTMLElement} */
export const card = (title, ...children) => h("section", { class: "card", "data-key": title }, h("h2", {}, title), children);

/** @type {(tone: Tone, text: string) => HTMLElement} */
export const badge = (tone, text) => h("span", { class: `badge ${tone}` }, text);

/** @type {(tone: Tone, title: string, ...children: Child[]) => HTMLElement} */
export const notice = (tone, title, ...children) =>
  h("div", { class: `notice ${tone}`, "data-key": title }, h("strong", {}, title), " ", children);

/** @type {(title: string, advice: Child, ...actions: Child[]) => HTMLElement} */
export const emptyState = (title, advice, ...actions) =>
  h("div", { class: "card empty", "data-key": title }, h("h2", {}, title), h("p", {}, advice), buttons(actions));

/** @type {(text: string, href: string, kind?: string) => HTMLElement} */
export const linkButton = (text, href, kind = "") => h("a", { class: `button ${kind}`, href }, text);

/** @param {[string, Child][]} rows */
export const facts = (rows) =>
  h(
    "dl",
    { class: "facts" },
    rows.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))),
  );

/** @param {string | null} time */
export const ago = (time) =>
  time === null ? "never" : h("time", { datetime: time, title: new Date(time).toLocaleString() }, `${duration(secondsSince(time))} ago`);

/**
 * Returns a table that folds into cards on a narrow screen.
 * @param {string} kind
 * @param {string[]} columns
 * @param {{key: string, cells: Child[], below?: Child}[]} rows
 */
export function table(kind, columns, rows) {
  /** @type {(child: Child, i: number) => HTMLElement} */
  const cell = (child, i) => h("td", { "data-label": columns[i] }, child);
  const head = columns.map((name) => h("th", { scope: "col" }, name === "Actions" ? h("span", { class: "visually-hidden" }, name) : name));
  const bodies = rows.map(({ key, cells, below }) =>
    h(
      "tbody",
      { "data-key": key },
      h("tr", {}, cells.map(cell)),
      below && h("tr", { class: "below" }, h("td", { colspan: columns.length }, below)),
    ),
  );
  return h(
    "div",
    { class: "card flush", "data-key": kind },
    h("table", { class: `list ${kind}` }, h("thead", {}, h("tr", {}, head)), bodies),
  );
}

/** Shows the outcome of an action. Warnings and errors stay until they are dismissed. @type {(tone: Tone, text: string) => void} */
export function toast(tone, text) {
  const close = h("button", { type: "button", class: "plain", "aria-label": "Dismiss", onclick: () => element.remove() }, "×");
  /** @type {HTMLElement} */
  const element = h("div", { class: `toast ${tone}` }, h("span", {}, text), close);
  byId("toasts").append(element);
  while (byId("toasts").children.length > 3) byId("toasts").firstElementChild?.remove();
  if (tone === "good") setTimeout(() => element.remove(), 5000);
}

/**
 * Returns a button that is busy while its action runs, and reports a failure. It is not
 * disabled meanwhile, because a disabled button loses the focus.
 * @param {string} text
 * @param {() => unknown} action
 * @param {{kind?: string, subject?: string, key?: string}} [options] subject is appended to the text for a screen reader.
 */
export function button(text, action, { kind, subject, key = text } = {}) {
  /** @param {Event} event */
  async function onclick(event) {
    const element = /** @type {HTMLElement} */ (event.currentTarget);
    if (element.hasAttribute("aria-busy")) return;
    element.setAttribute("aria-busy", "true");
    try {
      await action();
    } catch (error) {
      toast("bad", messageOf(error));
    }
    await poll();
    element.removeAttribute("aria-busy");
  }
  return h("button", { type: "button", class: kind, "data-key": key, "aria-label": subject && `${text} ${subject}`, onclick }, text);
}

/** Shows a dialog, and resolves with the value that it is closed with. @type {(title: string, ...children: Child[]) => Promise<string>} */
export function dialog(title, ...children) {
  const element = h("dialog", { "aria-label": title }, h("h2", {}, title), children);
  document.body.append(element);
  element.showModal();
  return new Promise((resolve) => {
    element.addEventListener("close", () => {
      element.remove();
      resolve(element.returnValue);
    });
  });
}

/** Returns a button that closes its dialog with the given value. @type {(text: string, value: string, kind?: string) => HTMLElement} */
export function closeButton(text, value, kind) {
  /** @type {HTMLElement} */
  const element = h(
    "button",
    { type: "button", class: kind, autofocus: value === "", onclick: () => element.closest("dialog")?.close(value) },
    text,
  );
  return element;
}

/** Asks the user to confirm an action that cannot be undone. @type {(question: string, consequence: string, verb: string) => Promise<boolean>} */
export const confirmed = async (question, consequence, verb) =>
  (await dialog(question, h("p", {}, consequence), buttons(closeButton("Cancel", ""), closeButton(verb, "yes", "danger")))) === "yes";
