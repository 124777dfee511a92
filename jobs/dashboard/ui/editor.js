// What every editor has: testing, saving, and showing each mistake at its field.

import { ApiError, messageOf } from "./api.js";
import { h, replace } from "./dom.js";
import { label } from "./format.js";
import { poll } from "./store.js";
import { buttons, heading, linkButton, notice, toast } from "./widgets.js";

/** @param {Tested} tested */
export const testOutcome = ({ failures, warnings }) => [
  failures.length === 0 && notice("good", "The connection works.", "Nothing was written."),
  failures.map(({ stage, error }) => notice("bad", `${label(stage)} failed.`, h("pre", {}, error))),
  warnings.map((warning) => notice("warn", "Note:", warning)),
];

/** @param {Element} element */
function unfold(element) {
  for (let fold = element.closest("details"); fold; fold = fold.parentElement?.closest("details") ?? null) fold.open = true;
}

/** Marks the fields that an error names, and returns its summary. @type {(form: HTMLElement, error: unknown) => Child} */
function showMistakes(form, error) {
  if (!(error instanceof ApiError) || error.mistakes.length === 0)
    return notice("bad", "That did not work.", h("pre", {}, messageOf(error)));
  const items = error.mistakes.map(({ key, message }) => {
    const place = [...form.querySelectorAll(".field")].find((field) => {
      const path = field.getAttribute("data-path");
      return path && (key === path || key.startsWith(`${path}.`) || key.startsWith(`${path}[`));
    });
    const control = place?.querySelector("input, select, textarea");
    if (!place || !(control instanceof HTMLElement)) return h("li", {}, key && `${key}: `, message);
    place.append(h("small", { class: "mistake" }, messageOf(message)));
    control.setAttribute("aria-invalid", "true");
    unfold(place);
    const link = h("button", { type: "button", class: "plain", onclick: () => control.focus() }, place.querySelector("label")?.textContent);
    return h("li", {}, link, ": ", message);
  });
  return notice("bad", "Mend these, and try again.", h("ul", {}, items));
}

/**
 * @param {object} editor
 * @param {string} editor.title
 * @param {string} editor.about
 * @param {Child} editor.content
 * @param {string} editor.back Where Cancel leads.
 * @param {string} editor.verb
 * @param {() => Promise<Tested>} editor.test
 * @param {() => Promise<{next: string, warnings: string[]}>} editor.save
 * @returns {Page}
 */
export function editorPage({ title, about, content, back, verb, test, save }) {
  let [isDirty, isBusy] = [false, false];
  const outcome = h("div", { class: "outcome", role: "status", tabindex: -1 });

  /** @type {(pressed: HTMLElement, action: () => Promise<Child>) => Promise<void>} */
  async function attempt(pressed, action) {
    for (const invalid of form.querySelectorAll(":invalid")) unfold(invalid);
    if (isBusy || !form.reportValidity()) return;
    for (const old of form.querySelectorAll(".mistake")) old.remove();
    for (const old of form.querySelectorAll("[aria-invalid]")) old.removeAttribute("aria-invalid");
    isBusy = true;
    pressed.setAttribute("aria-busy", "true");
    replace(outcome);
    replace(outcome, await action().catch((error) => showMistakes(form, error)));
    pressed.removeAttribute("aria-busy");
    isBusy = false;
  }

  async function saveAndLeave() {
    const { next, warnings } = await save();
    isDirty = false;
    toast(warnings.length > 0 ? "warn" : "good", ["Saved.", ...warnings.map(messageOf)].join("\n"));
    await poll();
    if (form.isConnected) location.hash = next;
    return null;
  }

  /** @param {Event} event */
  function onsubmit(event) {
    event.preventDefault();
    return attempt(saver, saveAndLeave);
  }
  const oninput = () => {
    isDirty = true;
  };
  /** @type {HTMLElement} */
  const tester = h("button", { type: "button", onclick: () => attempt(tester, async () => testOutcome(await test())) }, "Test connection");
  const saver = h("button", { type: "submit", class: "primary" }, verb);
  const footer = h("div", { class: "footer" }, outcome, buttons(linkButton("Cancel", back), tester, saver));
  const form = h("form", { class: "stack editor", novalidate: true, onsubmit, oninput }, heading(title, about), content, footer);
  return { title, element: form, isDirty: () => isDirty };
}
