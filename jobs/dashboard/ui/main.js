// Shows the page that the address's fragment names.

import { messageOf } from "./api.js";
import { byId, h, replace } from "./dom.js";
import { entriesPage, entryEditor } from "./entries.js";
import { jobPage } from "./job.js";
import { jobEditor } from "./job-editor.js";
import { lettersPage } from "./letters.js";
import { overviewPage } from "./overview.js";
import { showShell, signInPage, wantsToken } from "./shell.js";
import { keepPolling, poll, store } from "./store.js";
import { button, confirmed, empty, linkButton } from "./widgets.js";

/** @type {(steps: string[]) => Page | Promise<Page>} */
function pageAt([section, first, second]) {
  switch (section) {
    case "":
      return overviewPage();
    case "jobs":
      return second === "edit" ? jobEditor(first) : jobPage(first);
    case "dead-letters":
      return lettersPage(first);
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
/** An editor that signing in has interrupted. @type {Page | undefined} */
let interrupted;
let [shownHash, isSigningIn, opened] = [location.hash, false, 0];

const steps = () => shownHash.replace(/^#\/?/, "").split("/");

/** @param {unknown} error */
function failedPage(error) {
  const actions = [linkButton("Show all jobs", "#/"), button("Try again", open)];
  return { title: "Error", element: empty("This page cannot be shown", `${messageOf(error)}.`, actions) };
}

async function open() {
  const turn = ++opened;
  if (shownHash !== location.hash) interrupted = undefined;
  else if (wantsToken() && page?.isDirty?.()) interrupted = page;
  [page, shownHash, isSigningIn] = [undefined, location.hash, wantsToken()];
  showShell(steps()[0]);
  replace(byId("main"), h("p", { class: "empty" }, "Loading…"));
  /** @type {Page} */
  let next;
  try {
    next = isSigningIn ? signInPage() : (interrupted ?? (await pageAt(steps().map(decodeURIComponent))));
  } catch (error) {
    next = failedPage(error);
  }
  if (turn !== opened) return;
  page = next;
  if (page === interrupted) interrupted = undefined;
  document.title = `${page.title} · couchflow`;
  replace(byId("main"), page.element);
  void page.refresh?.();
  if (isSigningIn) page.element.querySelector("input")?.focus();
  else if (turn > 1) byId("main").focus({ preventScroll: true });
  scrollTo(0, 0);
}

store.onChange = () => {
  showShell(steps()[0]);
  const isReady = store.now > 0 || wantsToken();
  if (!isReady) replace(byId("main"));
  else if (opened === 0 || (wantsToken() !== isSigningIn && (store.failure === null || wantsToken()))) void open();
  else if (store.failure === null) void page?.refresh?.();
};

addEventListener("hashchange", async () => {
  if (location.hash === shownHash || opened === 0) return;
  if (page?.isDirty?.() && !(await confirmed("Leave without saving?", "Your changes are lost.", "Leave"))) {
    location.hash = shownHash;
    return;
  }
  for (const dialog of document.querySelectorAll("dialog")) dialog.close("");
  await open();
});
addEventListener("beforeunload", (event) => page?.isDirty?.() && event.preventDefault());
document.addEventListener("visibilitychange", () => document.hidden || poll());
void keepPolling();
