// The timeline's scale, ticks and dates.

/** The width of the threads' names. */
const GUTTER = 170;
const MINUTE = 60_000;
const DAY = 1440 * MINUTE;
const STEPS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 15_000, 30_000]
  .concat([1, 2, 5, 15, 30, 60, 180, 360, 720].map((minutes) => minutes * MINUTE), [1, 2, 7, 30, 365].map((days) => days * DAY));

const plotWidth = () => Math.max(byId("lanes-scroll").clientWidth - GUTTER, 1);
/** @type {(ms: number) => number} */
const xOf = (ms) => ((ms - state.from) / (state.to - state.from)) * plotWidth();
/** @type {(x: number) => number} */
const timeAt = (x) => state.from + (x / plotWidth()) * (state.to - state.from);
/** @type {(name: string) => string} */
const themed = (name) => getComputedStyle(document.body).getPropertyValue(name);

/** Clears a canvas, sharp on any screen. @type {(canvas: HTMLCanvasElement, height: number) => CanvasRenderingContext2D} */
function blank(canvas, height) {
  const width = plotWidth() + GUTTER;
  // Browsers draw nothing on a canvas much taller than this.
  const ratio = Math.min(devicePixelRatio, 30_000 / height);
  Object.assign(canvas, { width: width * ratio, height: height * ratio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  return Object.assign(pen, { font: "12px system-ui, sans-serif", textBaseline: "middle" });
}

/** Round times in the window. The first of each day has its date. @type {() => {x: number, time: string, date: string}[]} */
function ticks() {
  const least = ((state.to - state.from) * 100) / plotWidth();
  const step = STEPS.find((step) => step >= least) ?? least;
  const first = Math.ceil((originMs + state.from) / step);
  const count = Math.max(Math.floor((originMs + state.to) / step) - first + 1, 0);
  const times = Array.from({ length: count }, (_, index) => (first + index) * step);
  const texts = times.map((time) => new Date(time).toISOString());
  return texts.map((text, index) => ({
    x: GUTTER + xOf(times[index] - originMs),
    time: text.slice(11, step < 1000 ? 23 : step < MINUTE ? 19 : 16),
    date: text.slice(0, 10) === texts[index - 1]?.slice(0, 10) ? "" : text.slice(0, 10),
  }));
}

function drawAxis() {
  const pen = Object.assign(blank(byId("axis"), 32), { fillStyle: themed("--dim") });
  pen.fillText("UTC", 0, 23);
  for (const { x, time, date } of ticks()) {
    pen.fillRect(x, 16, 1, 16);
    pen.fillText(date, x + 4, 8);
    pen.fillText(time, x + 4, 23);
  }
  byId("window").textContent = `${utc(state.from)} to ${utc(state.to)}`;
}
