// One job: what it is, why it waits, what has happened to it, and what it has written.

/** @import { Explanation, JobDetail, Task, Text, View } from "./types.js" */
import { ApiError, get } from "./api.js";
import { chart } from "./chart.js";
import { controls } from "./controls.js";
import { andMore, badge, counted, h, localTime, roughly, section, show, table } from "./dom.js";
import { describeIdle, drawEfficiency, idleTime } from "./efficiency.js";
import { describeArray, hasOldMessage, isWaiting, kindOf, labelOf, runTime } from "./jobs.js";
import { describeSize } from "./models.js";
import { culprit, output } from "./output.js";
import { inBackground } from "./paging.js";
import { elementsPart } from "./search.js";

const MAX_ROWS = 50;
/** The statuses for a reference that names no job, or several. */
const UNKNOWN_JOB = [400, 404, 409];

/** @param {Text} text */
const decode = (text) => (typeof text === "string" ? text : new TextDecoder().decode(new Uint8Array(text)));
/** @param {Text} word */
const quote = (word) =>
  /^[\w@%+=:,./-]+$/.test(decode(word)) ? decode(word) : `'${decode(word).replaceAll("'", "'\\''")}'`;

/** @param {JobDetail} job @param {Explanation | null} why */
function drawFacts(job, why) {
  const { gpus, gpu_fraction, cores, nodes, time } = job.request;
  const each = `${counted(gpus * (gpu_fraction ?? 1), "GPU")} and ${counted(cores, "core")}`;
  const reasons = why?.reasons.filter((reason) => reason.code !== "status") ?? [];
  const facts = {
    [isWaiting(job) ? "Why it waits" : job.serving ? "Why this size" : "Why"]:
      reasons.length > 0 &&
      reasons.map(({ message, remedy }) =>
        h("div", {}, message, remedy && h("div", { class: "quiet" }, `To clear it: ${remedy}`)),
      ),
    [hasOldMessage(job) ? "Earlier" : "Message"]: job.message,
    Idle: job.idle && [`for ${idleTime(job.idle)}`, describeIdle(job.idle)].filter(Boolean).join("; "),
    "Exit code": job.exit_code?.toString(),
    User: `${job.user}, in the bank ${job.bank}`,
    "Asks for": nodes ? `${counted(nodes, "node")} with ${each}` : `${each} for each replica`,
    "Run time": runTime(job),
    "Time limit": time,
    Indices: job.array && `${job.array.indices}: ${describeArray(job.array)}`,
    Unsuccessful: job.unsuccessful && `the elements numbered ${job.unsuccessful}`,
    Array: job.element && h("a", { href: `#/jobs/${job.element.array}` }, `job ${job.element.array}`),
    Endpoint: job.endpoint,
    Command: job.command && h("code", {}, job.command.map(quote).join(" ")),
    Folder: job.directory && h("code", {}, decode(job.directory)),
  };
  return Object.entries(facts).flatMap(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : []));
}

/** @param {JobDetail} job */
function drawParts(job) {
  const history = job.history.map(({ at, event, detail }, key) => ({
    key,
    cells: [localTime(at), event, detail],
  }));
  const failed = culprit(job);
  const place = (/** @type {Task} */ task) => (task === failed ? 0 : task.exit ? 2 : 1);
  const tasks = job.tasks.toSorted((one, other) => place(one) - place(other) || other.attempt - one.attempt);
  const taskRows = tasks.slice(0, MAX_ROWS).map(({ id, index, attempt, tier, state, node, simulated, gpus, exit }) => {
    const ending = [exit?.code, exit?.message].filter((part) => part !== null && part !== undefined).join(": ");
    return {
      key: id,
      cells: [index, attempt, tier, badge(state), simulated ? `${node} (simulated)` : node, gpus.join(", "), ending],
    };
  });
  const gpuRows = (job.gpu_use ?? []).map(({ node, index, utilisation, mean_utilisation, idle_seconds }) => {
    const note = idle_seconds !== null && [badge("idle"), ` held, with no work for ${roughly(idle_seconds)}`];
    return { key: `${node}:${index}`, cells: [`${node}:${index}`, `${utilisation}%`, `${mean_utilisation}%`, note] };
  });
  const taskHeadings = [
    job.kind === "inference" ? "Replica" : "Rank",
    "Attempt",
    "Tier",
    "State",
    "Node",
    "GPUs",
    "Exit",
  ];
  return [
    job.kind === "inference" && section("Replicas", h("p", {}, describeSize(job)), chart(job)),
    job.efficiency && drawEfficiency(job.efficiency),
    section(
      "History",
      h("div", { class: "noted" }, table(["Time", "Event", "Detail"], history.reverse(), "Nothing is recorded.")),
    ),
    tasks.length > 0 && section("Tasks", table(taskHeadings, taskRows, ""), andMore(tasks, MAX_ROWS)),
    gpuRows.length > 0 && section("GPU utilisation", table(["GPU", "Now", "Mean", "Note"], gpuRows, "")),
  ];
}

/** @param {string} reference @returns {View} */
export function jobPage(reference) {
  const [title, facts, parts] = [h("div", { class: "row" }), h("dl"), h("div", { class: "stack" })];
  const [buttons, written] = [controls(inBackground(refreshJob)), output()];
  const elements = elementsPart(() => reference);
  const found = h(
    "div",
    { class: "stack", hidden: true },
    h("section", { "aria-label": "Job" }, title, facts, buttons.element),
    elements.element,
    written.element,
    parts,
  );
  const missing = h("div", { hidden: true });
  /** @type {View} */
  const view = { title: `Job ${reference}`, element: h("div", {}, found, missing), refresh };
  written.element.hidden = true;
  let asked = 0;

  async function refreshJob() {
    const turn = ++asked;
    /** @type {JobDetail} */
    const job = await get(`jobs/${encodeURIComponent(reference)}`);
    /** @type {Explanation | null} */
    const why = job.finished_at ? null : await get(`jobs/${job.id}/why`);
    // A reply from before a button was pressed must not bring the button back.
    if (turn !== asked) return job;
    reference = `${job.id}`;
    view.title = `${job.name} (job ${labelOf(job)}, ${job.state})`;
    show(
      title,
      h("h1", {}, job.name),
      badge(job.state),
      h("span", { class: "quiet" }, `job ${labelOf(job)}, ${kindOf(job)}`),
    );
    show(facts, drawFacts(job, why));
    show(parts, drawParts(job));
    buttons.refresh(job);
    [found.hidden, missing.hidden, elements.element.hidden] = [false, true, !job.array];
    return job;
  }

  async function refresh() {
    try {
      const job = await refreshJob();
      await (job.array ? elements.refresh() : written.refresh(job));
    } catch (error) {
      if (!(error instanceof ApiError && UNKNOWN_JOB.includes(error.status))) throw error;
      show(missing, section("No such job", h("p", {}, `Could not open it: ${error.message}.`)));
      [found.hidden, missing.hidden] = [true, false];
    }
  }
  return view;
}
