// What is wrong with a node or a GPU, in words.

/** @import { GpuTile, NodeTile } from "./types.js" */
import { andMore, badge, h, jobLinks, roughly, table } from "./dom.js";

const MAX_ROWS = 20;
/** For the states that come without a reason. @type {Record<string, string>} */
const MEANINGS = {
  foreign: "a process outside neap uses it",
  stuck: "a process of its last task has not exited",
  unknown: "its driver does not answer",
};

/** @param {NodeTile} node @param {string} kind */
const has = (node, kind) => node.gpus.some((gpu) => gpu.is === kind);

/** The choices of the map's filter. @type {Record<string, {words: string, admits: (node: NodeTile) => boolean}>} */
export const NODE_FILTERS = {
  all: { words: "all", admits: () => true },
  trouble: { words: "in trouble", admits: isInTrouble },
  silent: { words: "silent", admits: (node) => node.state === "silent" },
  unfit: { words: "unfit", admits: (node) => node.state === "unfit" },
  drained: { words: "drained", admits: (node) => Boolean(node.drained) || node.gpus.some((gpu) => gpu.drained) },
  unhealthy: { words: "with an unhealthy GPU", admits: (node) => has(node, "unhealthy") },
  foreign: { words: "with a foreign process", admits: (node) => has(node, "foreign") },
  reserved: { words: "reserved", admits: (node) => Boolean(node.reservation) },
  well: { words: "well", admits: (node) => !isInTrouble(node) },
};

/** Nobody knows what a silent node's GPUs are doing, whatever was placed there. @param {NodeTile} node @param {GpuTile} gpu */
export const kindOfGpu = (node, gpu) => (node.state === "silent" && gpu.is !== "unhealthy" ? "unavailable" : gpu.is);

/** @param {NodeTile} node @returns {string[]} */
export function nodeProblems({ state, drained, drain_reason, note, silent_seconds }) {
  const report = silent_seconds === undefined ? "" : ` for ${roughly(silent_seconds)}`;
  const problems = [
    state === "silent" && `its agent has not reported${report}`,
    state === "unfit" && "it cannot run tasks",
    drained && (drain_reason ? `drained: ${drain_reason}` : "drained, with no reason given"),
    note,
  ];
  return problems.filter((problem) => typeof problem === "string");
}

/** What is wrong with the GPU itself, and not with its whole node. @param {NodeTile} node @param {GpuTile} gpu */
export function gpuProblem(node, { state = "", reason, drained }) {
  const isOwn = state && state !== "drained" && !(state === "unknown" && ["silent", "unfit"].includes(node.state));
  const words = [isOwn && (state === "mig" ? "left out" : state), drained && "drained"].filter(Boolean).join(" and ");
  const cause = reason ?? (isOwn && MEANINGS[state]);
  return words && cause ? `${words}: ${cause}` : words;
}

/** A note is only advice, and MIG is a choice. @param {NodeTile} node */
export function isInTrouble(node) {
  return node.state !== "ready" || node.gpus.some((gpu) => gpu.drained || (gpu.state && gpu.state !== "mig"));
}

/** @param {NodeTile} node */
function drawRow(node) {
  const own = node.gpus.flatMap((gpu, index) =>
    gpuProblem(node, gpu) ? `GPU ${index} is ${gpuProblem(node, gpu)}` : [],
  );
  const jobs = [...new Set(node.gpus.flatMap((gpu) => gpu.job ?? []))];
  const problems = [...nodeProblems(node), ...own].map((problem) => h("div", {}, problem));
  return { key: node.name, cells: [node.name, badge(node.state), jobLinks(jobs), problems] };
}

/** Lists those of the nodes that are in trouble. @param {NodeTile[]} nodes */
export function troubleTable(nodes) {
  const troubled = nodes.filter(isInTrouble);
  if (troubled.length === 0) return null;
  return [
    table(["Node in trouble", "State", "Jobs", "Why"], troubled.slice(0, MAX_ROWS).map(drawRow), ""),
    andMore(troubled, MAX_ROWS, "Choose a state, or search, to find one."),
  ];
}
