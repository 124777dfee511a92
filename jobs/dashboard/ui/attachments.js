// The card that shows what a job has done with attachments.

import { h } from "./dom.js";
import { bytes, count } from "./format.js";
import { card, facts } from "./widgets.js";

/** @type {(title: string, rows: [string, Amount][]) => HTMLElement} */
function amountsTable(title, rows) {
  const maxFiles = Math.max(...rows.map(([, amount]) => amount.files), 1);
  const body = rows.map(([name, amount]) =>
    h(
      "tr",
      { class: amount.files > 0 && ["Failed", "Missing"].includes(name) && "alarm" },
      h("th", { scope: "row", title: name }, name),
      h("td", {}, h("progress", { value: amount.files, max: maxFiles, "aria-hidden": "true" })),
      h("td", {}, count(amount.files)),
      h("td", {}, bytes(amount.bytes)),
    ),
  );
  return h("table", { class: "amounts" }, h("caption", {}, title), h("tbody", {}, body));
}

/** @param {Job} job */
export function attachmentsCard({ state }) {
  const report = state.attachments;
  if (!report?.documents)
    return card("Attachments", h("p", { class: "faint" }, "No document with attachments has arrived since the job started."));
  const types = Object.entries(report.by_type).toSorted(([, a], [, b]) => b.files - a.files);
  return card(
    "Attachments",
    h(
      "div",
      { class: "columns" },
      amountsTable("By outcome", [
        state.dry_run ? ["Verified", report.verified] : ["Stored", report.stored],
        ["Filtered out", report.skipped],
        ["Missing", report.missing],
        ["Failed", report.failed],
      ]),
      amountsTable("By type", types.slice(0, 6)),
      amountsTable(
        "By size",
        report.by_size.map((amount) => [amount.max_bytes ? `Up to ${bytes(amount.max_bytes)}` : "Larger", amount]),
      ),
    ),
    facts([
      ["Documents with files", count(report.documents)],
      ["Written back", count(report.written_back)],
      ["Write-back withheld", count(report.held)],
      ["Rejected", count(report.rejected)],
    ]),
  );
}
