// A model's range as a band, and its replicas as a line, over time.

/** @import { JobDetail, Size } from "./types.js" */
import { h, roughly, svg } from "./dom.js";

const MIN_SPAN_MS = 5000;

/** Draws the chart. Shapes are in per cent and stretch with the page; text keeps its size. @param {JobDetail} job */
export function chart({ sizes = [], finished_at }) {
  const latest = sizes.at(-1);
  if (!latest) return null;
  const end = Math.max(finished_at ? Date.parse(finished_at) : Date.now(), latest.at_ms);
  const span = Math.max(end - sizes[0].at_ms, MIN_SPAN_MS);
  const top = Math.max(1, ...sizes.flatMap((size) => [size.max, size.replicas]));
  const x = (/** @type {number} */ at) => (100 - (100 * (end - at)) / span).toFixed(2);
  const y = (/** @type {number} */ count) => (100 - (100 * count) / top).toFixed(2);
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
