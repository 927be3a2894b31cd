// Where the waiting time went: the slowest requests, the waits over time, and a flame graph.

/** The most labels, requests of each, and awaits that are drawn. The JSON has them all. */
const [MAX_LABELS, MAX_REQUESTS, MAX_AWAITS] = [20, 5, 15];
const ownAwaits = report.awaits.filter((total) => total.own && total.total_ns > 0);

/** @type {(place: {function: string, file: ?string, line: ?number}) => string} */
const placeName = (place) => (place.line ? `${place.function}  ${place.file}:${place.line}` : place.function);

/** @type {(className: string, title: string, style: object) => HTMLElement} */
function piece(className, title, style) {
  const element = Object.assign(make("span", className), { title, role: "img", ariaLabel: title });
  Object.assign(element.style, style);
  return element;
}

/** One request as a bar of its parts. @type {(request: object, longest: number) => HTMLElement[]} */
function requestBar(request, longest) {
  const waits = request.awaits.map((part) => ["waiting", placeName(part), part.total_ns]);
  const parts = [["running", "running", request.running_ns], ["queued", "queued", request.queued_ns], ...waits];
  const pieces = parts.map(([kind, name, ns]) => piece(kind, `${name}: ${duration(ns)}`, { width: `${(ns * 100) / longest}%` }));
  return [...paragraphs(request.text.slice(0, 1)), make("div", "parts", ...pieces), ...paragraphs(request.text.slice(1), "code")];
}

/** One await on the run's time axis. Each bar is as high as the longest wait of its stretch. @type {(total: object) => HTMLElement[]} */
function awaitLane(total) {
  const { start_unix_ns: start, end_unix_ns: end } = report.period;
  const percent = (time) => Math.min(100, Math.max(0, ((time - start) * 100) / (end - start || 1)));
  const bars = total.over_time.map((stretch) => {
    const title = `${duration(stretch.max_ns)}, the longest of ${stretch.count} up to ${duration(Math.max(0, stretch.end_unix_ns - start))} into the run`;
    const [left, right] = [percent(stretch.max_unix_ns - stretch.max_ns), percent(stretch.max_unix_ns)];
    return piece("waiting", title, { left: `${left}%`, width: `${right - left}%`, height: `${(stretch.max_ns * 100) / total.max_ns}%` });
  });
  return [make("p", "own", total.text[0]), ...paragraphs(total.text.slice(1), "code"), make("div", "lane", ...bars)];
}

/** @type {(zoom?: string[]) => HTMLElement} */
function showWaitingFlame(zoom = []) {
  const root = newTree();
  for (const total of ownAwaits.filter((total) => byId("at-rest").checked || !total.resting)) {
    const frames = [total, ...total.callers].map((place) => ({ name: placeName(place), kind: "own" }));
    addToTree(root, [...frames.reverse(), { name: total.kind, kind: "runtime" }], total.total_ns);
  }
  return drawFlame(byId("waiting-flame"), root, zoom, (path) => showWaitingFlame(path).focus());
}

function showWaiting() {
  const labels = report.requests.slice(0, MAX_LABELS).flatMap(({ headline, slowest }) => [
    make("p", "own", headline),
    ...slowest.slice(0, MAX_REQUESTS).flatMap((request) => requestBar(request, slowest[0].duration_ns)),
  ]);
  byId("requests").append(...section("The slowest requests", labels));
  byId("waiting").hidden = ownAwaits.length === 0;
  byId("awaits").append(...ownAwaits.slice(0, MAX_AWAITS).flatMap(awaitLane));
  byId("at-rest").checked = ownAwaits.every((total) => total.resting);
  byId("at-rest").onchange = () => showWaitingFlame();
  showWaitingFlame();
}
