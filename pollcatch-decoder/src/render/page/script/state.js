// What is selected, kept in the URL's fragment. Times are milliseconds since the period's start.

const { report } = data;
const originMs = report.period.start_unix_ns / 1e6;
const periodMs = Math.max(report.period.end_unix_ns / 1e6 - originMs, 1);
const NARROWEST_MS = 0.5;

/** @typedef {{index: number, start: number, end: number, ns: number, thread: number, facts: number, finished: boolean, shares: [number, number, [number, number][]][]}} Poll */
/** @type {Poll[]} */
const polls = data.polls.map(([start, ns, thread, facts, finished, shares], index) => (
  { index, start, end: start + ns / 1e6, ns, thread, facts, finished, shares }));

/** @type {{from: number, to: number, cause: ?number, poll: ?number, search: string}} */
const state = { from: 0, to: periodMs, cause: null, poll: null, search: "" };
/** @type {((changed: Set<string>) => void)[]} */
const listeners = [];
let saving;

const isZoomed = () => state.from > 0 || state.to < periodMs;
const inWindow = () => (isZoomed() ? polls.filter((poll) => poll.end > state.from && poll.start < state.to) : polls);
/** @type {(poll: Poll) => Poll["shares"]} */
const chosenShares = (poll) => poll.shares.filter(([rank]) => state.cause === null || rank === state.cause);
const chosenPolls = () => inWindow().filter((poll) => state.cause === null || chosenShares(poll).length > 0);

/** @type {(rank: ?number) => string} */
const colour = (rank) => (rank === null ? "#8b93a1" : `hsl(${(18 + rank * 137.5) % 360} 72% 52%)`);
/** @type {(ms: number) => string} */
const utc = (ms) => new Date(originMs + ms).toISOString().replace("T", " ").slice(0, -1);

/** @type {(ns: number) => string} */
function duration(ns) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => ns >= size) ?? [1, "ns"];
  return `${(ns / size).toFixed(ns / size >= 100 ? 0 : ns / size >= 10 ? 1 : 2)} ${unit}`;
}

/** @type {(change: Partial<typeof state>) => void} */
function select(change) {
  const before = { ...state };
  Object.assign(state, change);
  const width = Math.min(Math.max(state.to - state.from, NARROWEST_MS), periodMs);
  if ("from" in change) {
    state.from = Math.min(Math.max(state.from, 0), periodMs - width);
    state.to = state.from + width;
  }
  const changed = new Set(Object.keys(state).filter((key) => state[key] !== before[key]));
  listeners.forEach((listener) => listener(changed));
  // Browsers limit how often the address may change.
  clearTimeout(saving);
  saving = setTimeout(() => history.replaceState(null, "", `#${fragment()}`), 100);
}

function fragment() {
  const range = isZoomed() ? { from: state.from.toFixed(3), to: state.to.toFixed(3) } : {};
  const fields = { cause: report.causes[state.cause]?.id, poll: state.poll, ...range, search: state.search || null };
  return new URLSearchParams(Object.entries(fields).filter(([, value]) => value !== null && value !== undefined));
}

function readFragment() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const number = (name, otherwise) => (Number.isFinite(parseFloat(fields.get(name))) ? parseFloat(fields.get(name)) : otherwise);
  const cause = report.causes.findIndex(({ id }) => id === fields.get("cause"));
  const poll = polls[number("poll", -1)]?.index ?? null;
  select({ from: number("from", 0), to: number("to", periodMs), cause: cause < 0 ? null : cause, poll, search: fields.get("search") ?? "" });
}

/** A table row that a click, Enter or Space picks. @type {(cells: HTMLElement[], pick: () => void) => HTMLElement} */
function pickableRow(cells, pick) {
  const row = Object.assign(make("tr", "", ...cells), { tabIndex: 0 });
  // A drag that selects text ends in a click too.
  row.onclick = () => (getSelection().isCollapsed || !row.contains(getSelection().anchorNode)) && pick();
  row.onkeydown = (event) => {
    const act = { Enter: pick, " ": pick, ArrowDown: () => row.nextSibling?.focus(), ArrowUp: () => row.previousSibling?.focus() }[event.key];
    if (act) {
      event.preventDefault();
      act();
    }
  };
  return row;
}
