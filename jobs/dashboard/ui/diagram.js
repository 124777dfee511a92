// The diagram of a job's stages, with the counts of each stage.

import { h } from "./dom.js";
import { bytes, compact, count, label, plural } from "./format.js";
import { causeOf } from "./status.js";
import { rateOf } from "./store.js";
import { badge } from "./widgets.js";

/** @typedef {{name: string, stages: string[], driver: string, figure: number, unit: string, detail: string}} Step */

/** @type {(job: Job) => Step[]} */
function stepsOf(job) {
  const { counts, attachments, stages, source, output, pending, dry_run } = job.state;
  const files = dry_run ? attachments?.chosen : attachments?.stored;
  const steps = [
    {
      name: "Source",
      stages: ["source"],
      driver: source && label(source),
      figure: counts.read,
      unit: "read",
      detail: `${compact(rateOf(job, "read"))} a second`,
    },
    {
      name: "Process",
      stages: ["transform", "checkpoint", "dlq"],
      driver: "",
      figure: pending,
      unit: "in flight",
      detail: `${count(counts.skipped)} skipped · ${count(counts.superseded)} superseded`,
    },
    {
      name: "Attachments",
      stages: ["attachments"],
      driver: "",
      figure: files?.files ?? 0,
      unit: dry_run ? "found" : "stored",
      detail: bytes(files?.bytes ?? 0),
    },
    {
      name: "Output",
      stages: ["sink", "after_write"],
      driver: output && label(output),
      figure: counts.written,
      unit: dry_run ? "would be written" : "written",
      detail: `${compact(rateOf(job, "written"))} a second`,
    },
  ];
  return steps.filter((step) => step.name !== "Attachments" || stages.attachments);
}

/** @param {Job} job */
export function diagram(job) {
  const { stages, dry_run } = job.state;
  const failedAt = causeOf(job)?.stage;
  const nodes = stepsOf(job).map((step) => {
    const errors = step.stages.reduce((sum, stage) => sum + (stages[stage]?.errors ?? 0), 0);
    return h(
      "li",
      { "data-key": step.name, class: failedAt && step.stages.includes(failedAt) && "failing" },
      h("h3", {}, step.name, " ", h("small", {}, step.driver)),
      h("p", {}, h("b", {}, count(step.figure)), " ", step.unit),
      h("small", {}, step.detail),
      h("small", { class: errors > 0 && "alarm" }, errors > 0 ? plural(errors, "error") : "No errors"),
    );
  });
  return h(
    "section",
    { class: "card", "data-key": "diagram" },
    h(
      "div",
      { class: "card-heading" },
      h("h2", {}, "Pipeline"),
      dry_run && badge("warn", "Dry run: nothing is written"),
      modeBanner(!!stages.attachments),
    ),
    h("ol", { class: `diagram ${rateOf(job, "done") > 0 ? "flowing" : ""}` }, nodes),
  );
}

/** @param {boolean} hasAttachments */
export const modeBanner = (hasAttachments) =>
  hasAttachments ? badge("good", "Mode: Attachments + Data") : badge("warn", "Mode: Data Only");
