// The frame of every editor. It tests, saves, and shows each validation error at its field.

import { ApiError, messageOf } from "./api.js";
import { h, replace } from "./dom.js";
import { label } from "./format.js";
import { poll } from "./store.js";
import { buttons, heading, linkButton, notice, toast } from "./widgets.js";

/** @param {TestResult} tested */
export const testResultNotices = ({ failures, warnings }) => [
  failures.length === 0 && notice("good", "The connection works.", "Nothing was written."),
  failures.map(({ stage, error }) => notice("bad", `${label(stage)} failed.`, h("pre", {}, error))),
  warnings.map((warning) => notice("warn", "Note:", warning)),
];

/** Opens every collapsed section around an element. @param {Element} element */
function reveal(element) {
  const section = element.closest("details");
  if (!section) return;
  section.open = true;
  if (section.parentElement) reveal(section.parentElement);
}

/** Marks the fields that an error names, and returns a summary of the error. @type {(form: HTMLElement, error: unknown) => Child} */
function showErrors(form, error) {
  if (!(error instanceof ApiError) || error.fieldErrors.length === 0)
    return notice("bad", "The request failed.", h("pre", {}, messageOf(error)));
  const items = error.fieldErrors.map(({ key, message }) => {
    const container = [...form.querySelectorAll(".field")].find((field) => {
      const path = field.getAttribute("data-path");
      return path && (key === path || key.startsWith(`${path}.`) || key.startsWith(`${path}[`));
    });
    const control = container?.querySelector("input, select, textarea");
    if (!container || !(control instanceof HTMLElement)) return h("li", {}, key && `${key}: `, message);
    container.append(h("small", { class: "field-error" }, messageOf(message)));
    control.setAttribute("aria-invalid", "true");
    reveal(container);
    const link = h(
      "button",
      { type: "button", class: "plain", onclick: () => control.focus() },
      container.querySelector("label")?.textContent,
    );
    return h("li", {}, link, ": ", message);
  });
  return notice("bad", "Fix these settings, and try again.", h("ul", {}, items));
}

/**
 * @param {object} editor
 * @param {string} editor.title
 * @param {string} editor.description
 * @param {Child} editor.content
 * @param {string} editor.back The address of the Cancel link.
 * @param {string} editor.saveLabel
 * @param {() => Promise<TestResult>} editor.test
 * @param {() => Promise<{next: string, warnings: string[]}>} editor.save
 * @returns {Page}
 */
export function editorPage({ title, description, content, back, saveLabel, test, save }) {
  let isDirty = false;
  let isBusy = false;
  const outcome = h("div", { class: "outcome", role: "status", tabindex: -1 });

  /** @type {(pressed: HTMLElement, action: () => Promise<Child>) => Promise<void>} */
  async function runAction(pressed, action) {
    for (const invalid of form.querySelectorAll(":invalid")) reveal(invalid);
    if (isBusy || !form.reportValidity()) return;
    for (const old of form.querySelectorAll(".field-error")) old.remove();
    for (const old of form.querySelectorAll("[aria-invalid]")) old.removeAttribute("aria-invalid");
    isBusy = true;
    pressed.setAttribute("aria-busy", "true");
    replace(outcome);
    replace(outcome, await action().catch((error) => showErrors(form, error)));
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
    return runAction(saveButton, saveAndLeave);
  }
  const oninput = () => {
    isDirty = true;
  };
  /** @type {HTMLElement} */
  const testButton = h(
    "button",
    { type: "button", onclick: () => runAction(testButton, async () => testResultNotices(await test())) },
    "Test connection",
  );
  const saveButton = h("button", { type: "submit", class: "primary" }, saveLabel);
  const footer = h("div", { class: "footer" }, outcome, buttons(linkButton("Cancel", back), testButton, saveButton));
  const form = h("form", { class: "stack editor", novalidate: true, onsubmit, oninput }, heading(title, description), content, footer);
  return { title, element: form, isDirty: () => isDirty };
}
