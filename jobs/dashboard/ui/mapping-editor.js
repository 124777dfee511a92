// The mapping editor, with a preview of the rows for a sample document.

import { call, messageOf } from "./api.js";
import { h, replace } from "./dom.js";
import { labelled } from "./fields.js";
import { json, parseExactly, plural } from "./format.js";
import { button, buttons, confirmed, notice } from "./widgets.js";

/** @param {Preview} preview */
function previewContent({ tables, doc, rejected }) {
  if (rejected) return notice("bad", "This document would fail.", h("pre", {}, rejected));
  if (doc !== undefined) return h("pre", { class: "document" }, json(doc));
  if (tables.length === 0) return notice("warn", "No mapping matches this document.", "The document would be skipped.");
  /** @param {unknown} value */
  const cell = (value) =>
    h("td", { class: value === null && "faint" }, typeof value === "string" ? value : (JSON.stringify(value ?? undefined) ?? "NULL"));
  return tables.map(({ name, columns, rows }) =>
    h(
      "div",
      { class: "rows", tabindex: 0 },
      h(
        "table",
        {},
        h("caption", {}, name, " ", h("small", {}, plural(rows.length, "row"))),
        h(
          "thead",
          {},
          h(
            "tr",
            {},
            columns.map((column) => h("th", { scope: "col" }, column)),
          ),
        ),
        h(
          "tbody",
          {},
          rows.slice(0, 20).map((row) => h("tr", {}, row.map(cell))),
        ),
      ),
    ),
  );
}

/**
 * @param {unknown} mapping The job's mapping, if it has one.
 * @param {() => Block} inputOf Returns a job document that has only the id and the input.
 * @returns {{element: Child, read: () => Promise<unknown>}}
 */
export function mappingEditor(mapping, inputOf) {
  const code = { class: "code", rows: 16, wrap: "off", spellcheck: "false", autocapitalize: "off" };
  const text = h("textarea", { ...code, placeholder: "Without a mapping, each document is kept whole." }, mapping != null && json(mapping));
  const doc = h("textarea", { ...code, placeholder: '{"_id": "order:1", "type": "order"}' });
  const kindField = h("input", { spellcheck: "false", autocapitalize: "off" });
  const sampleStatus = h("small", { role: "status" });
  const preview = h("div", { class: "stack preview", role: "status" });
  /** @type {unknown[]} */
  let samples = [];
  let sampledFrom = "";
  let sampleSummary = "";
  let hasManyOrigins = false;
  let sampleIndex = -1;
  /** Counts the previews, so that a slow reply cannot replace a later one. */
  let previewCount = 0;
  let debounceTimer = 0;

  async function loadPreview() {
    if (text.value.trim() === "") return null;
    /** @type {unknown} */
    let sample;
    try {
      sample = doc.value.trim() === "" ? undefined : parseExactly(doc.value);
    } catch {
      return notice("warn", "The sample document is not JSON.");
    }
    /** @type {Preview} */
    const result = await call("POST", "api/mappings/preview", { text: text.value, doc: sample });
    return sample === undefined
      ? notice("good", "The mapping is valid.", "Fetch or paste a document to see its rows.")
      : previewContent(result);
  }

  async function showPreview() {
    previewCount++;
    const thisPreview = previewCount;
    const content = await loadPreview().catch((error) => notice("bad", "There is no preview.", h("pre", {}, messageOf(error))));
    if (thisPreview === previewCount) replace(preview, content);
  }

  async function fetchSamples() {
    const input = inputOf();
    if (sampledFrom !== json(input) || samples.length === 0) {
      replace(sampleStatus, "Reading the input. A large database takes up to 25 seconds.");
      /** @type {Sampled} */
      const sampled = await call("POST", "api/drafts/jobs/sample", input).finally(() => replace(sampleStatus));
      samples = sampled.docs;
      sampleSummary = sampled.summary;
      hasManyOrigins = sampled.key_by_origin;
      sampledFrom = json(input);
      sampleIndex = -1;
    }
    replace(sampleStatus, sampleSummary);
    if (samples.length === 0) throw new Error("the input has no documents yet; paste one instead");
  }

  async function nextSample() {
    await fetchSamples();
    sampleIndex = (sampleIndex + 1) % samples.length;
    doc.value = json(samples[sampleIndex]);
    await showPreview();
  }

  async function infer() {
    if (text.value.trim() !== "" && !(await confirmed("Replace the mapping?", "The mapping in the editor will be lost.", "Replace")))
      return;
    const isPasted = doc.value.trim() !== "" && doc.value !== json(samples[sampleIndex]);
    if (isPasted) replace(sampleStatus, "Inferring from only the pasted document.");
    else await fetchSamples();
    const docs = isPasted ? [parseExactly(doc.value)] : samples;
    /** @type {{text: string}} */
    const inferred = await call("POST", "api/mappings/infer", { docs, kind_field: kindField.value.trim(), key_by_origin: hasManyOrigins });
    text.value = inferred.text;
    text.dispatchEvent(new Event("input", { bubbles: true }));
    await (doc.value.trim() === "" ? nextSample() : showPreview());
  }

  const oninput = () => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(showPreview, 250);
  };
  const element = [
    h(
      "div",
      { class: "columns", oninput },
      labelled(
        "Mapping",
        text,
        "mapping",
        "The format is that of a mapping file. The tables must exist, unless the output may create them.",
      ),
      labelled("Sample document", doc, "sample", "Used only for the preview."),
    ),
    labelled("Kind field", kindField, "kind_field", "Optional. The field that tells kinds of document apart, for inferring."),
    buttons(button("Infer a mapping", infer), button("Fetch a sample", nextSample)),
    sampleStatus,
    preview,
  ];
  // The API parses the text, because it may have comments.
  async function read() {
    if (text.value.trim() === "") return null;
    /** @type {Preview} */
    const parsed = await call("POST", "api/mappings/preview", { text: text.value });
    return parsed.mapping;
  }
  return { element, read };
}
