// The pages that list and edit saved inputs and outputs. A job holds a copy of one of each.

import { call, messageOf, path } from "./api.js";
import { addressOf, driverOf, inputForm, newOutput, outputForm, savedEntries, sourceKinds } from "./connections.js";
import { h, update } from "./dom.js";
import { editorPage, testResultNotices } from "./editor.js";
import { checkbox, field, labelled } from "./fields.js";
import { label } from "./format.js";
import { isSame, Slot } from "./model.js";
import { definition, drivers, loadSchema, outputTypeOf, property } from "./schema.js";
import { store } from "./store.js";
import { badge, button, buttons, card, closeButton, confirmed, dialog, emptyState, heading, linkButton, table } from "./widgets.js";

/** @typedef {import("./connections.js").Side} Side */

/** @param {string} list */
const typeOfList = (list) => (list.startsWith("outputs_") ? list.replace("outputs_", "") : "");

/** @type {(side: Side, saved: SavedEntry) => Job[]} */
const jobsCopiedFrom = (side, { list, id }) =>
  store.jobs.filter((job) => job[`${side}s`]?.[0]?.id === id && (side === "input" || job.output_type === typeOfList(list)));

/** @type {(side: Side) => Promise<Page>} */
export async function entriesPage(side) {
  await loadSchema();
  let entries = await savedEntries(side);
  const title = label(`${side}s`);
  const element = h("div", { class: "stack" });

  /** @param {SavedEntry} saved */
  async function remove({ list, id }) {
    if (!(await confirmed(`Delete ${id}?`, "Jobs that use it keep their own copies of its settings.", "Delete"))) return;
    await call("DELETE", path`api/${list}/${id}`);
    entries = await savedEntries(side);
  }

  /** @param {SavedEntry} saved */
  function row(saved) {
    const { list, id, entry } = saved;
    const slot = Slot.of("", entry);
    const test = async () =>
      void dialog(id, testResultNotices(await call("POST", `api/drafts/${list}/test`, entry)), buttons(closeButton("Close", "")));
    const jobs = jobsCopiedFrom(side, saved).map((job) => h("a", { href: path`#/jobs/${job.id}` }, job.name));
    return {
      key: `${list} ${id}`,
      cells: [
        [h("a", { class: "name", href: path`#/${side}s/${list}/${id}` }, id), h("small", {}, slot.at("name").text())],
        badge("quiet", label(driverOf(side, slot, typeOfList(list)) || "detected")),
        h("code", {}, addressOf(side, slot)),
        jobs.length > 0 ? h("div", { class: "links" }, jobs) : h("span", { class: "faint" }, "None"),
        buttons(
          button("Test", test, { subject: id }),
          button("Delete", () => remove(saved), { subject: id, kind: "danger" }),
        ),
      ],
    };
  }

  /** @param {string[]} names */
  const badges = (names) =>
    h(
      "div",
      { class: "links" },
      names.map((name) => badge("quiet", label(name))),
    );
  const refresh = () =>
    update(
      element,
      heading(
        title,
        side === "input" ? "Databases that jobs can follow." : "Destinations that jobs can deliver to.",
        linkButton(`New ${side}`, `#/new-${side}`, "primary"),
      ),
      entries.length > 0
        ? table("entries", ["ID", "Kind", "Address", "Jobs", "Actions"], entries.map(row))
        : emptyState(
            `No saved ${side}s`,
            `Save an ${side} to use it in several jobs.`,
            linkButton(`Create the first ${side}`, `#/new-${side}`),
          ),
      card("Drivers in this build", badges(side === "input" ? sourceKinds() : drivers("output"))),
      side === "output" && drivers("store").length > 0 && card("Stores for attachments in this build", badges(drivers("store"))),
    );
  return { title, element, refresh };
}

/** @type {(side: Side, list?: string, id?: string) => Promise<Page>} */
export async function entryEditor(side, list = "", id = "") {
  await loadSchema();
  const old = id ? (await savedEntries(side)).find((saved) => saved.list === list && saved.id === id) : undefined;
  if (id && !old) throw new Error(`there is no ${side} with the id ${id}`);
  const slot = Slot.of("", old?.entry ?? (side === "output" ? newOutput() : {}));
  const listOf = () => old?.list ?? (side === "input" ? "inputs_changes" : `outputs_${outputTypeOf(driverOf(side, slot))}`);
  const copies = old ? jobsCopiedFrom(side, old) : [];
  /** @param {Job} job */
  const isUnchanged = (job) => isSame(job[`${side}s`]?.[0], old?.entry);
  const jobsToUpdate = new Set(copies.filter(isUnchanged));

  async function save() {
    /** @type {{warnings: string[]}} */
    const { warnings } = await (old ? call("PUT", path`api/${list}/${id}`, slot.block()) : call("POST", `api/${listOf()}`, slot.block()));
    for (const job of jobsToUpdate) {
      /** @type {{warnings: string[]}} */
      const saved = await call("PUT", path`api/jobs/${job.id}`, { [`${side}_id`]: id }).catch((error) => ({
        warnings: [`the job keeps its old ${side}: ${messageOf(error)}`],
      }));
      warnings.push(...saved.warnings.map((warning) => `${job.name}: ${warning}`));
    }
    return { next: `#/${side}s`, warnings };
  }

  const choices = drivers("output").filter((driver) => !old || outputTypeOf(driver) === typeOfList(list));
  const boxes = copies.map((job) => {
    const box = checkbox(jobsToUpdate.has(job), (checked) => (checked ? jobsToUpdate.add(job) : jobsToUpdate.delete(job)));
    const hint = isUnchanged(job)
      ? "The job restarts if it is running."
      : `The job's ${side} has other settings, and all of them would be replaced.`;
    return labelled(`Apply the change to ${job.name}`, box, "", hint);
  });
  const content = [
    card(
      "Name",
      h(
        "div",
        { class: "grid" },
        !old && field("id", { type: "string", "x-required": true, description: "Jobs refer to it by this ID." }, slot.at("id")),
        field("name", property(definition(side), "name"), slot.at("name")),
      ),
    ),
    card("Connection", side === "input" ? inputForm(slot) : outputForm(slot, typeOfList(list), choices)),
    copies.length > 0 && card("Jobs that use these settings", boxes),
  ];
  const test = () => call("POST", `api/drafts/${listOf()}/test`, slot.block());
  const description = "Secrets are stored, and never shown again.";
  return editorPage({ title: old ? `Edit ${id}` : `New ${side}`, description, content, back: `#/${side}s`, saveLabel: "Save", test, save });
}
