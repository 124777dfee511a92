// The card that says whether a job's copy is right, and that verifies and backfills it.

import { call, path } from "./api.js";
import { h } from "./dom.js";
import { count, label, plural } from "./format.js";
import { ago, button, buttons, card, confirmed, facts, notice, toast } from "./widgets.js";

/** @type {(job: Job, operations: Operation[]) => HTMLElement} */
export function copyCard(job, operations) {
  const { last_verification: last, needs_backfill, doubts } = job.state;
  return card(
    "Copy",
    needs_backfill && notice("warn", "Earlier documents need a backfill:", needs_backfill),
    doubts.length > 0 && notice("warn", "The copy is in doubt:", doubts.join("; ")),
    last ? lastVerification(last) : h("p", { class: "faint" }, "No verification has finished yet."),
    latestOperation("Verification", operations.filter(isOfKind("verify"))),
    latestOperation("Backfill", operations.filter(isOfKind("backfill"))),
    buttons(
      button("Verify", () => verify(job)),
      button("Backfill", () => backfill(job)),
    ),
  );
}

/** @type {(kind: string) => (operation: Operation) => boolean} */
const isOfKind = (kind) => (operation) => operation.kind === kind;

/** @param {Verification} last */
function lastVerification(last) {
  const kinds = /** @type {const} */ (["missing", "stale", "extra", "missing_files", "repaired"]);
  /** @type {[string, Child][]} */
  const counts = kinds.filter((kind) => last[kind] > 0).map((kind) => [label(kind), count(last[kind])]);
  return [
    facts([
      ["Result", verdict(last)],
      ["Verified", ago(last.finished_at)],
      ["Depth", label(last.depth)],
      ["Checked", count(last.checked)],
      ...counts,
    ]),
    last.unchecked.map((part) => h("p", { class: "caution" }, `Not checked: ${part}`)),
    last.depth === "revisions" &&
      last.without_revision > 0 &&
      h(
        "p",
        { class: "faint" },
        `The output has no revision of ${plural(last.without_revision, "document")}, so only their presence was checked.`,
      ),
    last.withheld && h("p", { class: "caution" }, `Not repaired: ${last.withheld}`),
  ];
}

/** @param {Verification} last */
function verdict({ unrepaired, unchecked, repaired }) {
  if (unrepaired > 0) return h("span", { class: "caution" }, `${plural(unrepaired, "document")} wrong`);
  if (unchecked.length > 0) return h("span", { class: "caution" }, "Partly checked");
  return repaired > 0 ? "All repaired" : "No differences";
}

/**
 * Shows the operation that is under way, or else the latest if that has failed.
 * @param {string} name
 * @param {Operation[]} operations Newest first.
 */
function latestOperation(name, operations) {
  const active = operations.find(({ state }) => state === "running") ?? operations.findLast(({ state }) => state === "queued");
  if (!active) {
    const last = operations[0];
    if (!last?.error) return undefined;
    if (last.state === "canceled") return notice("warn", `The last ${name.toLowerCase()} did not finish:`, last.error.message);
    return notice("bad", `The last ${name.toLowerCase()} failed:`, last.error.message);
  }
  const { phase, done = 0, total = 0, reason } = active.progress ?? {};
  const amount = total > 0 ? `${count(done)} of about ${count(total)}` : count(done);
  const stage = phase ? `${phase}, ${amount}` : "starting";
  const cancel = () => call("DELETE", path`api/operations/${active.operation_id}`);
  const row = h(
    "div",
    { class: "progress", "data-key": name },
    h("span", {}, `${name}: ${active.state === "queued" ? "queued" : stage}`, reason && h("span", { class: "faint" }, ` · ${reason}`)),
    button("Cancel", cancel, { subject: name.toLowerCase() }),
    total > 0 && h("progress", { value: done, max: total, "aria-label": `${name} progress` }),
  );
  return [row, active.error && notice("warn", `The ${name.toLowerCase()} is being tried again after an error:`, active.error.message)];
}

/** @param {Job} job */
async function verify({ id }) {
  await call("POST", path`api/jobs/${id}/verify`);
  toast("good", "The verification is queued. It changes nothing.");
}

/** @param {Job} job */
async function backfill({ id, name }) {
  const consequence = "Every document is delivered again, even if the job is stopped. An output of events receives each one again.";
  if (await confirmed(`Backfill ${name}?`, consequence, "Deliver all")) await call("POST", path`api/jobs/${id}/backfill`);
}
