// Chooses the page by the address, and refreshes it every second.

/** @import { Status, View } from "./types.js" */
import { address } from "./address.js";
import { ApiError, describe, get, isExpected, isLoggedOut } from "./api.js";
import { report } from "./banner.js";
import { find, h } from "./dom.js";
import { jobPage } from "./job.js";
import { waitingJobs } from "./jobs.js";
import { limitsPage } from "./limits.js";
import { hasLink, linkTo, loginPage, logOut, revokeLinks, takeLink, tryLink } from "./login.js";
import { gpuMap } from "./map.js";
import { models } from "./models.js";
import { reservations } from "./reservations.js";
import { jobsPage } from "./search.js";
import { forgetToken, ownToken, shareLogins } from "./tokens.js";
import { wastePage } from "./waste.js";

const REFRESH_MS = 1000;
/** A page's own requests may rightly take long, but the coordinator gives its status at once. */
const STATUS_LATE_MS = 3000;
const THEME = "neap-theme";

/** Each page, by the first part of its address. @type {Record<string, (item: string) => View>} */
const PAGES = {
  "": () => stack("Cluster", gpuMap(), reservations(), models(2, false), waitingJobs()),
  jobs: (job) => (job ? jobPage(job) : stack("Jobs", jobsPage())),
  models: () => stack("Models", models(12, true)),
  limits: () => stack("Limits", limitsPage()),
  waste: () => stack("Waste", wastePage()),
};

/** Counts the pages that have been opened, so that an earlier one knows to stop. */
let opened = 0;
/** @type {Status | undefined} */
let caller;

const pause = () => new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
/** @param {string} cause */
const outOfDate = (cause) => `This page is not up to date: ${cause}. Still trying.`;

/** @param {string} title @param {...View} parts @returns {View} */
function stack(title, ...parts) {
  const element = h(
    "div",
    { class: "stack" },
    parts.map((part) => part.element),
  );
  return { title, element, refresh: async () => void (await Promise.all(parts.map((part) => part.refresh()))) };
}

/** @param {string | undefined} title */
function setTitle(title) {
  document.title = `${title} · neap`;
}

/** @param {Status | undefined} status */
function setCaller(status) {
  caller = status;
  const words = status ? `${status.user}${status.administrator ? ", administrator" : ""}` : "";
  if (find("#who").textContent !== words) find("#who").textContent = words;
  find("#leave").hidden = find("#open").hidden = !status;
}

function askToLogIn() {
  opened++;
  setCaller(undefined);
  report("page", null);
  report("coordinator", null);
  setTitle("Log in");
  find("main").replaceChildren(loginPage());
}

/** @param {unknown} error */
function explain(error) {
  if (!isExpected(error)) console.error(error);
  if (!(error instanceof ApiError && error.leader)) return outOfDate(describe(error));
  const link = h("a", { href: linkTo(error.leader) }, `Go on at ${error.leader}`);
  return ["This page is not up to date: this coordinator is a standby. ", link];
}

/**
 * Takes a step of the page that is open now, and reports how it went.
 * @param {"page" | "coordinator"} source @param {() => Promise<string | void>} step Returns what is wrong, if anything.
 */
async function attempt(source, step) {
  const turn = opened;
  try {
    const problem = await step();
    if (turn === opened) report(source, problem ? outOfDate(problem) : null);
  } catch (error) {
    if (turn !== opened) return;
    if (!isLoggedOut(error)) return report(source, explain(error));
    forgetToken();
    askToLogIn();
  }
}

/** Repeats a step until another page is opened. @type {typeof attempt} */
async function repeat(source, step) {
  for (const turn = opened; turn === opened; await pause()) if (!document.hidden) await attempt(source, step);
}

/** Reports an outage while a step is still waiting. @template T @param {Promise<T>} step */
function unlessLate(step) {
  const turn = opened;
  const complain = () => turn === opened && report("coordinator", outOfDate("the coordinator does not answer"));
  const timer = setTimeout(complain, STATUS_LATE_MS);
  return step.finally(() => clearTimeout(timer));
}

async function checkStatus() {
  const turn = opened;
  /** @type {Status} */
  const status = await unlessLate(get("status"));
  if (turn === opened) setCaller(status);
  if (!status.leading) return "the coordinator is a standby, or cannot write its journal";
}

async function open(previous = "") {
  const turn = ++opened;
  report("page", null);
  report("link", null);
  takeLink(previous);
  while (hasLink()) {
    setCaller(undefined);
    find("main").replaceChildren();
    await attempt("coordinator", () => unlessLate(tryLink()));
    if (hasLink()) await pause();
    if (turn !== opened) return;
  }
  const { page, item } = address();
  const known = Object.hasOwn(PAGES, page) ? page : "";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#/${known}` ? "page" : null;
  }
  if (!ownToken()) return askToLogIn();
  const view = PAGES[known](item);
  setTitle(view.title);
  find("main").replaceChildren(view.element);
  void repeat("coordinator", checkStatus);
  void repeat("page", () => view.refresh().then(() => void (turn === opened && setTitle(view.title))));
}

const root = document.documentElement;
root.dataset.theme = localStorage.getItem(THEME) ?? "";
find("#theme").addEventListener("click", () => {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME, (root.dataset.theme = isDark ? "light" : "dark"));
});
find("#open").addEventListener("submit", (event) => {
  event.preventDefault();
  const field = /** @type {HTMLInputElement} */ (find("#open input"));
  if (field.value.trim()) location.hash = `#/jobs/${encodeURIComponent(field.value.trim())}`;
  field.value = "";
});
find("#leave").addEventListener("click", () => {
  logOut(caller?.token ?? null);
  history.replaceState(null, "", "#/");
  askToLogIn();
  void revokeLinks();
});
addEventListener("hashchange", ({ oldURL }) => {
  void open(new URL(oldURL).hash);
  find("main").focus({ preventScroll: true });
  scrollTo(0, 0);
});
shareLogins(() => void open());
void open();
for (; ; await pause()) await revokeLinks();
