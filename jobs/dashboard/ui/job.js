// The page of one job.

import { call, get, messageOf, path } from "./api.js";
import { attachmentsCard } from "./attachments.js";
import { chart } from "./charts.js";
import { copyCard } from "./copy.js";
import { diagram } from "./diagram.js";
import { h, update } from "./dom.js";
import { testResultNotices } from "./editor.js";
import { compact, count, duration, latency, plural } from "./format.js";
import {
  advice,
  causeOf,
  conditionBadge,
  conditionOf,
  controls,
  deadLettersLink,
  describe,
  hasWarnings,
  isFailing,
  progress,
  routeOf,
} from "./status.js";
import { samplesOf, store } from "./store.js";
import {
  ago,
  button,
  buttons,
  card,
  closeButton,
  confirmed,
  dialog,
  emptyState,
  facts,
  heading,
  linkButton,
  notice,
  toast,
} from "./widgets.js";

/** @type {(idOrName: string) => Page} */
export function jobPage(idOrName) {
  const element = h("div", { class: "stack" });
  const find = () => store.jobs.find((job) => job.id === idOrName) ?? store.jobs.find((job) => job.name === idOrName);
  /** The checkpoint, or why there is none to show, or null before the first answer. @type {Checkpoint | string | null} */
  let checkpoint = null;
  /** @type {Operation[]} */
  let operations = [];
  async function refresh() {
    const job = find();
    if (!job) return update(element, emptyState("No such job", "It may have been deleted.", linkButton("Show all jobs", "#/")));
    update(element, content(job, checkpoint, operations));
    [checkpoint, { operations }] = await Promise.all([
      get(path`api/jobs/${job.id}/checkpoint`).catch(messageOf),
      get(path`api/operations?job_id=${job.id}`).catch(() => ({ operations: [] })),
    ]);
    update(element, content(find() ?? job, checkpoint, operations));
  }
  return { title: find()?.name ?? "Job", element, refresh };
}

/** @type {(job: Job, checkpoint: Checkpoint | string | null, operations: Operation[]) => Child} */
function content(job, checkpoint, operations) {
  const { state } = job;
  const cause = causeOf(job);
  return [
    heading(
      [job.name, " ", conditionBadge(job)],
      [routeOf(job), job.managed_by === "config" && " · defined in the config file; edit it there"],
      controls(job),
      button("Test connection", () => test(job)),
      job.managed_by === "api" && [
        linkButton("Edit", path`#/jobs/${job.id}/edit`),
        button("Delete", () => remove(job), { kind: "danger" }),
      ],
    ),
    isFailing(job) && notice(conditionOf(job)[0], advice(job), cause && h("pre", {}, describe(cause))),
    hasWarnings(job) && warningsNotice(job),
    state.needs_restart && notice("busy", "This job's settings have changed.", "Restart the job to apply them."),
    state.status === "idle" && job.enabled && notice("busy", "This job has not been started.", "Start it to deliver its documents."),
    diagram(job),
    h("div", { class: "columns", "data-key": "charts" }, charts(job)),
    state.stages.attachments && attachmentsCard(job),
    h("div", { class: "columns", "data-key": "facts" }, deliveryCard(job), checkpointCard(job, checkpoint ?? "Loading…")),
    // The first answer makes the cards taller, which would move this card's buttons from under the pointer.
    checkpoint !== null && !state.dry_run && copyCard(job, operations),
  ];
}

/** @param {Job} job */
function warningsNotice({ state }) {
  const items = state.warnings.map((warning) => h("li", {}, warning));
  return notice("warn", "The job needs attention.", "It keeps running, but its output may be incomplete or wrong.", h("ul", {}, items));
}

/** @param {Job} job */
function charts(job) {
  /** @type {import("./charts.js").Series[]} */
  const rates = [
    { name: "Written", key: "written", color: 1 },
    { name: "Read", key: "read", color: 2 },
  ];
  /** @type {import("./charts.js").Series[]} */
  const latencies = [
    { name: "Output, per batch", key: "sink_ms", color: 1 },
    { name: "Source, per page", key: "source_ms", color: 2 },
  ];
  if (job.state.stages.attachments) latencies.push({ name: "Attachments, per document", key: "attachments_ms", color: 3 });
  const idle = job.state.status === "running" ? "No changes in the last few minutes" : "The job is not running";
  return [
    card(
      "Throughput",
      chart(samplesOf(job), rates, (n) => `${compact(n)}/s`, idle),
    ),
    card("Latency", chart(samplesOf(job), latencies, latency, idle)),
  ];
}

/** @param {Job} job */
function deliveryCard(job) {
  const { state } = job;
  return card(
    "Delivery",
    facts([
      ["Backlog", progress(job)],
      ["Dead letters", deadLettersLink(job)],
      ["Retries", count(state.counts.retries)],
      ["Last progress", ago(state.last_progress)],
    ]),
    state.origins &&
      facts([
        ["Current databases", count(state.origins.current)],
        ["Behind", count(state.origins.behind)],
        ["Failing", count(state.origins.failing)],
        ["Deleted", count(state.origins.deleted)],
      ]),
    state.replicas.length > 0 && facts([[state.replicas.length === 1 ? "Replica" : "Replicas", state.replicas.join(", ")]]),
    state.last_error && h("p", { class: "faint" }, "Last error, ", ago(state.last_error_at), ":"),
    state.last_error && h("pre", {}, describe(state.last_error)),
  );
}

/** @type {(job: Job, checkpoint: Checkpoint | string) => HTMLElement} */
function checkpointCard(job, checkpoint) {
  if (typeof checkpoint === "string") return card("Checkpoint", h("p", { class: "faint" }, checkpoint));
  const age = job.state.checkpoint_age_seconds;
  const position = job.state.origins && checkpoint.position ? "Each database has its own position" : checkpoint.position;
  return card(
    "Checkpoint",
    facts([
      ["Feed", checkpoint.feed || "–"],
      ["Saved", ago(checkpoint.saved_at)],
      ["Stuck", job.state.status === "running" && age > 5 ? `for ${duration(age)}` : "No"],
    ]),
    h("pre", {}, position || (checkpoint.from_beginning ? "The beginning of the feed" : "No position yet")),
    buttons(button("Reset checkpoint", () => reset(job), { kind: "danger" })),
  );
}

/** @param {Job} job */
async function reset({ id, state }) {
  const isActive = state.status === "running" || state.restart_at !== null;
  const consequence = "The job reads its feed from the beginning, and delivers every document again. Nothing is removed from the output.";
  const restartNote = isActive ? " The job will be stopped and started again." : "";
  if (!(await confirmed("Reset the checkpoint?", consequence + restartNote, "Reset"))) return;
  if (isActive) await call("POST", path`api/jobs/${id}/stop`);
  try {
    await call("DELETE", path`api/jobs/${id}/checkpoint`);
  } finally {
    if (isActive) await call("POST", path`api/jobs/${id}/start`);
  }
  toast("good", "The checkpoint was reset.");
}

/** @param {Job} job */
async function test({ id, name }) {
  const outcome = testResultNotices(await call("POST", path`api/jobs/${id}/test`));
  void dialog(`Connections of ${name}`, outcome, buttons(closeButton("Close", "")));
}

/** @param {Job} job */
async function remove({ id, name, state }) {
  const discardNote = state.dead_letters > 0 ? ` Its ${plural(state.dead_letters, "dead letter")} will be discarded.` : "";
  if (!(await confirmed(`Delete ${name}?`, `The documents that it has delivered stay in the output.${discardNote}`, "Delete"))) return;
  await call("DELETE", path`api/jobs/${id}?discard_dead_letters=${String(discardNote !== "")}`);
  location.hash = "#/";
}
