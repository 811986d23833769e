// A model's range as a band, and its replicas as a line, over time.

/** @import { JobDetail, Size } from "./types.js" */
import { roughly, svg } from "./dom.js";

const [WIDTH, HEIGHT] = [640, 150];
const MARGIN = { left: 30, right: 8, top: 8, bottom: 22 };
const SHORTEST_SPAN_MS = 10_000;

/** @param {JobDetail} job */
export function chart({ sizes = [], finished_at }) {
  const latest = sizes.at(-1);
  if (!latest) return null;
  const end = Math.max(finished_at ? Date.parse(finished_at) : Date.now(), latest.at_ms);
  const span = Math.max(end - sizes[0].at_ms, SHORTEST_SPAN_MS);
  const top = Math.max(1, ...sizes.flatMap((size) => [size.max, size.replicas]));
  const x = (/** @type {number} */ at) =>
    WIDTH - MARGIN.right - ((end - at) / span) * (WIDTH - MARGIN.left - MARGIN.right);
  const y = (/** @type {number} */ count) => MARGIN.top + (1 - count / top) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  const steps = (/** @type {keyof Size} */ key) =>
    sizes.flatMap((size, at) =>
      [size.at_ms, sizes[at + 1]?.at_ms ?? end].map((time) => `${x(time).toFixed(1)},${y(size[key]).toFixed(1)}`),
    );
  const levels = [...new Set([0, Math.round(top / 2), top])].flatMap((count) => [
    svg("line", { class: "grid", x1: MARGIN.left, x2: WIDTH - MARGIN.right, y1: y(count), y2: y(count) }),
    svg("text", { x: MARGIN.left - 6, y: y(count) + 4, "text-anchor": "end" }, count),
  ]);
  const last = sizes
    .slice(-12)
    .map((size) => size.replicas)
    .join(", ");
  return svg(
    "svg",
    {
      class: "chart",
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      role: "img",
      "aria-label": `Replicas over time, oldest first: ${last}`,
    },
    levels,
    svg("polygon", { class: "range", points: [...steps("max"), ...steps("min").reverse()].join(" ") }),
    svg("polyline", { class: "replicas", points: steps("replicas").join(" ") }),
    svg("text", { x: MARGIN.left, y: HEIGHT - 4 }, `${roughly(span / 1000)} ${finished_at ? "before" : "ago"}`),
    svg("text", { x: WIDTH / 2, y: HEIGHT - 4, "text-anchor": "middle" }, "line: replicas · band: range"),
    svg("text", { x: WIDTH - MARGIN.right, y: HEIGHT - 4, "text-anchor": "end" }, finished_at ? "its end" : "now"),
  );
}
