// The causes of two sets of recordings, side by side.

/** @typedef {?{count: number, per_minute: number, text: string, total_ns: number}} Figures */

/** @type {(figures: Figures) => number} */
const lostAMinute = (figures) => (figures?.count ? (figures.total_ns / figures.count) * figures.per_minute : 0);
const rows = [...data.causes, ...data.waits, ...data.awaits, ...data.runtime];
const mostLost = rows.reduce((most, cause) => Math.max(most, lostAMinute(cause.old), lostAMinute(cause.new)), 1);

/** @type {(name: string, figures: Figures) => HTMLElement} */
function side(name, figures) {
  const cell = figures ? make("td", "", figures.text, meter(lostAMinute(figures) / mostLost)) : make("td", "dim", "none");
  cell.dataset.side = name;
  return cell;
}

showVerdict(data);
for (const row of rows) {
  const name = make("td", "name", ...named(row.title, row.place), ...paragraphs(row.note ? [row.note] : [], "dim"));
  const cells = [make("td", row.change, row.undecided ? "unsure" : row.change), name, side("Before", row.old), side("After", row.new)];
  byId("changes").tBodies[0].append(make("tr", "", ...cells));
}
