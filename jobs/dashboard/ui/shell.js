// The frame around every page: navigation, theme, sign-in and connection notices.

import { ApiError, call, hasToken, messageOf, setToken } from "./api.js";
import { byId, h, update } from "./dom.js";
import { labelled } from "./fields.js";
import { count } from "./format.js";
import { poll, store } from "./store.js";
import { button, buttons, notice } from "./widgets.js";

const themeKey = "couchflow theme";
const root = document.documentElement;
root.dataset.theme = localStorage.getItem(themeKey) ?? "";

const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches);

function switchTheme() {
  root.dataset.theme = isDark() ? "light" : "dark";
  localStorage.setItem(themeKey, root.dataset.theme);
}

export const needsToken = () => store.failure instanceof ApiError && store.failure.needsToken;

/** @param {string} section The first segment of the route. */
export function showShell(section) {
  const deadLetters = store.jobs.reduce((sum, job) => sum + job.state.dead_letters, 0);
  /** @type {(href: string, sections: string[], ...text: Child[]) => HTMLElement} */
  const tab = (href, sections, ...text) => h("a", { href, "aria-current": sections.includes(section) && "page" }, text);
  const signOut = () => {
    setToken(null);
    location.reload();
  };
  update(
    byId("top"),
    h("a", { class: "brand", href: "#/" }, h("img", { src: "ui/icon.svg", alt: "", width: 22, height: 22 }), "couchflow"),
    h(
      "nav",
      { "aria-label": "Sections" },
      tab("#/", ["", "jobs", "new-job"], "Jobs"),
      tab("#/dead-letters", ["dead-letters"], "Dead letters", deadLetters > 0 && h("span", { class: "counter" }, count(deadLetters))),
      tab("#/inputs", ["inputs", "new-input"], "Inputs"),
      tab("#/outputs", ["outputs", "new-output"], "Outputs"),
    ),
    buttons(
      button(isDark() ? "Light theme" : "Dark theme", switchTheme, { kind: "plain", key: "theme" }),
      hasToken() && !needsToken() && button("Sign out", signOut, { kind: "plain" }),
    ),
  );
  update(byId("notices"), connectionNotice());
  byId("main").classList.toggle("stale", store.failure !== null && !needsToken());
}

function connectionNotice() {
  const { failure, now } = store;
  if (needsToken()) return null;
  if (failure instanceof ApiError && (failure.status === 401 || failure.status === 403)) {
    return notice(
      "bad",
      "Access was refused.",
      `${messageOf(failure)}. Sign in to the service, or set its API token, and reload this page.`,
    );
  }
  if (failure !== null) {
    const age = now > 0 ? ` The figures are from ${new Date(now).toLocaleTimeString()}.` : "";
    return notice("bad", "Disconnected.", `${messageOf(failure)}. Check that the process is running; this page keeps trying.${age}`);
  }
  const goOnline = button("Go online", () => call("POST", "api/_online"), { kind: "primary" });
  return !store.online && notice("warn", "All jobs are offline.", "Nothing is read or delivered. ", goOnline);
}

/** @returns {Page} */
export function signInPage() {
  const token = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "current-password" });
  const refusal = h("small", { class: "field-error", role: "alert" });
  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    setToken(token.value.trim());
    await poll();
    refusal.textContent = "That token was refused.";
  }
  const element = h(
    "form",
    { class: "card sign-in", onsubmit },
    h("h1", {}, "Sign in"),
    labelled("API token", token, "token", "This is the worker's COUCHFLOW_API_TOKEN. The browser keeps it until this tab is closed."),
    refusal,
    buttons(h("button", { type: "submit", class: "primary" }, "Sign in")),
  );
  return { title: "Sign in", element };
}
