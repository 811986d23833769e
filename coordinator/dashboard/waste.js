// Jobs whose GPUs do nothing, and the GPU-hours that each user or bank held, used and left idle.

/** @import { Job, UsageRecord, View } from "./types.js" */
import { keepInAddress } from "./address.js";
import { get } from "./api.js";
import { now } from "./clock.js";
import { andMore, badge, counted, h, section, show, table } from "./dom.js";
import { describeIdle, idleTime } from "./efficiency.js";
import { labelOf } from "./jobs.js";

const MAX_ROWS = 100;
const DAY_MS = 86_400_000;
/** Usage has a record for each association and day, so it is large, and changes slowly. */
const USAGE_REFRESHES = 10;
const PERIODS = { 7: "the last 7 days", 1: "today", 30: "the last 30 days" };

/** @typedef {Record<"held" | "busy" | "idle" | "lent" | "wonBack", number>} Hours */

/** @param {number} hours */
const figure = (hours) => hours.toLocaleString("en", { maximumFractionDigits: hours < 100 ? 2 : 0 });

/** @param {Job[]} jobs */
function drawIdle(jobs) {
  const rows = jobs.slice(0, MAX_ROWS).map((job) => ({
    key: job.id,
    cells: [
      h("a", { href: `#/jobs/${job.id}` }, labelOf(job)),
      job.name,
      job.user,
      counted(job.gpus, "GPU"),
      job.idle && idleTime(job.idle),
      job.idle && [badge(job.idle.stage), " ", describeIdle(job.idle)],
    ],
  }));
  const headings = ["Job", "Name", "User", "Holds", "Idle for", "Note"];
  const shown = h("div", { class: "noted" }, table(headings, rows, "No job is idle."));
  return section("Idle jobs", shown, andMore(jobs, MAX_ROWS));
}

/** @param {UsageRecord[]} records @returns {Hours} */
function addUp(records) {
  const sum = (/** @type {(record: UsageRecord) => number} */ of) => records.reduce((all, each) => all + of(each), 0);
  return {
    held: sum((each) => each.guaranteed_gpu_hours + each.preemptible_gpu_hours + each.surplus_gpu_hours),
    busy: sum((each) => each.busy_gpu_hours),
    idle: sum((each) => each.idle_gpu_hours),
    lent: sum((each) => each.surplus_gpu_hours),
    wonBack: sum((each) => each.busy_surplus_gpu_hours),
  };
}

/** @param {Hours} hours */
function idleShare({ busy, idle }) {
  if (busy + idle === 0) return h("span", { class: "quiet" }, "not measured");
  const [share, fill] = [(100 * idle) / (busy + idle), h("span", { class: "fill" })];
  fill.style.width = `${share}%`;
  return h("span", { class: "gauge full" }, `${Math.round(share)}%`, h("span", { class: "track" }, fill));
}

/** @param {UsageRecord[]} records @param {"user" | "bank"} by */
function drawUsage(records, by) {
  const groups = [...Map.groupBy(records, (record) => record[by])].map(([name, own]) => ({ name, ...addUp(own) }));
  const holders = groups.filter((each) => each.held > 0).sort((a, b) => b.idle - a.idle || b.held - a.held);
  const rows = holders.slice(0, MAX_ROWS).map((each) => ({
    key: each.name,
    cells: [each.name, ...[each.held, each.busy, each.idle].map(figure), idleShare(each)],
  }));
  const { held, busy, idle, lent, wonBack } = addUp(records);
  const unmeasured = figure(Math.max(0, held - busy - idle));
  const headings = [by === "user" ? "User" : "Bank", "Held", "Busy", "Idle", "Idle share"];
  return [
    held > 0 &&
      h(
        "p",
        {},
        `Of ${figure(held)} held, ${figure(busy)} were busy, ${figure(idle)} idle and ${unmeasured} not measured.`,
      ),
    lent > 0 &&
      h(
        "p",
        {},
        `Models were lent ${figure(lent)} that nobody held, and won back ${figure(wonBack)} by working on them.`,
      ),
    table(headings, rows, "No GPU was held in this time."),
    andMore(holders, MAX_ROWS),
  ];
}

/** @returns {View} */
export function wastePage() {
  const option = (/** @type {string} */ value, words = value) => h("option", { value }, words);
  const by = h("select", {}, option("user"), option("bank"));
  const days = h(
    "select",
    {},
    Object.entries(PERIODS).map(([value, words]) => option(value, words)),
  );
  days.value = "7";
  const [idle, usage] = [h("div"), h("div", { class: "stack" })];
  /** @type {UsageRecord[]} */
  let records = [];
  let refreshes = 0;

  const firstDay = (/** @type {number} */ count) => new Date(now() - (count - 1) * DAY_MS).toISOString().slice(0, 10);
  function draw() {
    const wanted = records.filter((record) => record.date >= firstDay(Number(days.value)));
    show(usage, drawUsage(wanted, by.value === "bank" ? "bank" : "user"));
  }

  keepInAddress({ by, days }, draw);
  const choices = [h("label", { class: "end" }, "By", by), h("label", {}, "In UTC,", days)];
  const head = h("div", { class: "row" }, h("h2", {}, "GPU-hours"), choices);
  return {
    element: h("div", { class: "stack" }, idle, h("section", { "aria-label": "GPU-hours" }, head, usage)),
    async refresh() {
      show(idle, drawIdle(await get("idle-jobs")));
      if (refreshes % USAGE_REFRESHES === 0) records = await get(`usage?since=${firstDay(30)}`);
      refreshes++;
      draw();
    },
  };
}
