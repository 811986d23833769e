// A model's range as a band, and its replicas as a line, over time.

/** @import { JobDetail, Size } from "./types.js" */
import { now } from "./clock.js";
import { h, roughly, svg } from "./dom.js";

const MIN_SPAN_MS = 5000;
const MAX_SPAN_MS = 86_400_000;

/** Draws the chart. Shapes are in per cent and stretch with the page; text keeps its size. @param {JobDetail} job */
export function chart({ sizes: all = [], finished_at }) {
  const latest = all.at(-1);
  if (!latest) return null;
  const end = Math.max(finished_at ? Date.parse(finished_at) : now(), latest.at_ms);
  const span = Math.min(Math.max(end - all[0].at_ms, MIN_SPAN_MS), MAX_SPAN_MS);
  const sizes = all.filter((_, at) => (all[at + 1]?.at_ms ?? end) > end - span);
  // An earlier range that was never filled is cut off at the top, so that it does not flatten the line.
  const top = Math.max(1, latest.max, ...sizes.map((size) => size.replicas));
  const x = (/** @type {number} */ at) => (100 - (100 * Math.min(end - at, span)) / span).toFixed(2);
  const y = (/** @type {number} */ count) => (100 - (100 * Math.min(count, top)) / top).toFixed(2);
  const steps = (/** @type {keyof Size} */ key) =>
    sizes.flatMap((size, at) => [size.at_ms, sizes[at + 1]?.at_ms ?? end].map((time) => `${x(time)},${y(size[key])}`));
  const levels = [...new Set([0, Math.round(top / 2), top])].flatMap((count) => [
    svg("line", { class: "grid", x1: 0, x2: "100%", y1: `${y(count)}%`, y2: `${y(count)}%` }),
    svg("text", { x: -8, y: `${y(count)}%`, dy: 4, "text-anchor": "end" }, count),
  ]);
  const shapes = svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("polygon", { class: "range", points: [...steps("max"), ...steps("min").reverse()].join(" ") }),
    svg("polyline", { class: "replicas", points: steps("replicas").join(" ") }),
  );
  const label = `Replicas over time, oldest first: ${sizes
    .slice(-12)
    .map((size) => size.replicas)
    .join(", ")}`;
  const [first, last] = finished_at ? ["before", "its end"] : ["ago", "now"];
  const caption = [`${roughly(span / 1000)} ${first}`, "line: replicas · band: range", last];
  return h(
    "figure",
    { class: "chart" },
    svg("svg", { role: "img", "aria-label": label }, levels, shapes),
    h(
      "figcaption",
      {},
      caption.map((words) => h("span", {}, words)),
    ),
  );
}
