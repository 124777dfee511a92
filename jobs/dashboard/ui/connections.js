// Inputs and outputs: their lists in the API, and their forms.

import { call } from "./api.js";
import { byDriver, layOut, membersOf, named } from "./forms.js";
import { definition, drivers, outputLists, property } from "./schema.js";

/** @typedef {import("./model.js").Slot} Slot */
/** @typedef {"input" | "output"} Side */

/** @type {(side: Side) => Promise<Saved[]>} */
export async function savedEntries(side) {
  const lists = await Promise.all(
    (side === "input" ? ["inputs_changes"] : outputLists()).map(async (list) => {
      /** @type {{src: Block[]}} */
      const { src } = await call("GET", `api/${list}`);
      return src.map((entry) => ({ list, id: String(entry.id), entry }));
    }),
  );
  return lists.flat().toSorted((a, b) => a.id.localeCompare(b.id));
}

export const sourceKinds = () => property(definition("input"), "src").examples ?? [];

/** Returns the driver of an entry, in whichever way it names it. @type {(side: Side, slot: Slot, outputType?: string) => string} */
export function driverOf(side, slot, outputType = "") {
  if (side === "input") return slot.at("src", "source_type").text().toLowerCase();
  const mode = slot.at("mode").text().toLowerCase();
  const engine = (slot.at("engine", "provider").text() || slot.at("db").at("engine", "provider").text()).toLowerCase();
  const implied = slot.at("target_url").text() ? "http" : drivers("output").includes(outputType) ? outputType : "";
  return ((mode !== "db" && mode) || engine || implied).replace(/^postgresql$/, "postgres").replace(/^mariadb$/, "mysql");
}

/** @param {Slot} slot */
export function inputForm(slot) {
  const src = slot.at("src", "source_type");
  return byDriver(
    { name: "Server", path: src.path, value: driverOf("input", slot), options: [["", "Detect it"], ...named(sourceKinds())] },
    (driver, old) => {
      slot.at(old).set(undefined);
      src.set(driver || undefined);
    },
    (driver) => {
      const omitted = ["id", "name", "src", ...(slot.at("host").text() ? [] : ["host"])];
      const collections = driver === "couchdb" && !slot.at("scope").text() ? ["scope", "collection"] : [];
      return layOut([
        ...membersOf(definition(`source.${driver}`), [slot.at(driver)]),
        ...membersOf(definition("input"), [slot], [...omitted, ...collections]),
      ]);
    },
  );
}

/**
 * @param {Slot} slot
 * @param {string} outputType That of its list, if it is in one.
 * @param {string[]} choices
 */
export function outputForm(slot, outputType, choices) {
  const common = ["id", "name", ...(definition("output")["x-order"] ?? [])].filter((key) => key !== "engine");
  return byDriver(
    { name: "Driver", path: slot.at("mode").path, value: driverOf("output", slot, outputType), options: named(choices) },
    // One driver's address and secrets must not become another's.
    (mode) => slot.set({ ...Object.fromEntries(Object.entries(slot.block()).filter(([key]) => common.includes(key))), mode }),
    (driver) => {
      const places = [slot.at(driver), slot.at("db"), slot];
      const omitted = ["id", "name", "mode", "engine", "job_id", "output_format"];
      return layOut([...membersOf(definition(`output.${driver}`), places), ...membersOf(definition("output"), places, omitted)]);
    },
  );
}

/** Returns a new output, for the most usual driver that the program has. */
export const newOutput = () => ({ mode: drivers("output").includes("postgres") ? "postgres" : drivers("output")[0] });

/** Returns where an entry leads, without its secrets. @type {(side: Side, slot: Slot) => string} */
export function addressOf(side, slot) {
  const own = slot.at(driverOf(side, slot));
  const keys = ["url", "target_url", "host", "database", "bucket", "container", "path", "base_path", "topic"];
  return keys.flatMap((key) => own.at(key).text() || slot.at(key).text() || []).join(" / ");
}
