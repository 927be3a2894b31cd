// The causes of two sets of recordings, side by side.

/** @typedef {?{count: number, per_minute: number, p50_ns: number, total_ns: number}} Figures */

/** @type {(figures: Figures) => number} */
const lostAMinute = (figures) => (figures?.count ? (figures.total_ns / figures.count) * figures.per_minute : 0);
const mostLost = data.causes.reduce((most, cause) => Math.max(most, lostAMinute(cause.old), lostAMinute(cause.new)), 1);

/** @type {(figures: Figures) => HTMLElement} */
function side(figures) {
  if (!figures) return make("td", "dim", "none");
  return make("td", "", `${figures.per_minute.toFixed(1)} polls a minute, typically of ${duration(figures.p50_ns)}`, meter(lostAMinute(figures) / mostLost));
}

showVerdict(data);
for (const cause of data.causes) {
  const cells = [make("td", cause.change, cause.undecided ? "unsure" : cause.change), make("td", "name", ...named(cause.title, cause.place)), side(cause.old), side(cause.new)];
  byId("changes").tBodies[0].append(make("tr", "", ...cells));
}
