// The program's config schema, from which every form is derived.

import { get } from "./api.js";

/** @type {Record<string, Schema>} */
let definitions = {};

export async function loadSchema() {
  if (!definitions.document) definitions = /** @type {Schema} */ (await get("api/schema")).$defs ?? {};
}

/** @param {string} name */
export const definition = (name) => definitions[name] ?? {};

/** @type {(schema: Schema) => Schema} */
export const resolve = (schema) => (schema.$ref ? { ...definition(schema.$ref.replace("#/$defs/", "")), ...schema } : schema);

/** @type {(schema: Schema, key: string) => Schema} */
export const property = (schema, key) => resolve(schema.properties?.[key] ?? {});

/** Returns the names of the drivers that the program has. @param {"output" | "store" | "source"} kind */
export const drivers = (kind) =>
  Object.keys(definitions).flatMap((name) => (name.startsWith(`${kind}.`) ? name.slice(kind.length + 1) : []));

/** @param {string} driver */
export const outputTypeOf = (driver) => definition(`output.${driver}`)["x-output-type"] ?? "";

/** Returns the names of the API's output lists, such as outputs_http. */
export const outputLists = () => (choicesOf(property(definition("document"), "output_type")) ?? []).map((type) => `outputs_${type}`);

/** @param {Schema} schema */
export const choicesOf = (schema) => schema.anyOf?.[0]?.enum ?? schema.examples;

/** Returns the schema of the items, if the schema describes a list. @param {Schema} schema */
export const itemsOf = (schema) => schema.anyOf?.[0]?.items;

/** @param {Schema} schema */
export const typeOf = (schema) => [schema.type].flat()[0];
