// Lists of jobs that the user narrows: all jobs, and an array's elements.

/** @import { View } from "./types.js" */
import { keepInAddress } from "./address.js";
import { h, section } from "./dom.js";
import { jobList, WAITING } from "./jobs.js";

const PAGE_SIZE = 50;
/** @type {Record<string, Record<string, string>>} */
const STATES = {
  unfinished: {},
  waiting: WAITING,
  running: { state: "starting,running,stopping" },
  paused: { state: "paused" },
  finished: { state: "succeeded,failed,cancelled", newest_first: "true" },
  succeeded: { state: "succeeded", newest_first: "true" },
  failed: { state: "failed", newest_first: "true" },
  cancelled: { state: "cancelled", newest_first: "true" },
  all: { all: "true", newest_first: "true" },
};

/** @param {string} usual */
function stateMenu(usual) {
  const options = Object.keys(STATES).map((name) => h("option", { selected: name === usual }, name));
  return h("select", {}, options);
}

/** @returns {View} */
export function jobsPage() {
  const show = stateMenu("unfinished");
  const search = h("input", { type: "search", placeholder: "Name, user or bank", maxlength: 256 });
  const query = () => ({ ...STATES[show.value], search: search.value });
  const list = jobList("after", PAGE_SIZE, query, "No job matches.");
  keepInAddress({ show, search }, list.restart);
  const filters = h("div", { class: "row" }, h("label", {}, "Show", show), h("label", {}, "Search", search));
  return { element: section("Jobs", filters, list.element), refresh: list.refresh };
}

/** @param {() => string} array Gives the array's id. @returns {View} */
export function elementsPart(array) {
  const show = stateMenu("all");
  // With `id`, only the array's own part of the archive is read.
  const query = () => ({ ...STATES[show.value], array: array(), id: array(), newest_first: "false" });
  const list = jobList("after", PAGE_SIZE, query, "No element matches.");
  keepInAddress({ show }, list.restart);
  return { element: section("Elements", h("label", {}, "Show", show), list.element), refresh: list.refresh };
}
