// The state of all jobs, which every page shares and polling keeps up to date.

import { get } from "./api.js";

export const windowMs = 5 * 60_000;

export const store = {
  /** @type {Job[]} */
  jobs: [],
  /** @type {Map<string, Sample[]>} */
  history: new Map(),
  online: true,
  /** The server's time at the last answer, or 0 before the first answer. */
  now: 0,
  /** Why the last poll failed, if it did. @type {unknown} */
  failure: null,
  onChange: () => {},
};

let lastSampleTime = 0;
let lastPoll = Promise.resolve();

async function read() {
  try {
    /** @type {[{jobs: Job[]}, {now: number, jobs: Record<string, Sample[]>}]} */
    const [{ jobs }, history] = await Promise.all([get("api/jobs"), get(`api/history?after=${lastSampleTime}`)]);
    /** @type {{online: boolean}} */
    const { online } = await get("_status");
    const fresh = new Map(Object.entries(history.jobs));
    for (const samples of fresh.values()) lastSampleTime = Math.max(lastSampleTime, samples[samples.length - 1].at);
    /** @param {string} id */
    const recent = (id) => [...(store.history.get(id) ?? []), ...(fresh.get(id) ?? [])].filter((s) => s.at > history.now - windowMs);
    Object.assign(store, { jobs, online, now: history.now, failure: null, history: new Map(jobs.map(({ id }) => [id, recent(id)])) });
  } catch (error) {
    store.failure = error;
  }
  store.onChange();
}

/** Refreshes the store. Polls run one at a time, in order. */
export function poll() {
  lastPoll = lastPoll.then(read);
  return lastPoll;
}

export async function keepPolling() {
  if (!document.hidden || store.now === 0) await poll();
  setTimeout(keepPolling, 2000);
}

/** @param {Job} job */
export const samplesOf = (job) => store.history.get(job.id) ?? [];

/** Returns a job's mean rate over its last samples. @type {(job: Job, key: "read" | "written" | "done", last?: number) => number} */
export function rateOf(job, key, last = 3) {
  const samples = job.state.status === "running" ? samplesOf(job).slice(-last) : [];
  return samples.reduce((sum, sample) => sum + sample[key], 0) / Math.max(samples.length, 1);
}

/** Returns the seconds since a time, by the server's clock. @param {string} time */
export const secondsSince = (time) => (store.now - Date.parse(time)) / 1000;
