// The router. It shows the page that the URL's fragment names.

import { messageOf } from "./api.js";
import { deadLettersPage } from "./dead-letters.js";
import { byId, h, replace } from "./dom.js";
import { entriesPage, entryEditor } from "./entries.js";
import { jobPage } from "./job.js";
import { jobEditor } from "./job-editor.js";
import { overviewPage } from "./overview.js";
import { needsToken, showShell, signInPage } from "./shell.js";
import { keepPolling, poll, store } from "./store.js";
import { button, confirmed, emptyState, linkButton } from "./widgets.js";

/** @type {(segments: string[]) => Page | Promise<Page>} */
function pageAt([section, first, second]) {
  switch (section) {
    case "":
      return overviewPage();
    case "jobs":
      return second === "edit" ? jobEditor(first) : jobPage(first);
    case "dead-letters":
      return deadLettersPage(first);
    case "new-job":
      return jobEditor();
    case "inputs":
    case "outputs": {
      const side = section === "inputs" ? "input" : "output";
      return second ? entryEditor(side, first, second) : entriesPage(side);
    }
    case "new-input":
      return entryEditor("input");
    case "new-output":
      return entryEditor("output");
  }
  throw new Error("there is no such page");
}

/** @type {Page | undefined} */
let page;
/** An editor with unsaved changes, which is shown again after the user signs in. @type {Page | undefined} */
let interrupted;
let shownHash = location.hash;
let isSigningIn = false;
/** Counts the calls of open, so that a slow page cannot replace a later one. */
let openCount = 0;

const routeSegments = () => shownHash.replace(/^#\/?/, "").split("/");

/** @param {unknown} error */
function failedPage(error) {
  const actions = [linkButton("Show all jobs", "#/"), button("Try again", open)];
  return { title: "Error", element: emptyState("This page cannot be shown", `${messageOf(error)}.`, actions) };
}

async function open() {
  openCount++;
  const thisOpen = openCount;
  if (shownHash !== location.hash) interrupted = undefined;
  else if (needsToken() && page?.isDirty?.()) interrupted = page;
  page = undefined;
  shownHash = location.hash;
  isSigningIn = needsToken();
  showShell(routeSegments()[0]);
  replace(byId("main"), h("p", { class: "empty" }, "Loading…"));
  /** @type {Page} */
  let next;
  try {
    next = isSigningIn ? signInPage() : (interrupted ?? (await pageAt(routeSegments().map(decodeURIComponent))));
  } catch (error) {
    next = failedPage(error);
  }
  if (thisOpen !== openCount) return;
  page = next;
  if (page === interrupted) interrupted = undefined;
  document.title = `${page.title} · couchflow`;
  replace(byId("main"), page.element);
  void page.refresh?.();
  if (isSigningIn) page.element.querySelector("input")?.focus();
  else if (thisOpen > 1) byId("main").focus({ preventScroll: true });
  scrollTo(0, 0);
}

store.onChange = () => {
  showShell(routeSegments()[0]);
  const isReady = store.now > 0 || needsToken();
  const signInChanged = needsToken() !== isSigningIn && (store.failure === null || needsToken());
  if (!isReady) replace(byId("main"));
  else if (openCount === 0 || signInChanged) void open();
  else if (store.failure === null) void page?.refresh?.();
};

addEventListener("hashchange", async () => {
  if (location.hash === shownHash || openCount === 0) return;
  if (page?.isDirty?.() && !(await confirmed("Leave without saving?", "Your changes will be lost.", "Leave"))) {
    location.hash = shownHash;
    return;
  }
  for (const dialog of document.querySelectorAll("dialog")) dialog.close("");
  await open();
});
addEventListener("beforeunload", (event) => {
  if (page?.isDirty?.()) event.preventDefault();
});
document.addEventListener("visibilitychange", () => {
  if (!document.hidden) void poll();
});
void keepPolling();
