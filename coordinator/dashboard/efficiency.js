// What a job has used of what it held.

/** @import { CurvePoint, Efficiency, Idle } from "./types.js" */
import { now } from "./clock.js";
import { h, roughly, section, svg } from "./dom.js";

const UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];

/** @param {Idle} idle */
export const idleTime = (idle) => roughly((now() - Date.parse(idle.since)) / 1000);

/** @param {Idle} idle */
export function describeIdle({ stage, demote_at }) {
  if (stage === "demoted") return "preemptible until it works again";
  return demote_at ? `preemptible in ${roughly((Date.parse(demote_at) - now()) / 1000)}` : "";
}

/** @param {number} bytes */
function size(bytes) {
  const power = Math.min(UNITS.length - 1, Math.floor(Math.log2(Math.max(1, bytes)) / 10));
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${UNITS[power]}`;
}

/** A bar for each period. @param {CurvePoint[]} curve @param {(point: CurvePoint) => number | null} percentOf */
function bars(curve, percentOf) {
  const values = curve.map(percentOf);
  const shapes = values.flatMap((percent, x) => {
    // A measured zero has a sliver, so that it differs from a gap.
    const height = Math.min(100, Math.max(3, percent ?? 0));
    return percent === null ? [] : svg("rect", { x: x + 0.05, y: 100 - height, width: 0.9, height });
  });
  const label = `Per cent, oldest first: ${values.map((each) => (each === null ? "unknown" : Math.round(each))).join(", ")}`;
  const frame = { viewBox: `0 0 ${Math.max(12, curve.length)} 100`, preserveAspectRatio: "none" };
  return svg("svg", { class: "bars", role: "img", "aria-label": label, ...frame }, shapes);
}

/** @param {Efficiency} used */
export function drawEfficiency(used) {
  const { gpu_utilisation: mean, core_seconds: cores, held_core_seconds: held, curve } = used;
  const time = (/** @type {number} */ seconds) => (seconds < 10 ? `${seconds.toFixed(1)}s` : roughly(seconds));
  /** @param {string} name @param {string} words @param {(point: CurvePoint) => number | null} percentOf */
  const figure = (name, words, percentOf) =>
    h("figure", {}, h("figcaption", {}, h("strong", {}, name), h("div", {}, words)), bars(curve, percentOf));
  /** @param {string} name @param {number | null} peak @param {"gpu_memory_bytes" | "memory_bytes"} key */
  const memory = (name, peak, key) =>
    peak !== null &&
    figure(name, `at most ${size(peak)}`, (point) => point[key] && (100 * point[key]) / Math.max(1, peak));
  const gpuTime = `busy for ${time(used.busy_gpu_seconds)}, idle for ${time(used.idle_gpu_seconds)}`;
  const share = cores !== null && held && held >= 1 ? `, ${Math.round((100 * cores) / held)}% of its cores' time` : "";
  const figures = [
    mean !== null && figure("GPU utilisation", `${Math.round(mean)}%; ${gpuTime}`, (point) => point.gpu_utilisation),
    memory("GPU memory", used.peak_gpu_memory_bytes, "gpu_memory_bytes"),
    cores !== null && figure("Core time", `${time(cores)}${share}`, (point) => point.core_utilisation),
    memory("Memory", used.peak_memory_bytes, "memory_bytes"),
  ];
  return section(
    "What it used",
    used.advice.map((advice) => h("p", { class: "advice" }, advice)),
    h("div", { class: "curves" }, figures),
    curve.length > 0 &&
      h("p", { class: "quiet" }, `Each bar is ${roughly(curve[0].seconds)} of its run, oldest first.`),
  );
}
