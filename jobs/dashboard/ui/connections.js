// Loads the saved inputs and outputs, and builds their forms.

import { call } from "./api.js";
import { driverOptions, driverPicker, driverSwitcher, layOut, settingsOf } from "./forms.js";
import { definition, drivers, outputLists, property } from "./schema.js";

/** @typedef {import("./model.js").Slot} Slot */
/** @typedef {"input" | "output"} Side */

/** @type {(side: Side) => Promise<SavedEntry[]>} */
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

/** Returns the driver of an input or output. Config has several keys that can select it. @type {(side: Side, slot: Slot, outputType?: string) => string} */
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
  return driverPicker(
    {
      name: "Server",
      path: src.path,
      value: driverOf("input", slot),
      options: [["", "Detect automatically"], ...driverOptions(sourceKinds())],
    },
    driverSwitcher(slot, src),
    (driver) => {
      // These keys are shown only if they are set. The job's form has its own processing section.
      const unset = ["host", "processing"].filter((key) => slot.at(key).get() == null);
      const omitted = ["id", "name", "src", ...unset];
      const hasCollections = slot.at("scope").text() || slot.at("collections").get() != null;
      const collections = driver === "couchdb" && !hasCollections ? ["scope", "collection", "collections"] : [];
      return layOut([
        ...settingsOf(definition(`source.${driver}`), [slot.at(driver)]),
        ...settingsOf(definition("input"), [slot], [...omitted, ...collections]),
      ]);
    },
  );
}

/**
 * @param {Slot} slot
 * @param {string} outputType The type of the list that holds the output, or "" for a new output.
 * @param {string[]} choices
 */
export function outputForm(slot, outputType, choices) {
  const common = ["description", ...(definition("output")["x-order"] ?? [])].filter((key) => key !== "mode" && key !== "engine");
  /** @param {boolean} areCommon */
  const keys = (areCommon) => Object.fromEntries(Object.entries(slot.block()).filter(([key]) => common.includes(key) === areCommon));
  /** @type {Map<string, Block>} */
  const settingsByDriver = new Map();
  return driverPicker(
    { name: "Driver", path: slot.at("mode").path, value: driverOf("output", slot, outputType), options: driverOptions(choices) },
    (mode, old) => {
      settingsByDriver.set(old, keys(false)); // One driver's address and secrets must not become another's.
      slot.set({ ...keys(true), ...(settingsByDriver.get(mode) ?? { mode }) });
    },
    (driver) => {
      const blocks = [slot.at(driver), slot.at("db"), slot];
      const omitted = ["id", "name", "mode", "engine", "job_id", "output_format"];
      return layOut([
        ...settingsOf(definition(`output.${driver}`), blocks),
        ...settingsOf(definition("output"), blocks, omitted).map(withJobRetryDefaults),
      ]);
    },
  );
}

/** Shows that an output's retry settings default to the job's. @type {(setting: import("./forms.js").Setting) => import("./forms.js").Setting} */
function withJobRetryDefaults(setting) {
  if (setting.key !== "retry") return setting;
  const properties = Object.entries(setting.schema.properties ?? {}).map(([key, schema]) => [
    key,
    { ...schema, default: "Same as the job" },
  ]);
  return { ...setting, schema: { ...setting.schema, properties: Object.fromEntries(properties) } };
}

/** Returns a new output, for PostgreSQL if the program has that driver. */
export const newOutput = () => ({ mode: drivers("output").includes("postgres") ? "postgres" : drivers("output")[0] });

/** Returns the address of an input or output, without secrets. @type {(side: Side, slot: Slot) => string} */
export function addressOf(side, slot) {
  const driverBlock = slot.at(driverOf(side, slot));
  const keys = ["url", "target_url", "host", "database", "databases", "bucket", "container", "path", "base_path", "topic"];
  return keys.flatMap((key) => driverBlock.at(key).text() || slot.at(key).text() || []).join(" / ");
}
