// Creates and edits a job.

import { call, messageOf, path } from "./api.js";
import { addressOf, driverOf, inputForm, newOutput, outputForm, savedEntries } from "./connections.js";
import { modeBanner } from "./diagram.js";
import { h, replace } from "./dom.js";
import { editorPage } from "./editor.js";
import { checkbox, labelled } from "./fields.js";
import { label } from "./format.js";
import { driverPicker, grid, layOut, settingsOf } from "./forms.js";
import { mappingEditor } from "./mapping-editor.js";
import { Slot } from "./model.js";
import { definition, drivers, loadSchema, outputTypeOf, property } from "./schema.js";
import { card } from "./widgets.js";

/** @type {(id?: string) => Promise<Page>} */
export async function jobEditor(id) {
  await loadSchema();
  /** @type {Job | undefined} */
  const old = id ? await call("GET", path`api/jobs/${id}`) : undefined;
  if (old && old.managed_by !== "api") throw new Error(`this job is managed by ${old.managed_by}, and can be changed only there`);
  const [input, output] = await Promise.all([connectionEditor("input", old), connectionEditor("output", old)]);
  const mapping = mappingEditor(old?.mapping, () => ({ id: old?.id, ...input.read() }));
  const doc = Slot.of("", { name: old?.name, enabled: old?.enabled, system: old?.system });
  const settings = settingsOf(definition("document"), [doc]);
  const system = doc.at("system");
  const read = async () => ({
    system: null,
    ...doc.block(),
    id: old?.id,
    ...input.read(),
    ...output.read(),
    mapping: await mapping.read(),
  });

  async function save() {
    /** @type {{job_id: string, warnings: string[]}} */
    const { job_id, warnings } = await (old ? call("PUT", path`api/jobs/${old.id}`, await read()) : call("POST", "api/jobs", await read()));
    if (!old && doc.at("enabled").get() !== false) {
      await call("POST", path`api/jobs/${job_id}/start`).catch((error) => warnings.push(`the job was not started: ${messageOf(error)}`));
    }
    return { next: path`#/jobs/${job_id}`, warnings };
  }

  return editorPage({
    title: old ? `Edit ${old.name}` : "New job",
    description: old
      ? "Saving restarts this job if it is running. Other jobs are not affected."
      : "An enabled job starts as soon as it is created.",
    content: [
      card("Job", grid(settings.filter(({ key }) => key === "name" || key === "enabled"))),
      card("Input", input.element),
      card("Output", output.element),
      card("Mapping", mapping.element),
      attachmentsEditor(system.at("attachments")),
      card("Engine", layOut(settingsOf(property(definition("document"), "system"), [system], ["attachments"]))),
    ],
    back: old ? path`#/jobs/${old.id}` : "#/",
    saveLabel: old ? "Save" : "Create and start",
    test: async () => call("POST", "api/drafts/jobs/test", await read()),
    save,
  });
}

/**
 * Lets the user copy a saved input or output, or enter settings for this job alone.
 * @type {(side: import("./connections.js").Side, old?: Job) => Promise<{element: Child, read: () => Block}>}
 */
async function connectionEditor(side, old) {
  const entries = await savedEntries(side);
  const own = Slot.of(`${side}s[0]`, old?.[`${side}s`]?.[0] ?? (side === "output" ? newOutput() : {}));
  let chosen = !old && entries.length > 0 ? "0" : "own";
  const options = [...entries.map(({ id }, i) => [String(i), `A copy of ${id}`]), ["own", old ? "This job's settings" : "New settings"]];

  /** @param {string} choice */
  function fieldsOf(choice) {
    if (choice === "own") return side === "input" ? inputForm(own) : outputForm(own, old?.output_type ?? "", drivers("output"));
    const slot = Slot.of("", entries[Number(choice)].entry);
    return h("p", { class: "faint" }, label(driverOf(side, slot)), " ", h("code", {}, addressOf(side, slot)));
  }

  function read() {
    const saved = entries[Number(chosen)];
    const given = saved ? { [`${side}_id`]: saved.id } : { [`${side}s`]: [own.block()] };
    if (side === "input") return given;
    return { ...given, output_type: saved ? saved.list.replace("outputs_", "") : outputTypeOf(driverOf(side, own, old?.output_type)) };
  }

  const change = (/** @type {string} */ choice) => {
    chosen = choice;
  };
  const element =
    entries.length === 0 ? fieldsOf("own") : driverPicker({ name: "Use", path: `${side}_id`, value: chosen, options }, change, fieldsOf);
  return { element, read };
}

/** @param {Slot} slot */
function attachmentsEditor(slot) {
  const enabled = slot.at("enabled");
  const banner = h("span");
  const fields = h("div", { class: "stack" });
  const isOn = () => enabled.text().toLowerCase() === "true";
  function show() {
    replace(banner, modeBanner(isOn()));
    replace(fields, isOn() && layOut(settingsOf(definition("attachments"), [slot], ["enabled"])));
  }
  show();
  const box = checkbox(isOn(), (checked) => {
    enabled.set(checked);
    show();
  });
  return h(
    "section",
    { class: "card" },
    h("div", { class: "card-heading" }, h("h2", {}, "Attachments"), banner),
    labelled("Copy attachments", box, enabled.path, "Each file is verified and stored before its document is delivered."),
    fields,
  );
}
