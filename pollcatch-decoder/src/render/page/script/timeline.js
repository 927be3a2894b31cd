// One lane for each thread. A column of pixels is filled as high as the share of its time that each cause took.

const LANE = 22;
const BAR = 18;
/** By lane: its thread, and by column the time of each cause. @type {{thread: number, columns: Map<?number, number>[]}[]} */
let lanes = [];

/** The causes' parts of a poll, laid end to end. @type {(poll: Poll) => {rank: ?number, start: number, end: number}[]} */
function segments(poll) {
  const whole = poll.shares.reduce((sum, [, ns]) => sum + ns, 0) || 1;
  let end = poll.start;
  const all = poll.shares.map(([rank, ns]) => ({ rank, start: end, end: (end += ((poll.end - poll.start) * ns) / whole) }));
  return (all.length ? all : [{ rank: null, start: poll.start, end: poll.end }]).filter(({ rank }) => state.cause === null || rank === state.cause);
}

function fillLanes() {
  // Lanes stay put while the window moves, but a cause shows only its own.
  const threads = new Set(polls.filter((poll) => state.cause === null || chosenShares(poll).length).map((poll) => poll.thread));
  const byThread = new Map([...threads].map((thread) => [thread, { thread, columns: [] }]));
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
  lanes = [...byThread.values()];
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
  lanes.forEach(({ thread, columns }, row) => {
    pen.fillStyle = ink;
    pen.fillText(data.threads[thread], 0, (row + 0.5) * LANE, GUTTER - 8);
    columns.forEach((column, x) => {
      for (const { rank, top, height } of bands(column)) {
        pen.fillStyle = colour(rank);
        pen.fillRect(GUTTER + x, row * LANE + top, 1, height);
      }
    });
  });
  const poll = polls[state.poll];
  const row = lanes.findIndex(({ thread }) => thread === poll?.thread);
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
  flamePath = [];
  select({ from: 0, to: periodMs, cause: null, poll: null });
  showFlame();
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
    if (drag && !drag.hasMoved) select({ poll: pollAt(x, event.offsetY)?.index ?? null });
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
  const filled = lanes.flatMap(({ columns }, row) => (columns.length ? [row * LANE] : []));
  const scroller = byId("lanes-scroll");
  const isInSight = (top) => top >= scroller.scrollTop && top + LANE <= scroller.scrollTop + scroller.clientHeight;
  if (filled.length && !filled.some(isInSight)) scroller.scrollTop = filled[0];
  byId("empty").textContent = filled.length ? "" : `${state.cause === null ? "There is" : "This cause has"} no long poll in this window. Escape shows everything.`;
}
