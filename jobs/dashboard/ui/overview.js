// The page that lists all jobs.

import { call, path } from "./api.js";
import { sparkline } from "./charts.js";
import { h, update } from "./dom.js";
import { compact, count, plural } from "./format.js";
import {
  backlogOf,
  causeOf,
  conditionBadge,
  conditionOf,
  controls,
  deadLettersLink,
  describe,
  failureOf,
  hasWarnings,
  isFailing,
  progress,
  routeOf,
} from "./status.js";
import { rateOf, samplesOf, store } from "./store.js";
import { ago, button, buttons, confirmed, emptyState, heading, linkButton, table } from "./widgets.js";

/** @returns {Page} */
export function overviewPage() {
  const element = h("div", { class: "stack" });
  const refresh = () =>
    update(
      element,
      heading(
        "Jobs",
        healthSummary(),
        store.online && button("Take all offline", goOffline),
        linkButton("New job", "#/new-job", "primary"),
      ),
      store.jobs.length === 0
        ? emptyState(
            "No jobs yet",
            "A job follows one database or many, and delivers its documents to one output.",
            linkButton("Create the first job", "#/new-job"),
          )
        : [totals(), table("jobs", ["Job", "State", "Throughput", "Backlog", "Dead letters", "Actions"], store.jobs.map(row))],
    );
  return { title: "Jobs", element, refresh };
}

/** Lists the first few jobs by name. @param {Job[]} jobs */
function namesOf(jobs) {
  const names = jobs.slice(0, 5).map((job) => job.name);
  return names.join(", ") + (jobs.length > 5 ? " and more" : "");
}

function healthSummary() {
  const total = store.jobs.length;
  const failing = store.jobs.filter(isFailing);
  const warned = store.jobs.filter(hasWarnings);
  const healthy = store.jobs.filter((job) => ["Following", "Catching up"].includes(conditionOf(job)[1])).length;
  if (failing.length > 0) return h("span", { class: "alarm" }, `Failing: ${namesOf(failing)}.`);
  if (warned.length > 0) return h("span", { class: "caution" }, `Needs attention: ${namesOf(warned)}.`);
  if (total === 0) return "";
  return healthy === total ? "Every job is syncing." : `${healthy} of ${plural(total, "job")} syncing.`;
}

async function goOffline() {
  const consequence = "Each job delivers what it has read, and stops until you go online again, even if the process is restarted.";
  if (await confirmed("Take all jobs offline?", consequence, "Take offline")) await call("POST", "api/_offline");
}

function totals() {
  /** @param {(job: Job) => number} measure */
  const sum = (measure) => store.jobs.reduce((total, job) => total + measure(job), 0);
  /** @type {(name: string, value: string, unit: string, isBad?: boolean) => HTMLElement} */
  const total = (name, value, unit, isBad) =>
    h("div", { class: "card" }, h("dt", {}, name), h("dd", {}, h("b", { class: isBad && "alarm" }, value), " ", unit));
  const deadLetters = sum((job) => job.state.dead_letters);
  return h(
    "dl",
    { class: "totals" },
    total("Running", count(sum((job) => Number(job.state.status === "running"))), `of ${store.jobs.length}`, store.jobs.some(isFailing)),
    total("Written", compact(sum((job) => rateOf(job, "written"))), "a second"),
    total("Backlog", compact(sum(backlogOf)), "changes"),
    total("Dead letters", count(deadLetters), deadLetters === 1 ? "document" : "documents", deadLetters > 0),
  );
}

/** @param {Job} job */
function row(job) {
  const failure = failureOf(job);
  return {
    key: job.id,
    cells: [
      [h("a", { class: "name", href: path`#/jobs/${job.id}` }, job.name), h("small", {}, routeOf(job))],
      conditionBadge(job),
      h("div", { class: "rate" }, sparkline(samplesOf(job)), h("span", {}, `${compact(rateOf(job, "written"))}/s`)),
      progress(job),
      deadLettersLink(job),
      buttons(controls(job)),
    ],
    below: (hasWarnings(job) || failure) && [hasWarnings(job) && warningsLine(job), failure && failureLine(job, failure)],
  };
}

/** Shows the first warning; the job's page has all of them. @param {Job} job */
function warningsLine({ state }) {
  const [first, ...others] = state.warnings;
  const prefix = others.length > 0 ? `${state.warnings.length} warnings, the first: ` : "Warning: ";
  return h("p", { class: "warning caution", title: state.warnings.join("\n") }, prefix, first);
}

/** @type {(job: Job, failure: Failure) => HTMLElement} */
function failureLine(job, failure) {
  const { last_error_at } = job.state;
  return h(
    "p",
    { class: `last-error ${causeOf(job) ? "alarm" : "faint"}`, title: failure.message },
    last_error_at && ["Last error ", ago(last_error_at), ": "],
    describe(failure),
  );
}
