// What is selected, kept in the URL's fragment. Times are milliseconds since the period's start.

const { report } = data;
const originMs = report.period.start_unix_ns / 1e6;
const periodMs = Math.max(report.period.end_unix_ns / 1e6 - originMs, 1);
const NARROWEST_MS = 0.5;

/** @typedef {{index: number, start: number, end: number, ns: number, thread: number, facts: number, finished: boolean, shares: [number, number, [number, number][]][]}} Poll */
/** @type {Poll[]} */
const polls = data.polls.map(([start, ns, thread, facts, finished, shares], index) => (
  { index, start, end: start + ns / 1e6, ns, thread, facts, finished, shares }));

/** The times of the findings that are no cause. A cause has its polls. @type {{finding: number, process: ?string, start: number, end: number}[]} */
const occurrences = report.findings.flatMap(({ kind, occurrences }, finding) => (kind === "cause" ? [] : occurrences).map(({ process, start_unix_ns, duration_ns }) => {
  // A dump can come after the last thing that its process wrote.
  const start = Math.min(start_unix_ns / 1e6 - originMs, periodMs);
  return { finding, process, start, end: start + duration_ns / 1e6 };
}));

/**
 * `finding` is one that is no cause. `flame` has the names from the top down to the frame that fills the flame graph.
 * @type {{from: number, to: number, finding: ?number, cause: ?number, poll: ?number, search: string, flame: string[], fold: boolean}}
 */
const state = { from: 0, to: periodMs, finding: null, cause: null, poll: null, search: "", flame: [], fold: true };
/** @type {((changed: Set<string>) => void)[]} */
const listeners = [];
let saving;

const isZoomed = () => state.from > 0 || state.to < periodMs;
const inWindow = () => (isZoomed() ? polls.filter((poll) => poll.end > state.from && poll.start < state.to) : polls);
const occurrencesInWindow = () => occurrences.filter(({ start, end }) => !isZoomed() || (end >= state.from && start <= state.to));
/** @type {(poll: Poll) => Poll["shares"]} */
const chosenShares = (poll) => poll.shares.filter(([rank]) => state.cause === null || rank === state.cause);
const chosenPolls = () => inWindow().filter((poll) => state.cause === null || chosenShares(poll).length > 0);

/** @type {(rank: ?number) => string} */
const colour = (rank) => (rank === null ? "#8b93a1" : `hsl(${(18 + rank * 137.5) % 360} 72% 52%)`);
/** @type {(ms: number) => string} */
const utc = (ms) => new Date(originMs + ms).toISOString().replace("T", " ").slice(0, -1);

/** @type {(thread: number) => string} */
const threadName = (thread) => [data.threads[thread].name, data.threads[thread].process].filter(Boolean).join(" of ");

/** @type {(ns: number) => string} */
function duration(ns) {
  const [size, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([size]) => ns >= size * 0.9995) ?? [1, "ns"];
  return `${(ns / size).toFixed(size === 1 || ns / size >= 99.95 ? 0 : ns / size >= 9.995 ? 1 : 2)} ${unit}`;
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

/** @type {(index: number) => void} */
function pickFinding(index) {
  const { kind, index: rank } = report.findings[index];
  select(kind === "cause" ? { finding: null, cause: rank, poll: null } : { finding: index, cause: null, poll: null });
}

function fragment() {
  const range = isZoomed() ? { from: state.from.toFixed(3), to: state.to.toFixed(3) } : {};
  const picked = { finding: state.finding === null ? null : state.finding + 1, cause: report.causes[state.cause]?.id, poll: state.poll };
  const fields = Object.entries({ ...picked, ...range, search: state.search || null, fold: state.fold ? null : "no" });
  return new URLSearchParams([...fields.filter(([, value]) => value !== null && value !== undefined), ...state.flame.map((name) => ["flame", name])]);
}

function readFragment() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const number = (name, otherwise) => (Number.isFinite(parseFloat(fields.get(name))) ? parseFloat(fields.get(name)) : otherwise);
  const cause = report.causes.findIndex(({ id }) => id === fields.get("cause"));
  const finding = number("finding", 0) - 1;
  select({
    from: number("from", 0),
    to: number("to", periodMs),
    finding: report.findings[finding] && report.findings[finding].kind !== "cause" ? finding : null,
    cause: cause < 0 ? null : cause,
    poll: polls[number("poll", -1)]?.index ?? null,
    search: fields.get("search") ?? "",
    flame: fields.getAll("flame"),
    fold: fields.get("fold") !== "no",
  });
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
