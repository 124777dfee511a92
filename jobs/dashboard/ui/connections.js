// Inputs and outputs: their lists in the API, and their forms.

import { call } from "./api.js";
import { byDriver, layOut, membersOf, named, switching } from "./forms.js";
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
    switching(slot, src),
    (driver) => {
      const omitted = ["id", "name", "src", ...["host", "processing"].filter((key) => slot.at(key).get() == null)]; // The job has its own processing.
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
  const common = ["description", ...(definition("output")["x-order"] ?? [])].filter((key) => key !== "mode" && key !== "engine");
  /** @param {boolean} areCommon */
  const keys = (areCommon) => Object.fromEntries(Object.entries(slot.block()).filter(([key]) => common.includes(key) === areCommon));
  /** @type {Map<string, Block>} */
  const aside = new Map();
  return byDriver(
    { name: "Driver", path: slot.at("mode").path, value: driverOf("output", slot, outputType), options: named(choices) },
    (mode, old) => {
      aside.set(old, keys(false)); // One driver's address and secrets must not become another's.
      slot.set({ ...keys(true), ...(aside.get(mode) ?? { mode }) });
    },
    (driver) => {
      const places = [slot.at(driver), slot.at("db"), slot];
      const omitted = ["id", "name", "mode", "engine", "job_id", "output_format"];
      return layOut([
        ...membersOf(definition(`output.${driver}`), places),
        ...membersOf(definition("output"), places, omitted).map(inheriting),
      ]);
    },
  );
}

/** An output's retries are by default those of its job. @type {(member: import("./forms.js").Member) => import("./forms.js").Member} */
function inheriting(member) {
  if (member.key !== "retry") return member;
  const properties = Object.entries(member.schema.properties ?? {}).map(([key, schema]) => [key, { ...schema, default: "As the job" }]);
  return { ...member, schema: { ...member.schema, properties: Object.fromEntries(properties) } };
}

/** Returns a new output, for the most usual driver that the program has. */
export const newOutput = () => ({ mode: drivers("output").includes("postgres") ? "postgres" : drivers("output")[0] });

/** Returns where an entry leads, without its secrets. @type {(side: Side, slot: Slot) => string} */
export function addressOf(side, slot) {
  const own = slot.at(driverOf(side, slot));
  const keys = ["url", "target_url", "host", "database", "bucket", "container", "path", "base_path", "topic"];
  return keys.flatMap((key) => own.at(key).text() || slot.at(key).text() || []).join(" / ");
}
