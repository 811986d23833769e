// Lists of jobs, with the reason why each waits.

/** @import { Explanation, Job, View } from "./types.js" */
import { ApiError, get } from "./api.js";
import { now } from "./clock.js";
import { badge, counted, h, roughly, rounded, section, show, table } from "./dom.js";
import { pager, inBackground } from "./paging.js";

const REASON_CACHE_MS = 10_000;
/** A list that may read the whole archive is read for only one part in this many of the time. */
const REST_FACTOR = 10;
const MAX_REST_MS = 60_000;
export const WAITING = { state: "held,queued" };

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
  const end = finished_at ? Date.parse(finished_at) : ["running", "stopping"].includes(state) && now();
  return started_at && end ? roughly((end - Date.parse(started_at)) / 1000) : "";
}

/** A job keeps the message of a stop until it has another. @param {Job} job */
export const hasOldMessage = (job) =>
  ["starting", "running", "paused"].includes(job.state) || (isWaiting(job) && job.attempt > 0);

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
      : job.message && `${hasOldMessage(job) ? "earlier: " : ""}${job.message}`;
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

/** @param {Record<string, string>} query */
const readsArchive = ({ id, all, state = "" }) => !id && (Boolean(all) || /succeeded|failed|cancelled/.test(state));

/**
 * @param {string} setting The name of its page in the address.
 * @param {number} size @param {() => Record<string, string>} query @param {string} ifEmpty
 */
export function jobList(setting, size, query, ifEmpty) {
  const rows = h("div", { class: "jobs" });
  const pages = pager(setting, size, reload);
  /** A cache of reasons, since explaining costs the coordinator more than listing. @type {Map<string, {text: string, at: number}>} */
  const reasons = new Map();
  const keyOf = (/** @type {Job} */ job) => `${job.id} ${job.state} ${job.holds}`;
  /** @type {Job[]} */
  let shown = [];
  /** When to read the list again. */
  let due = 0;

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

  /** Returns whether it has drawn any job. */
  async function read() {
    const [start, asked] = [performance.now(), query()];
    due = Infinity;
    try {
      const jobs = await pages.read({ fold: "true", ...asked });
      if (!jobs) return false;
      shown = jobs;
      due = readsArchive(asked) ? start + Math.min(REST_FACTOR * (performance.now() - start), MAX_REST_MS) : 0;
      draw();
    } catch (error) {
      due = 0;
      if (!(error instanceof ApiError && error.status === 400)) throw error;
      shown = [];
      show(rows, h("p", { class: "refusal" }, `Could not list them: ${error.message}.`));
    }
    rows.ariaBusy = null;
    return shown.length > 0;
  }

  function reload() {
    [due, rows.ariaBusy] = [0, "true"];
    void inBackground(refresh)();
  }

  async function refresh() {
    if (performance.now() < due || !(await read())) return;
    const waiting = new Map(shown.filter(isWaiting).map((job) => [keyOf(job), job.id]));
    for (const key of reasons.keys()) if (!waiting.has(key)) reasons.delete(key);
    const stale = [...waiting].filter(
      ([key]) => (reasons.get(key)?.at ?? -Infinity) < performance.now() - REASON_CACHE_MS,
    );
    await Promise.all(
      stale.map(async ([key, id]) => {
        /** @type {Explanation} */
        const why = await get(`jobs/${id}/why`);
        const causes = why.reasons.filter((reason) => reason.code !== "status");
        reasons.set(key, { text: causes.map((reason) => reason.message).join("; "), at: performance.now() });
      }),
    );
    if (stale.length > 0) draw();
  }
  return {
    element: h("div", { class: "stack" }, rows, pages.element),
    refresh,
    restart: () => (pages.rewind(), reload()),
  };
}

/** @returns {View} */
export function waitingJobs() {
  const { element, refresh } = jobList("waiting", 10, () => WAITING, "Nothing is waiting.");
  return { element: section("Waiting", element), refresh };
}
