// Chooses the page by the address, and refreshes it every second.

/** @import { View } from "./types.js" */
import { ApiError, callApi, describe, forgetToken, get, isExpected, takeToken } from "./api.js";
import { h, section } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage, waitingJobs } from "./jobs.js";
import { limitsPage } from "./limits.js";
import { gpuMap } from "./map.js";
import { models } from "./models.js";

const REFRESH_MS = 1000;
const THEME = "neap-theme";

/** @param {string} selector */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** @param {...View} parts @returns {View} */
function stack(...parts) {
  const element = h(
    "div",
    { class: "stack" },
    parts.map((part) => part.element),
  );
  return { element, refresh: async () => void (await Promise.all(parts.map((part) => part.refresh()))) };
}

/** @param {string} page @param {string | undefined} job @returns {View} */
function viewOf(page, job) {
  if (page === "jobs") return job ? jobPage(job) : jobsPage();
  if (page === "models") return models(12, true);
  if (page === "limits") return limitsPage();
  return stack(gpuMap(), models(2, false), waitingJobs());
}

function askToLogIn() {
  forgetToken();
  find("#who").textContent = "";
  find("#leave").hidden = find("#trouble").hidden = true;
  const advice = h("p", {}, "Run ", h("code", {}, "neap dashboard"), ", and open the link that it prints.");
  find("main").replaceChildren(section("Log in", advice));
}

/** @type {View | undefined} */
let current;

async function open() {
  takeToken();
  const [, page = "", job] = location.hash.split("/");
  const view = (current = viewOf(page, job));
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#/${page}` ? "page" : null;
  }
  find("main").replaceChildren(view.element);
  let isKnown = false;
  while (view === current) {
    try {
      if (!isKnown) {
        /** @type {{user: string, administrator: boolean}} */
        const { user, administrator } = await get("status");
        find("#who").textContent = administrator ? `${user}, administrator` : user;
        find("#leave").hidden = false;
        isKnown = true;
      }
      if (!document.hidden) await view.refresh();
      find("#trouble").hidden = true;
    } catch (error) {
      if (view !== current) return;
      if (error instanceof ApiError && error.status === 401) return askToLogIn();
      const isUnknown = error instanceof ApiError && error.status === 404;
      const text = isUnknown ? describe(error) : `This page is not up to date: ${describe(error)}. Still trying.`;
      if (find("#trouble").textContent !== text) find("#trouble").textContent = text;
      find("#trouble").hidden = false;
      if (!isExpected(error)) console.error(error);
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

const root = document.documentElement;
root.dataset.theme = localStorage.getItem(THEME) ?? "";
find("#theme").addEventListener("click", () => {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem(THEME, (root.dataset.theme = isDark ? "light" : "dark"));
});
find("#leave").addEventListener("click", async () => {
  current = undefined;
  // The link in the browser's history must stop working too. If this fails, the token still expires.
  await get("status")
    .then(({ token }) => callApi(`tokens/${token}`, { method: "DELETE" }))
    .catch(() => {});
  askToLogIn();
});
addEventListener("hashchange", () => {
  void open();
  find("main").focus({ preventScroll: true });
  scrollTo(0, 0);
});
void open();
