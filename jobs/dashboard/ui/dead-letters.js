// The page of dead letters: the documents that could not be delivered.

import { ApiError, call, messageOf, path } from "./api.js";
import { h, update } from "./dom.js";
import { count, json, label, plural } from "./format.js";
import { store } from "./store.js";
import {
  ago,
  badge,
  button,
  buttons,
  closeButton,
  confirmed,
  dialog,
  emptyState,
  facts,
  heading,
  notice,
  table,
  toast,
} from "./widgets.js";

const pageSize = 50;

/** @type {(idOrName?: string) => Page} */
export function deadLettersPage(idOrName = "") {
  const top = h("div");
  const list = h("div", { class: "stack" }, h("p", { class: "empty" }, "Loading…"));
  const search = h("input", { type: "search", placeholder: "Document id or cause", "aria-label": "Search" });
  const job = filterMenu("Job", "All jobs", []);
  const stage = filterMenu(
    "Stage",
    "All stages",
    ["source", "transform", "attachments", "sink", "after_write"].map((s) => [s, label(s)]),
  );
  let jobId = (store.jobs.find(({ name }) => name === idOrName) ?? { id: idOrName }).id;
  /** The cursor of each page from the second to the current page. @type {string[]} */
  let cursors = [];
  /** The query whose reply is awaited, or "". */
  let pendingQuery = "";
  /** The query and queue sizes that the list was last loaded for. */
  let shownVersion = "";

  /** @type {(to: string[]) => Promise<void>} */
  function goToPage(to) {
    cursors = to;
    return refresh();
  }

  async function refresh() {
    const jobs = new Map([
      ["", "All jobs"],
      [jobId, jobId ? "A deleted job" : "All jobs"],
    ]);
    for (const { id, name } of store.jobs) jobs.set(id, name);
    update(
      job,
      [...jobs].map(([value, text]) => h("option", { value, "data-key": value }, text)),
    );
    job.value = jobId;
    if (jobId && !store.jobs.some(({ id }) => id === jobId)) {
      update(top, heading("Dead letters", ""));
      return update(list, emptyState("No such job", "It may have been deleted. Choose another."));
    }
    const filter = { job_id: jobId, stage: stage.value, search: search.value.trim() };
    const query = new URLSearchParams({ ...filter, limit: String(pageSize), after: cursors.at(-1) ?? "" });
    const isFiltered = filter.stage + filter.search !== "";
    // A search reads the whole queue, so it is repeated only if the query or the queue has changed.
    const version = [query, ...store.jobs.map(({ state }) => [state.dead_letters, state.counts.dead_lettered])].join();
    if (pendingQuery === String(query) || (isFiltered && version === shownVersion && pendingQuery === "")) return;
    pendingQuery = String(query);
    /** @type {DeadLetterList | string} */
    const page = await call("GET", `api/dlq?${query}`).catch(messageOf);
    if (pendingQuery !== String(query)) return;
    pendingQuery = "";
    shownVersion = typeof page === "string" ? "" : version;
    const entries = typeof page === "string" ? [] : page.entries;
    const retry = isFiltered
      ? button(`Retry the ${count(entries.length)} shown`, () => retryEach(entries), { kind: "primary" })
      : button("Retry all", () => retryAll(filter.job_id), { kind: "primary" });
    update(
      top,
      heading(
        "Dead letters",
        "Documents that could not be delivered. A retry delivers the latest state of each document.",
        entries.length > 0 && retry,
      ),
    );
    if (typeof page === "string") return update(list, notice("bad", "The dead letters cannot be read. The page keeps trying.", page));
    if (entries.length === 0 && cursors.length > 0) return goToPage(cursors.slice(0, -1));
    const { next } = page;
    const isEmpty = entries.length === 0 && Object.keys(page.unreadable).length === 0;
    update(
      list,
      Object.entries(page.unreadable).map(([id, error]) => notice("bad", `The queue of ${nameOf(id)} cannot be read.`, error)),
      entries.length > 0 && table("letters", ["Document", "Job", "Stage", "Cause", "Failed", "Actions"], entries.map(row)),
      isEmpty && isFiltered && emptyState("Nothing matches", "Clear the search, or choose another stage."),
      isEmpty && !isFiltered && emptyState("No dead letters", "A document that cannot be delivered appears here, with the cause."),
      h(
        "div",
        { class: "pager", "data-key": "pager" },
        page.total > 0 && h("span", { class: "faint" }, `${count(entries.length)} shown of ${plural(page.total, "dead letter")}`),
        buttons(
          cursors.length > 0 && button("Previous", () => goToPage(cursors.slice(0, -1))),
          next && button("Next", () => goToPage([...cursors, next])),
        ),
      ),
    );
  }

  let debounceTimer = 0;
  const oninput = () => {
    jobId = job.value;
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(() => goToPage([]), 200);
  };
  return {
    title: "Dead letters",
    element: h("div", { class: "stack" }, top, h("div", { class: "filters", role: "search", oninput }, search, job, stage), list),
    refresh,
  };
}

/** @type {(name: string, all: string, options: string[][]) => HTMLSelectElement} */
const filterMenu = (name, all, options) =>
  h(
    "select",
    { "aria-label": name },
    [["", all], ...options].map(([value, text]) => h("option", { value }, text)),
  );

/** @param {string} id */
const nameOf = (id) => store.jobs.find((job) => job.id === id)?.name ?? id;

/** @param {DeadLetter} letter */
function row(letter) {
  const hasManyOrigins = store.jobs.find((job) => job.id === letter.job_id)?.state.origins !== undefined;
  const subject = hasManyOrigins ? `${letter.doc_id} in ${letter.origin}` : letter.doc_id;
  return {
    key: letter.id,
    cells: [
      button(subject, () => showDetails(letter), { kind: "plain name" }),
      h("a", { href: path`#/jobs/${letter.job_id}` }, letter.name),
      badge("quiet", label(letter.stage)),
      h("span", { class: "cause" }, letter.cause),
      ago(letter.failed_at),
      buttons(
        button("Retry", () => retryEach([letter]), { subject }),
        button("Discard", () => discard(letter), { subject, kind: "danger" }),
      ),
    ],
  };
}

/** @param {DeadLetter} listed */
async function showDetails(listed) {
  /** @type {DeadLetter} */
  const letter = await call("GET", path`api/dlq/${listed.id}`);
  const fallback =
    letter.doc_base64 === undefined ? "This dead letter has no body." : `The body is not JSON. In base64:\n${letter.doc_base64}`;
  const choice = await dialog(
    letter.doc_id,
    facts([
      ["Job", letter.name],
      ["Stage", label(letter.stage)],
      ["Change", h("span", { title: letter.rev }, `${label(letter.op)} of ${letter.rev.slice(0, 8)}`)],
      ["Tried", `${plural(letter.attempts, "attempt")}, ${plural(letter.replays, "replay")}`],
    ]),
    h("h3", {}, "Cause"),
    h("pre", { class: "alarm" }, letter.cause),
    h("h3", {}, "The document at that stage"),
    h("pre", { class: "document", tabindex: 0 }, letter.doc === undefined ? fallback : json(letter.doc)),
    buttons(closeButton("Close", ""), closeButton("Discard", "discard", "danger"), closeButton("Retry", "retry", "primary")),
  );
  if (choice === "retry") await retryEach([letter]);
  if (choice === "discard") await discard(letter);
}

/** @param {ReplayResult} outcome */
function showReplayResult({ resolved, failed, not_running }) {
  const delivered = `${plural(resolved, "document")} delivered.`;
  const waiting = not_running.length > 0 ? ` Start ${not_running.map(nameOf).join(", ")} to retry the rest.` : "";
  const again = failed > 0 ? ` ${count(failed)} failed again; fix the document or the output first.` : "";
  toast(again + waiting ? "warn" : "good", delivered + again + waiting);
}

/** @param {string} jobId */
const retryAll = async (jobId) => showReplayResult(await call("POST", path`api/dlq/replay?job_id=${jobId}`));

/** @param {DeadLetter[]} letters */
async function retryEach(letters) {
  /** @type {ReplayResult} */
  const sum = { resolved: 0, failed: 0, not_running: [] };
  for (const letter of letters) {
    try {
      /** @type {ReplayResult} */
      const { resolved, failed } = await call("POST", path`api/dlq/${letter.id}/retry`);
      sum.resolved += resolved;
      sum.failed += failed;
    } catch (error) {
      const code = error instanceof ApiError ? error.code : "";
      if (code === "not_running") sum.not_running = [...new Set([...sum.not_running, letter.job_id])];
      else if (code !== "not_found") throw error; // not_found means that the document was delivered meanwhile.
    }
  }
  showReplayResult(sum);
}

/** @param {DeadLetter} letter */
async function discard({ id, doc_id }) {
  const consequence =
    "The output will lack this change until the document changes again. If the source has lost the document, this dead letter is its last copy.";
  if (await confirmed(`Discard ${doc_id}?`, consequence, "Discard")) await call("DELETE", path`api/dlq/${id}`);
}
