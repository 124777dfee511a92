// Describes a job's state, and builds the buttons that control the job.

import { call, path } from "./api.js";
import { h } from "./dom.js";
import { count, duration, label } from "./format.js";
import { rateOf, samplesOf, secondsSince, store } from "./store.js";
import { badge, button, confirmed } from "./widgets.js";

/** Detects a write that hangs, which reports no error. @param {Job} job */
const isStalled = (job) => job.state.pending > 0 && job.state.checkpoint_age_seconds > 12 && rateOf(job, "done", 5) === 0;

/** @param {Job} job */
function isDeadLettering(job) {
  const latest = samplesOf(job).findLast((sample) => sample.written + sample.dead_lettered > 0);
  return job.state.dead_letters > 0 && latest?.written === 0;
}

/** The condition of a job that delivers, but has warnings. */
const WARNING = "Warning";

/** @param {Job} job */
export const hasWarnings = (job) => job.state.warnings.length > 0;

/** @type {(job: Job) => [import("./widgets.js").Tone, string]} */
export function conditionOf(job) {
  const { state, enabled } = job;
  if (state.status === "error") return state.restart_at ? ["warn", "Restarting"] : ["bad", "Halted"];
  if (state.status !== "running") {
    if (!enabled) return ["quiet", "Disabled"];
    return ["quiet", store.online ? label(state.status) : "Offline"];
  }
  if (state.phase === "retrying") return ["warn", "Retrying"];
  if (state.phase !== "draining" && isStalled(job)) return ["warn", "Stalled"];
  if (state.phase !== "draining" && !state.dry_run && isDeadLettering(job)) return ["warn", "Rejecting"];
  if (state.phase !== "draining" && hasWarnings(job)) return ["warn", WARNING];
  if (state.dry_run) return ["busy", "Dry run"];
  if (state.phase === "following") return ["good", "Following"];
  return ["busy", label(state.phase === "idle" ? "starting" : state.phase)];
}

/** @param {Job} job */
export const conditionBadge = (job) => badge(...conditionOf(job));

/** Warnings alone do not make a job fail. @param {Job} job */
export function isFailing(job) {
  const [tone, condition] = conditionOf(job);
  return ["warn", "bad"].includes(tone) && condition !== WARNING;
}

/** Returns the failure that has halted a job, or else its latest failure. @param {Job} job */
export const failureOf = ({ state }) => (state.status === "error" ? state.error : null) ?? state.last_error;

/** Returns the failure that explains why a job is failing, or null. @param {Job} job */
export const causeOf = (job) => (isFailing(job) && conditionOf(job)[1] !== "Stalled" ? failureOf(job) : null);

/** @param {Failure} failure */
export const describe = ({ stage, doc_id, message }) => [stage && label(stage), doc_id, message].filter(Boolean).join(" · ");

/** Says what happens next to a job that is failing. @param {Job} job */
export function advice(job) {
  const { state, managed_by } = job;
  if (state.restart_at) return `The job restarts in ${duration(-secondsSince(state.restart_at))}. Nothing is lost meanwhile.`;
  if (conditionOf(job)[1] === "Stalled") return "Nothing has been delivered for a while. Check the output; nothing is lost meanwhile.";
  if (conditionOf(job)[1] === "Rejecting") return "The latest changes became dead letters. Fix the cause, and retry them.";
  if (state.status === "running") return "The job keeps retrying. Nothing is lost meanwhile.";
  const remedy = managed_by === "api" ? "edit the job" : `change its ${managed_by}`;
  return `Nothing is lost. Fix the cause or ${remedy}, and then start the job.`;
}

/** @param {Job} job */
export function routeOf({ state, inputs, managed_by }) {
  if (managed_by === "code") return "Built in code";
  return `${inputs?.[0]?.id ?? label(state.source || "source")} → ${label(state.output || "output")}`;
}

/** @param {Job} job */
export const backlogOf = ({ state }) => (state.status === "running" ? (state.backlog ?? 0) + state.pending : 0);

/** @param {Job} job */
export function progress(job) {
  const { state } = job;
  const left = backlogOf(job);
  if (state.status !== "running") return h("span", { class: "faint" }, "Not reading");
  if (state.backlog === null) {
    return h("span", { class: "faint" }, state.phase === "catching_up" ? "Not reported by the server" : "Not known yet");
  }
  const rate = rateOf(job, "done", 8);
  // A job that keeps up still has about two seconds of changes in flight, or a few if it is quiet.
  const usualPending = 2 * rate + (state.checkpoint_age_seconds < 3 ? 10 : 0);
  if (state.phase === "following" && state.backlog === 0 && left <= usualPending) return h("span", { class: "faint" }, "Caught up");
  const done = Math.max(state.counts.read - state.pending, 0);
  return h(
    "div",
    { class: "progress" },
    h("span", {}, `${count(left)} left`),
    h("span", { class: "faint" }, rate > 0 ? `about ${duration(left / rate)}` : "not moving"),
    h("progress", { value: done, max: done + left || 1, "aria-label": "Share of the backlog that is done" }),
  );
}

/** @param {Job} job */
export function controls({ id, name, state, enabled }) {
  /** @type {(verb: string, key: string) => HTMLElement} */
  const control = (verb, key) => button(label(verb), () => call("POST", path`api/jobs/${id}/${verb}`), { subject: name, key });
  async function kill() {
    const consequence = "The job stays stopped. When you start it, it reads the undelivered changes again.";
    if (await confirmed(`Kill ${name}?`, consequence, "Kill")) await call("POST", path`api/jobs/${id}/kill`);
  }
  if (state.status === "running" || state.restart_at) {
    return [
      state.phase === "draining" ? button("Kill", kill, { subject: name }) : control("restart", "restart"),
      control("stop", "switch"),
    ];
  }
  return enabled && store.online && control("start", "switch");
}

/** @param {Job} job */
export function deadLettersLink({ id, state }) {
  if (state.dead_letters === 0) return h("span", { class: "faint" }, "0");
  return h("a", { class: "counter", href: path`#/dead-letters/${id}` }, count(state.dead_letters));
}
