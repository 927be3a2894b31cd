// One lane for each finding that is no cause, and one for each thread. A column of pixels is filled as high as the share of its time that each cause took.

const LANE = 22;
const BAR = 18;
/**
 * A thread's lane has, by column, the time of each cause. A finding's has its times. One with neither is a process's heading.
 * @type {{name: string, thread?: number, finding?: number, columns: Map<?number, number>[], times?: {start: number, end: number}[]}[]}
 */
let lanes = [];

/** The causes' parts of a poll, laid end to end. @type {(poll: Poll) => {rank: ?number, start: number, end: number}[]} */
function segments(poll) {
  const whole = poll.shares.reduce((sum, [, ns]) => sum + ns, 0) || 1;
  let end = poll.start;
  const all = poll.shares.map(([rank, ns]) => ({ rank, start: end, end: (end += ((poll.end - poll.start) * ns) / whole) }));
  return (all.length ? all : [{ rank: null, start: poll.start, end: poll.end }]).filter(({ rank }) => state.cause === null || rank === state.cause);
}

/** With no finding picked, only this many of the worst have lanes, so that the threads stay in sight. */
const MAX_FINDING_LANES = 5;

/** One for each finding in each of its processes. */
function findingLanes() {
  const worst = [...new Set(occurrences.map(({ finding }) => finding))].slice(0, state.cause === null ? MAX_FINDING_LANES : 0);
  const shown = occurrences.filter(({ finding }) => (state.finding === null ? worst.includes(finding) : finding === state.finding));
  return [...Map.groupBy(shown, ({ finding, process }) => `${finding} ${process}`).values()].map((times) => {
    const { finding, process } = times[0];
    return { name: `finding ${finding + 1}`, process, finding, columns: [], times: times.filter(({ start, end }) => end >= state.from && start <= state.to) };
  });
}

function fillLanes() {
  // Lanes stay put while the window moves, but a cause shows only its own.
  const threads = new Set(polls.filter((poll) => state.cause === null || chosenShares(poll).length).map((poll) => poll.thread));
  const byThread = new Map([...threads].map((thread) => [thread, { ...data.threads[thread], thread, columns: [] }]));
  const [width, perMs] = [plotWidth(), plotWidth() / (state.to - state.from)];
  for (const poll of chosenPolls()) {
    const { columns } = byThread.get(poll.thread);
    for (const { rank, start, end } of segments(poll)) {
      const [left, right] = [Math.max((start - state.from) * perMs, 0), Math.min((end - state.from) * perMs, width)];
      for (let x = Math.floor(left); x < right; x++) {
        columns[x] ??= new Map();
        columns[x].set(rank, (columns[x].get(rank) ?? 0) + Math.min(right, x + 1) - Math.max(left, x));
      }
    }
  }
  const byProcess = Map.groupBy([...findingLanes(), ...(state.finding === null ? byThread.values() : [])], ({ process }) => process);
  lanes = [...byProcess].flatMap(([process, its]) => (process ? [{ name: process, columns: [] }, ...its] : its));
}

/** A column's bands, from the bottom. @type {(column: Map<?number, number>) => {rank: ?number, top: number, height: number}[]} */
function bands(column) {
  const shares = [...column].sort(([a], [b]) => (a ?? Infinity) - (b ?? Infinity));
  const whole = shares.reduce((sum, [, share]) => sum + share, 0);
  // A lone poll in a long recording must still be seen.
  const scale = Math.min(Math.max(whole * BAR, 3), BAR) / whole;
  let top = LANE - 2;
  return shares.map(([rank, share]) => ({ rank, top: (top -= share * scale), height: share * scale }));
}

/** @type {(range?: [number, number]) => void} */
function drawLanes(range) {
  const height = Math.max(lanes.length, 1) * LANE;
  const [pen, ink] = [blank(byId("lanes"), height), themed("--ink")];
  pen.fillStyle = themed("--line");
  ticks().forEach(({ x }) => pen.fillRect(x, 0, 1, height));
  lanes.forEach((_, row) => pen.fillRect(0, (row + 1) * LANE - 1, GUTTER + plotWidth(), 1));
  lanes.forEach(({ name, thread, columns, times }, row) => {
    const isHeading = thread === undefined && !times;
    Object.assign(pen, { fillStyle: ink, font: `${isHeading ? "bold " : ""}12px system-ui, sans-serif` });
    pen.fillText(name, 0, (row + 0.5) * LANE, isHeading ? GUTTER + plotWidth() : GUTTER - 8);
    pen.fillStyle = themed("--dim");
    for (const { start, end } of times ?? []) {
      const left = Math.min(Math.max(xOf(start), 0), plotWidth() - 2);
      pen.fillRect(GUTTER + left, row * LANE + 6, Math.max(xOf(end) - left, 2), LANE - 12);
    }
    columns.forEach((column, x) => {
      for (const { rank, top, height } of bands(column)) {
        pen.fillStyle = colour(rank);
        pen.fillRect(GUTTER + x, row * LANE + top, 1, height);
      }
    });
  });
  const poll = polls[state.poll];
  const row = poll ? lanes.findIndex(({ thread }) => thread === poll.thread) : -1;
  pen.strokeStyle = ink;
  if (row >= 0 && poll.end > state.from) {
    const left = Math.max(xOf(poll.start), 0);
    pen.strokeRect(GUTTER + left - 1.5, row * LANE + 0.5, xOf(poll.end) - left + 3, LANE - 2);
  }
  if (range) pen.strokeRect(GUTTER + range[0], 0, range[1] - range[0], height);
}

/** The longest poll of the cause that is painted at this point, or else nearest to it. @type {(x: number, y: number) => ?Poll} */
function pollAt(x, y) {
  const lane = lanes[Math.floor(y / LANE)];
  const column = [0, -1, 1, -2, 2, -3, 3].map((step) => Math.floor(x) + step).find((near) => lane?.columns[near]);
  if (column === undefined) return null;
  const all = bands(lane.columns[column]);
  const { rank } = all.find(({ top }) => top <= y % LANE) ?? all.at(-1);
  const [from, to] = [timeAt(column), timeAt(column + 1)];
  const overlap = (poll) => Math.max(...segments(poll).filter((part) => part.rank === rank).map(({ start, end }) => Math.min(end, to) - Math.max(start, from)));
  const near = polls.filter((poll) => poll.thread === lane.thread && poll.end >= from && poll.start <= to);
  return near.reduce((best, poll) => (overlap(poll) > overlap(best) ? poll : best), near[0]);
}

/** @type {(factor: number, centre?: number) => void} */
function zoom(factor, centre = (state.from + state.to) / 2) {
  select({ from: centre - (centre - state.from) * factor, to: centre + (state.to - centre) * factor });
}

/** @type {(pixels: number) => void} */
const pan = (pixels) => select({ from: timeAt(pixels), to: timeAt(pixels + plotWidth()) });

function showAll() {
  select({ from: 0, to: periodMs, finding: null, cause: null, poll: null, flame: [] });
}

function steerTimeline() {
  const canvas = byId("lanes");
  let drag = null;
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    drag = { start: event.offsetX - GUTTER, last: event.offsetX - GUTTER, isRange: event.shiftKey, hasMoved: false };
  };
  canvas.onpointermove = (event) => {
    const x = event.offsetX - GUTTER;
    if (!drag || !(drag.hasMoved ||= Math.abs(x - drag.start) > 3)) return;
    if (drag.isRange) drawLanes([drag.start, x]);
    else pan(drag.last - x);
    drag.last = x;
  };
  canvas.onpointerup = (event) => {
    const x = event.offsetX - GUTTER;
    const finding = lanes[Math.floor(event.offsetY / LANE)]?.finding ?? null;
    if (drag && !drag.hasMoved) select({ finding, poll: pollAt(x, event.offsetY)?.index ?? null });
    else if (drag?.isRange) select({ from: timeAt(Math.min(drag.start, x)), to: timeAt(Math.max(drag.start, x)) });
    drag = null;
  };
  canvas.onpointercancel = () => (drag = null);
  canvas.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoom(2 ** Math.max(Math.min(event.deltaY / 150, 1), -1), timeAt(event.offsetX - GUTTER));
  };
  // The poll that is open stays in view.
  const zoomIn = () => zoom(0.5, polls[state.poll]?.start);
  const keys = { "+": zoomIn, "=": zoomIn, "-": () => zoom(2), 0: showAll, ArrowLeft: () => pan(-plotWidth() / 5), ArrowRight: () => pan(plotWidth() / 5) };
  canvas.onkeydown = (event) => {
    if (!keys[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    keys[event.key]();
  };
  byId("zoom-in").onclick = zoomIn;
  byId("zoom-out").onclick = keys["-"];
  byId("show-all").onclick = showAll;
}

function showTimeline() {
  // The lanes' number decides whether there is a scroll bar, and so their width.
  fillLanes();
  const width = plotWidth();
  drawLanes();
  if (width !== plotWidth()) {
    fillLanes();
    drawLanes();
  }
  drawAxis();
  const filled = lanes.flatMap(({ columns, times }, row) => (columns.length || times?.length ? [row * LANE] : []));
  const scroller = byId("lanes-scroll");
  const isInSight = (top) => top >= scroller.scrollTop && top + LANE <= scroller.scrollTop + scroller.clientHeight;
  if (filled.length && !filled.some(isInSight)) scroller.scrollTop = filled[0];
  const nothing = state.cause === null ? "There is nothing" : "This cause has no long poll";
  byId("empty").textContent = filled.length ? "" : `${nothing} in this window. Escape shows everything.`;
}
