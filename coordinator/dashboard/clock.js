// The coordinator's time. Ages are counted from its timestamps, and the browser's own clock may be wrong.

/** The `Date` header has whole seconds, and a reply takes time to arrive. */
const MAX_LAG_MS = 3000;

/** The coordinator's time when the page was loaded. */
let origin = Date.now() - performance.now();
let isKnown = false;

export const now = () => origin + performance.now();

/** @param {Response} reply */
export function setClockBy(reply) {
  const ahead = Date.parse(reply.headers.get("date") ?? "") - now();
  if (Number.isNaN(ahead)) return;
  if (!isKnown || ahead > 0 || ahead < -MAX_LAG_MS) origin += ahead;
  isKnown = true;
}
