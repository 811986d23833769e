// Lists of jobs, with the reason why each waits.

/** @import { Explanation, Job, View } from "./types.js" */
import { get } from "./api.js";
import { badge, counted, h, roughly, rounded, section, show, table } from "./dom.js";
import { pager, inBackground } from "./paging.js";

const REASON_CACHE_MS = 10_000;
const STATES = {
  unfinished: {},
  waiting: { state: "held,queued" },
  running: { state: "starting,running,stopping" },
  paused: { state: "paused" },
  finished: { state: "succeeded,failed,cancelled", newest_first: "true", recent: "true" },
  failed: { state: "failed", newest_first: "true", recent: "true" },
};

/** @param {Job} job */
export const labelOf = (job) => (job.element ? `${job.element.array}_${job.element.index}` : `${job.id}`);
/** @param {Job} job */
export const isWaiting = (job) => job.state === "held" || job.state === "queued" || Boolean(job.array?.waiting);

/** @param {Job} job */
export function kindOf(job) {
  return job.array ? "array" : job.request.preemptible ? "preemptible" : job.kind;
}

/** @param {NonNullable<Job["array"]>} array */
export function describeArray(array) {
  const stages = /** @type {const} */ (["running", "waiting", "paused", "succeeded", "failed", "cancelled"]);
  return stages
    .filter((stage) => array[stage] > 0)
    .map((stage) => `${array[stage]} ${stage}`)
    .join(", ");
}

/** @param {Job} job */
export function runTime({ state, started_at, finished_at }) {
  const end = finished_at ? Date.parse(finished_at) : ["running", "stopping"].includes(state) && Date.now();
  return started_at && end ? roughly((end - Date.parse(started_at)) / 1000) : "";
}

/** @param {Job} job @param {string | undefined} reason */
function drawRow(job, reason) {
  const { gpus, gpu_fraction, nodes, min_replicas, max_replicas } = job.request;
  const each = gpus * (gpu_fraction ?? 1) * (nodes ?? 1);
  const range = `${rounded(each * (min_replicas ?? 0))}–${rounded(each * (max_replicas ?? 0))}`;
  const size = job.kind === "inference" ? `${rounded(job.gpus)} (${range})` : rounded(each);
  const progress = job.array
    ? describeArray(job.array)
    : job.serving && job.state === "running"
      ? counted(job.replicas, "replica")
      : job.message;
  const notes = isWaiting(job) ? [job.array && progress, reason ?? job.holds.join(", ")] : [progress];
  const link = h("a", { href: `#/jobs/${job.id}` }, labelOf(job));
  const cells = [
    link,
    job.name,
    job.user,
    job.bank,
    kindOf(job),
    badge(job.state),
    job.array ? `${size} each` : size,
    runTime(job),
  ];
  return { key: job.id, cells: [...cells, notes.filter(Boolean).join("; ")] };
}

/** @param {number} size @param {() => Record<string, string>} query @param {string} ifEmpty */
export function jobList(size, query, ifEmpty) {
  const rows = h("div", { class: "jobs" });
  const pages = pager(size, inBackground(refresh));
  /** A cache of reasons, since explaining costs the coordinator more than listing. @type {Map<string, {text: string, at: number}>} */
  const reasons = new Map();
  const keyOf = (/** @type {Job} */ job) => `${job.id} ${job.state} ${job.holds}`;
  /** @type {Job[]} */
  let shown = [];

  function draw() {
    const headings = ["ID", "Name", "User", "Bank", "Kind", "State", "GPUs", "Time", "Note"];
    show(
      rows,
      table(
        headings,
        shown.map((job) => drawRow(job, reasons.get(keyOf(job))?.text)),
        ifEmpty,
      ),
    );
  }

  async function refresh() {
    shown = (await pages.read({ fold: "true", ...query() })) ?? shown;
    draw();
    const waiting = new Map(shown.filter(isWaiting).map((job) => [keyOf(job), job.id]));
    for (const key of reasons.keys()) if (!waiting.has(key)) reasons.delete(key);
    const stale = [...waiting].filter(([key]) => (reasons.get(key)?.at ?? 0) < Date.now() - REASON_CACHE_MS);
    await Promise.all(
      stale.map(async ([key, id]) => {
        /** @type {Explanation} */
        const why = await get(`jobs/${id}/why`);
        const causes = why.reasons.filter((reason) => reason.code !== "status");
        reasons.set(key, { text: causes.map((reason) => reason.message).join("; "), at: Date.now() });
      }),
    );
    draw();
  }
  return { element: h("div", { class: "stack" }, rows, pages.element), refresh, rewind: pages.rewind };
}

/** @returns {View} */
export function waitingJobs() {
  const { element, refresh } = jobList(10, () => STATES.waiting, "Nothing is waiting.");
  return { element: section("Waiting", element), refresh };
}

/** @returns {View} */
export function jobsPage() {
  const state = h(
    "select",
    {},
    Object.keys(STATES).map((name) => h("option", {}, name)),
  );
  const [user, bank, name] = [0, 1, 2].map(() => h("input", { type: "search", size: 12 }));
  const query = () => {
    const typed = {
      user: user.value.trim(),
      bank: bank.value.trim(),
      name: name.value.trim() && `*${name.value.trim()}*`,
    };
    const chosen = STATES[/** @type {keyof typeof STATES} */ (state.value)];
    return { ...chosen, ...Object.fromEntries(Object.entries(typed).filter(([, text]) => text)) };
  };
  const list = jobList(50, query, "No job matches. Finished jobs are listed here until they are archived.");
  const labelled = Object.entries({ Show: state, User: user, Bank: bank, Name: name });
  const filters = h(
    "div",
    { class: "row" },
    labelled.map(([word, field]) => h("label", {}, word, field)),
  );
  filters.addEventListener("input", () => (list.rewind(), inBackground(list.refresh)()));
  return { element: section("Jobs", filters, list.element), refresh: list.refresh };
}
