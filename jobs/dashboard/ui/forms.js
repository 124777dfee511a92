// Lays out the fields of a config block. The main fields are visible, and the others are collapsed.

import { h, replace } from "./dom.js";
import { field, labelled, select } from "./fields.js";
import { label } from "./format.js";
import { definition, drivers, property } from "./schema.js";

/** @typedef {import("./model.js").Slot} Slot */
/** @typedef {{key: string, schema: Schema, slot: Slot}} Setting */

/**
 * Returns the settings of a schema that a form can edit, each with the slot of its value.
 * @param {Schema} schema
 * @param {Slot[]} blocks The blocks that may hold each setting. A new value goes in the last block.
 * @param {string[]} [omitted]
 * @returns {Setting[]}
 */
export const settingsOf = (schema, blocks, omitted = []) =>
  (schema["x-order"] ?? [])
    .filter((key) => !omitted.includes(key) && !property(schema, key)["x-config-only"])
    .map((key) => {
      const setting = property(schema, key);
      const slots = blocks.map((block) => block.at(key, ...(setting["x-aliases"] ?? [])));
      return { key, schema: setting, slot: slots.find((slot) => slot.get() != null) ?? slots[slots.length - 1] };
    });

/** @param {Setting} setting */
const isSection = ({ schema }) => schema["x-order"] !== undefined;

/** @param {Setting[]} settings */
export const grid = (settings) =>
  settings.length > 0 &&
  h(
    "div",
    { class: "grid" },
    settings.map(({ key, schema, slot }) => field(key, schema, slot)),
  );

/** @type {(title: string, path: string, isOpen: boolean, content: Child) => HTMLElement} */
const collapsible = (title, path, isOpen, content) =>
  h("details", { "data-path": path, open: isOpen }, h("summary", {}, title), h("div", { class: "stack" }, content));

/** Lays out settings. A setting that has a value is never collapsed. @type {(settings: Setting[], more?: string) => Child} */
export function layOut(settings, more = "More settings") {
  const values = settings.filter((setting) => !isSection(setting));
  const hasMain = values.some(({ schema }) => schema["x-main"]);
  const shouldCollapse = hasMain && values.filter(({ schema }) => !schema["x-main"]).length > 2;
  const shown = values.filter(({ schema, slot }) => !shouldCollapse || schema["x-main"] || slot.get() != null);
  const rest = values.filter((setting) => !shown.includes(setting));
  const sections = settings.filter(isSection).map(({ key, schema, slot }) => {
    const content =
      key === "destination" ? destinationForm(slot) : layOut(settingsOf(schema, [slot]), `More about ${label(key).toLowerCase()}`);
    return collapsible(label(key), slot.path, schema["x-main"] === true || slot.get() != null, content);
  });
  return [grid(shown), sections, rest.length > 0 && collapsible(more, "", false, grid(rest))];
}

/**
 * Returns a driver menu, followed by the fields of the selected driver.
 * @param {{name: string, path: string, value: string, options: string[][], hint?: string}} choice
 * @param {(driver: string, old: string) => void} change
 * @param {(driver: string) => Child} fieldsOf
 */
export function driverPicker({ name, path, value, options, hint }, change, fieldsOf) {
  const fields = h("div", { class: "stack" }, fieldsOf(value));
  let old = value;
  const control = select(options, value, (driver) => {
    change(driver, old);
    replace(fields, fieldsOf(driver));
    old = driver;
  });
  return [h("div", { class: "grid" }, labelled(name, control, path, hint)), fields];
}

/** Returns a handler that switches drivers. It remembers the old driver's settings, in case that driver is selected again. @type {(slot: Slot, choice: Slot) => (driver: string, old: string) => void} */
export function driverSwitcher(slot, choice) {
  const settingsByDriver = new Map();
  return (driver, old) => {
    settingsByDriver.set(old, slot.at(old).get());
    slot.at(old).set(undefined);
    if (settingsByDriver.has(driver)) slot.at(driver).set(settingsByDriver.get(driver));
    choice.set(driver || undefined);
  };
}

/** @param {string[]} names */
export const driverOptions = (names) => names.map((name) => [name, label(name)]);

/** @param {Slot} slot */
function destinationForm(slot) {
  const type = slot.at("type");
  return driverPicker(
    {
      name: "Store",
      path: type.path,
      value: type.text().toLowerCase(),
      options: [["", "Same as the output"], ...driverOptions(drivers("store"))],
    },
    driverSwitcher(slot, type),
    (driver) =>
      layOut(
        [...settingsOf(definition(`store.${driver}`), [slot.at(driver)]), ...settingsOf(definition("destination"), [slot], ["type"])],
        "More about the destination",
      ),
  );
}
