// Puts a job's state in words, and offers what can be done about it.

import { call, path } from "./api.js";
import { h } from "./dom.js";
import { count, duration, label } from "./format.js";
import { rateOf, secondsSince, store } from "./store.js";
import { badge, button } from "./widgets.js";

/** @type {(job: Job) => [import("./widgets.js").Tone, string]} */
export function conditionOf({ state, enabled }) {
  if (state.status === "error") return state.restart_at ? ["warn", "Restarting"] : ["bad", "Halted"];
  if (state.status !== "running") return ["quiet", !enabled ? "Disabled" : !store.online ? "Offline" : label(state.status)];
  if (state.phase === "retrying") return ["warn", "Retrying"];
  if (state.phase === "following") return ["good", "Following"];
  return ["busy", label(state.phase === "idle" ? "starting" : state.phase)];
}

/** @param {Job} job */
export const conditionBadge = (job) => badge(...conditionOf(job));

/** @param {Job} job */
export const isFailing = (job) => ["warn", "bad"].includes(conditionOf(job)[0]);

/** Returns the failure that has halted a job, or else its latest. @param {Job} job */
export const failureOf = ({ state }) => (state.status === "error" ? state.error : null) ?? state.last_error;

/** @param {Failure} failure */
export const describe = ({ stage, doc_id, message }) => [stage && label(stage), doc_id, message].filter(Boolean).join(" · ");

/** Says what happens next to a job that is failing. @param {Job} job */
export function advice({ state, managed_by }) {
  if (state.restart_at) return `It starts again in ${duration(-secondsSince(state.restart_at))}. Nothing is lost meanwhile.`;
  if (state.status === "running") return "It keeps trying. Nothing is lost meanwhile.";
  const remedy = managed_by === "api" ? "edit the job" : `change its ${managed_by}`;
  return `Nothing is lost. Mend the cause or ${remedy}, and then start it.`;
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
    return h("span", { class: "faint" }, state.phase === "catching_up" ? "The server does not say" : "Not known yet");
  }
  const rate = rateOf(job, "done", 8);
  if (state.phase === "following" && state.backlog === 0 && left <= 2 * rate + 10) return h("span", { class: "faint" }, "Caught up");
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
  const control = (verb, key) => button(label(verb), () => call("POST", path`api/jobs/${id}/${verb}`), { about: name, key });
  if (state.status === "running" || state.restart_at) {
    return [state.phase === "draining" ? control("kill", "kill") : control("restart", "restart"), control("stop", "switch")];
  }
  return enabled && store.online && control("start", "switch");
}

/** @param {Job} job */
export function lettersLink({ id, state }) {
  if (state.dead_letters === 0) return h("span", { class: "faint" }, "0");
  return h("a", { class: "tally", href: path`#/dead-letters/${id}` }, count(state.dead_letters));
}
