// Form controls for each type of value in the config schema.

import { h } from "./dom.js";
import { json, label, parseExactly } from "./format.js";
import { isBlock, mask } from "./model.js";
import { choicesOf, itemsOf, typeOf } from "./schema.js";

/** @typedef {import("./model.js").Slot} Slot */

let fieldCount = 0;

/** Puts a label and a hint around a control. @type {(name: string, control: HTMLElement, path: string, hint?: string) => HTMLElement} */
export function labelled(name, control, path, hint) {
  fieldCount++;
  const id = `field-${fieldCount}`;
  const input = control.matches("div.secret") ? /** @type {Element} */ (control.firstElementChild) : control;
  const isGroup = input.matches("div");
  const attributes = { id, "aria-describedby": `${id}-hint`, ...(isGroup ? { role: "group", "aria-label": name } : { name: path }) };
  for (const [attribute, value] of Object.entries(attributes)) input.setAttribute(attribute, value);
  const caption = h("label", { for: !isGroup && id }, name);
  const isBox = input.matches("[type=checkbox]");
  return h(
    "div",
    { class: `field ${isBox ? "box" : ""} ${isGroup ? "wide" : ""}`, "data-path": path },
    isBox ? [control, caption] : [caption, control],
    h("small", { id: `${id}-hint` }, hint),
  );
}

/** @type {(options: string[][], value: string, onchange: (value: string) => void) => HTMLSelectElement} */
export function select(options, value, onchange) {
  const all = options.some(([known]) => known === value) ? options : [...options, [value, value]];
  /** @type {HTMLSelectElement} */
  const element = h(
    "select",
    { onchange: () => onchange(element.value) },
    all.map(([option, text]) => h("option", { value: option }, text)),
  );
  element.value = value;
  return element;
}

/** @type {(checked: boolean, onchange: (checked: boolean) => void) => HTMLInputElement} */
export function checkbox(checked, onchange) {
  /** @type {HTMLInputElement} */
  const element = h("input", { type: "checkbox", checked, onchange: () => onchange(element.checked) });
  return element;
}

/** @type {(key: string, schema: Schema, slot: Slot) => HTMLElement} */
export const field = (key, schema, slot) =>
  labelled(label(key) + (schema["x-required"] ? " (required)" : ""), controlFor(schema, slot), slot.path, schema.description);

/** @type {(schema: Schema, slot: Slot) => HTMLElement} */
function controlFor(schema, slot) {
  const choices = choicesOf(schema);
  const items = itemsOf(schema);
  if (items) return choicesOf(items) ? checkboxGroup(choicesOf(items) ?? [], slot) : listInput(slot);
  if (choices) {
    const unset = ["", schema.default ? `Default (${schema.default})` : schema.examples ? "Detect automatically" : "Default"];
    const options = choices.map((choice) => [choice, schema.examples ? label(choice) : choice]);
    return select([unset, ...options], slot.text().toLowerCase(), (value) => slot.set(value || undefined));
  }
  switch (typeOf(schema)) {
    case "boolean":
      return checkbox(String(slot.get() ?? schema.default).toLowerCase() === "true", slot.set);
    case "object":
      return keyValueInput(slot, schema.writeOnly === true);
    case undefined:
      return jsonInput(slot);
  }
  return schema.writeOnly ? secretInput(slot) : textInput(schema, slot);
}

const noAutocorrect = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };

/** Invalid input in a numeric field is sent as text, so that the API reports it. @type {(schema: Schema, slot: Slot) => HTMLElement} */
function textInput(schema, slot) {
  const isNumeric = typeOf(schema) !== "string";
  const canBeBlank = schema["x-blank"];
  const oninput = () => {
    const text = input.value.trim();
    if (isNumeric && String(Number(text)) === text) slot.set(Number(text));
    else slot.set(text !== "" || canBeBlank ? text : undefined);
  };
  const fallback = String(schema.default ?? "");
  const value = canBeBlank && slot.get() == null ? fallback : slot.text();
  const placeholder = canBeBlank ? "None" : fallback;
  const input = h("input", { type: "text", value, placeholder, oninput, ...noAutocorrect });
  return input;
}

/** @param {Slot} slot */
function secretInput(slot) {
  let storedMask = slot.get() === mask ? mask : undefined;
  const oninput = () => slot.set(input.value || storedMask);
  const value = storedMask ? "" : slot.text();
  /** @type {HTMLInputElement} */
  const input = h("input", {
    type: "password",
    value,
    placeholder: storedMask && "Stored; type to replace it",
    autocomplete: "new-password",
    oninput,
  });
  const onclick = () => {
    storedMask = undefined;
    input.placeholder = "";
    input.dispatchEvent(new Event("input", { bubbles: true }));
    input.focus();
    forget.remove();
  };
  const forget = h("button", { type: "button", onclick }, "Forget");
  return h("div", { class: "secret" }, input, storedMask && forget);
}

/** @param {Slot} slot */
const listOf = (slot) => [slot.get() ?? []].flat().map(String);

/** @param {Slot} slot */
function listInput(slot) {
  const oninput = () => {
    const values = input.value.split("\n").flatMap((value) => value.trim() || []);
    slot.set(values.length > 0 ? values : undefined);
  };
  const input = h("textarea", { rows: 2, placeholder: "One value per line", oninput, ...noAutocorrect }, listOf(slot).join("\n"));
  return input;
}

/** @type {(choices: string[], slot: Slot) => HTMLElement} */
function checkboxGroup(choices, slot) {
  const chosen = new Set(listOf(slot).map((choice) => choice.toLowerCase()));
  const boxes = choices
    .filter((choice) => choice !== "none")
    .map((choice) => {
      const box = checkbox(chosen.has(choice), (checked) => {
        if (checked) chosen.add(choice);
        else chosen.delete(choice);
        slot.set(choices.filter((other) => other !== "none" && chosen.has(other)));
      });
      return h("label", {}, box, choice);
    });
  return h("div", { class: "choices" }, boxes);
}

/** @type {(slot: Slot, areSecret: boolean) => HTMLElement} */
function keyValueInput(slot, areSecret) {
  /** @type {Set<() => [string, string]>} */
  const rows = new Set();
  const oninput = () => {
    const members = [...rows].map((read) => read()).filter(([name]) => name !== "");
    slot.set(members.length > 0 ? Object.fromEntries(members) : undefined);
  };
  /** @type {(name: string, value: string) => HTMLElement} */
  function row(name, value) {
    const storedMask = value === mask ? mask : "";
    const key = h("input", { type: "text", value: name, placeholder: "Name", "aria-label": "Name", ...noAutocorrect });
    const type = areSecret || storedMask ? "password" : "text";
    const text = h("input", {
      type,
      value: storedMask ? "" : value,
      placeholder: storedMask ? "Stored" : "Value",
      "aria-label": "Value",
      autocomplete: "new-password",
    });
    /** @type {() => [string, string]} */
    const read = () => [key.value.trim(), text.value || storedMask];
    const onclick = () => {
      rows.delete(read);
      element.dispatchEvent(new Event("input", { bubbles: true }));
      element.remove();
      add.focus();
    };
    const element = h("div", { class: "pair" }, key, text, h("button", { type: "button", onclick }, "Remove"));
    rows.add(read);
    return element;
  }
  const onclick = () => add.insertAdjacentElement("beforebegin", row("", ""))?.querySelector("input")?.focus();
  /** @type {HTMLElement} */
  const add = h("button", { type: "button", onclick }, "Add");
  return h(
    "div",
    { class: "pairs", oninput },
    Object.keys(slot.block()).map((name) => row(name, slot.at(name).text())),
    add,
  );
}

/** @param {Slot} slot */
function jsonInput(slot) {
  const oninput = () => {
    try {
      slot.set(input.value.trim() === "" ? undefined : parseExactly(input.value));
      input.setCustomValidity("");
    } catch {
      input.setCustomValidity("This must be JSON.");
    }
  };
  const input = h(
    "textarea",
    { rows: 3, placeholder: "JSON", oninput, ...noAutocorrect },
    isBlock(slot.get()) ? json(slot.get()) : slot.text(),
  );
  return input;
}
