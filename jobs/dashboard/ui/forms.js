// Lays out the fields of a block: the main ones at once, and the others folded.

import { h, replace } from "./dom.js";
import { field, labelled, select } from "./fields.js";
import { label } from "./format.js";
import { definition, drivers, property } from "./schema.js";

/** @typedef {import("./model.js").Slot} Slot */
/** @typedef {{key: string, schema: Schema, slot: Slot}} Member */

/**
 * @param {Schema} schema
 * @param {Slot[]} places Blocks that may hold each member. A new one goes in the last.
 * @param {string[]} [omitted]
 * @returns {Member[]}
 */
export const membersOf = (schema, places, omitted = []) =>
  (schema["x-order"] ?? [])
    .filter((key) => !omitted.includes(key) && !property(schema, key)["x-config-only"])
    .map((key) => {
      const member = property(schema, key);
      const slots = places.map((place) => place.at(key, ...(member["x-aliases"] ?? [])));
      return { key, schema: member, slot: slots.find((slot) => slot.get() != null) ?? slots[slots.length - 1] };
    });

/** @param {Member} member */
const isSection = ({ schema }) => schema["x-order"] !== undefined;

/** @param {Member[]} members */
export const grid = (members) =>
  members.length > 0 &&
  h(
    "div",
    { class: "grid" },
    members.map(({ key, schema, slot }) => field(key, schema, slot)),
  );

/** @type {(title: string, path: string, isOpen: boolean, content: Child) => HTMLElement} */
const fold = (title, path, isOpen, content) =>
  h("details", { "data-path": path, open: isOpen }, h("summary", {}, title), h("div", { class: "stack" }, content));

/** A member that has a value is never hidden. @type {(members: Member[], more?: string) => Child} */
export function layOut(members, more = "More settings") {
  const values = members.filter((member) => !isSection(member));
  const hasMain = values.some(({ schema }) => schema["x-main"]);
  const isWorthFolding = hasMain && values.filter(({ schema }) => !schema["x-main"]).length > 2;
  const shown = values.filter(({ schema, slot }) => !isWorthFolding || schema["x-main"] || slot.get() != null);
  const rest = values.filter((member) => !shown.includes(member));
  const sections = members.filter(isSection).map(({ key, schema, slot }) => {
    const content =
      key === "destination" ? destinationForm(slot) : layOut(membersOf(schema, [slot]), `More about ${label(key).toLowerCase()}`);
    return fold(label(key), slot.path, schema["x-main"] === true || slot.get() != null, content);
  });
  return [grid(shown), sections, rest.length > 0 && fold(more, "", false, grid(rest))];
}

/**
 * Returns a choice of driver, above the fields of the one that is chosen.
 * @param {{name: string, path: string, value: string, options: string[][], hint?: string}} choice
 * @param {(driver: string, old: string) => void} change
 * @param {(driver: string) => Child} fieldsOf
 */
export function byDriver({ name, path, value, options, hint }, change, fieldsOf) {
  const fields = h("div", { class: "stack" }, fieldsOf(value));
  let old = value;
  const control = select(options, value, (driver) => {
    change(driver, old);
    replace(fields, fieldsOf(driver));
    old = driver;
  });
  return [h("div", { class: "grid" }, labelled(name, control, path, hint)), fields];
}

/** Returns a change of driver that sets the old one's block aside, in case it is chosen again. @type {(slot: Slot, choice: Slot) => (driver: string, old: string) => void} */
export function switching(slot, choice) {
  const aside = new Map();
  return (driver, old) => {
    aside.set(old, slot.at(old).get());
    slot.at(old).set(undefined);
    if (aside.has(driver)) slot.at(driver).set(aside.get(driver));
    choice.set(driver || undefined);
  };
}

/** @param {string[]} names */
export const named = (names) => names.map((name) => [name, label(name)]);

/** @param {Slot} slot */
function destinationForm(slot) {
  const type = slot.at("type");
  return byDriver(
    { name: "Store", path: type.path, value: type.text().toLowerCase(), options: [["", "That of the output"], ...named(drivers("store"))] },
    switching(slot, type),
    (driver) =>
      layOut(
        [...membersOf(definition(`store.${driver}`), [slot.at(driver)]), ...membersOf(definition("destination"), [slot], ["type"])],
        "More about the destination",
      ),
  );
}
