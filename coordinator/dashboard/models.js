// A card for each inference job.

/** @import { JobDetail, View } from "./types.js" */
import { get } from "./api.js";
import { chart } from "./chart.js";
import { badge, counted, h, section, show } from "./dom.js";
import { pager, inBackground } from "./paging.js";

/** @param {JobDetail} job */
export function describeSize({ replicas, gpus, request, serving }) {
  const range = `range ${request.min_replicas} to ${request.max_replicas}`;
  return `${counted(replicas, "replica")} on ${counted(gpus, "GPU")}, ${serving?.ready_replicas ?? 0} ready; ${range}`;
}

/** @param {JobDetail} job */
function drawCard(job) {
  const title = h("h2", {}, h("a", { href: `#/jobs/${job.id}` }, job.name));
  const head = h(
    "div",
    { class: "row" },
    title,
    badge(job.state),
    h("span", { class: "quiet" }, job.user),
    h("span", { class: "end" }, describeSize(job)),
  );
  return h("section", { "aria-label": job.name, "data-key": job.id }, head, chart(job));
}

/** @param {number} size @param {boolean} isWholePage @returns {View} */
export function models(size, isWholePage) {
  const cards = h("div", { class: "cards" });
  const pages = pager("models", size, inBackground(refresh));
  const element = h("div", { class: "stack" }, cards, pages.element);

  async function refresh() {
    const jobs = await pages.read({ kind: "inference" });
    if (!jobs) return;
    /** @type {JobDetail[]} */
    const details = await Promise.all(jobs.map((job) => get(`jobs/${job.id}`)));
    const none = section(
      "Models",
      h("p", { class: "quiet" }, "No model is being served. ", h("code", {}, "neap serve"), " starts one."),
    );
    show(cards, details.length > 0 ? details.map(drawCard) : none);
    element.hidden = !isWholePage && details.length === 0 && Boolean(pages.element.hidden);
  }
  return { element, refresh };
}
