"use strict";
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const COLOURS = ["#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7c5cbf", "#8c6d31"];
const colour = (cause) => COLOURS[cause] ?? "#98a2b3";
const startMs = Date.parse(data.period.start);
const clock = (ms) => (Math.abs(startMs + ms) < 8e15 ? new Date(startMs + ms).toISOString().slice(11, 23) : "?");
const state = { cause: null, poll: data.polls[0], zoom: [] };
const selected = () => data.polls.filter((poll) => state.cause === null || poll.cause === state.cause);

/** Adds an element. Its content is only ever set as text. */
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function time(ns) {
  const [scale, unit] = [[1e9, "s"], [1e6, "ms"], [1e3, "µs"]].find(([scale]) => ns >= scale) ?? [1, "ns"];
  return `${Number((ns / scale).toPrecision(3))} ${unit}`;
}

/** Columns are [heading, class, item => text]. Returns the rows. */
function table(id, columns, items, isPicked, pick) {
  byId(id).replaceChildren();
  const head = add(byId(id), "tr");
  columns.forEach(([heading, className]) => add(head, "th", heading, className === "number" ? className : ""));
  return items.map((item, index) => {
    const row = add(byId(id), "tr", "", isPicked(item, index) ? "picked" : "");
    columns.forEach(([, className, text]) => add(row, "td", text(item), className));
    row.tabIndex = 0;
    row.onclick = () => pick(item, index);
    row.onkeydown = (event) => event.key === "Enter" && pick(item, index);
    return row;
  });
}

function addDot(row, cause) {
  const dot = add(row.firstChild, "span", "", "dot");
  dot.style.background = colour(cause);
  row.firstChild.prepend(dot);
}

function drawCauses() {
  const columns = [
    ["function", "name", (cause) => cause.title],
    ["total", "number", (cause) => time(cause.total_ns)],
    ["share", "number", (cause) => `${Math.round((100 * cause.total_ns) / Math.max(data.total_ns, 1))}%`],
    ["polls", "number", (cause) => cause.count + (cause.unfinished ? ` (${cause.unfinished} unfinished)` : "")],
    ["p50", "number", (cause) => time(cause.p50_ns)],
    ["p99", "number", (cause) => time(cause.p99_ns)],
    ["longest", "number", (cause) => time(cause.max_ns)],
    ["mostly", "", (cause) => cause.activity.replace("on_cpu", "on the CPU")],
    ["label or spawn location", "name", (cause) => (cause.labels[0] ?? cause.spawned_at[0])?.name ?? ""],
  ];
  const pick = (_, index) => {
    Object.assign(state, { cause: state.cause === index ? null : index, zoom: [] });
    state.poll = selected()[0];
    draw();
  };
  table("causes", columns, data.causes, (_, index) => index === state.cause, pick).forEach(addDot);
}

function pickPoll(poll) {
  state.poll = poll;
  draw();
}

function drawTimeline() {
  const canvas = byId("timeline");
  const [left, axis, lane] = [170, 22, data.threads.length > 8 ? 14 : 34];
  const lanes = Math.min(data.threads.length, 500);
  const [width, height] = [canvas.clientWidth, axis + lanes * lane];
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  canvas.style.height = `${height}px`;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  const first = data.polls.reduce((first, poll) => Math.min(first, poll.ms), 0);
  const span = Math.max(Date.parse(data.period.end) - startMs - first, 1);
  const x = (ms) => left + ((ms - first) / span) * (width - left - 2);
  const box = (poll) => [x(poll.ms), axis + (poll.thread % lanes) * lane + 2, Math.max(x(poll.ms + poll.ns / 1e6) - x(poll.ms), 2), lane - 4];

  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle", fillStyle: "#7a8496" });
  data.threads.slice(0, lanes).forEach((name, index) => pen.fillText(name, 0, axis + (index + 0.5) * lane, left - 8));
  ["left", "center", "right"].forEach((align, index) => {
    pen.textAlign = align;
    pen.fillText(`${clock(first + (span * index) / 2)} UTC`, x(first + (span * index) / 2), 8);
  });
  for (const poll of data.polls) {
    Object.assign(pen, { fillStyle: colour(poll.cause), globalAlpha: state.cause === null || poll.cause === state.cause ? 1 : 0.1 });
    pen.fillRect(...box(poll));
  }
  Object.assign(pen, { globalAlpha: 1, strokeStyle: getComputedStyle(canvas).color });
  if (state.poll) pen.strokeRect(...box(state.poll));

  const under = ({ offsetX, offsetY }) =>
    selected().find((poll) => {
      const [x, y, width, height] = box(poll);
      return offsetX >= x - 1 && offsetX <= x + width + 1 && offsetY >= y && offsetY <= y + height;
    });
  canvas.onclick = (event) => pickPoll(under(event) ?? state.poll);
  canvas.onmousemove = (event) => {
    const poll = under(event);
    canvas.title = poll ? `${time(poll.ns)}: ${data.causes[poll.cause].title}` : "";
  };
}

function drawLengths() {
  const edge = (bin) => [1, 2, 5][bin % 3] * 10 ** Math.floor(bin / 3);
  const bins = new Map();
  for (const poll of selected()) {
    let bin = 0;
    while (edge(bin + 1) <= poll.ns) bin++;
    const causes = bins.get(bin) ?? bins.set(bin, new Map()).get(bin);
    causes.set(poll.cause, (causes.get(poll.cause) ?? 0) + 1);
  }
  const count = (causes) => [...(causes?.values() ?? [])].reduce((sum, count) => sum + count, 0);
  const most = Math.max(...[...bins.values()].map(count));
  byId("lengths").replaceChildren();
  for (let bin = Math.min(...bins.keys()); bin <= Math.max(...bins.keys()); bin++) {
    const row = add(byId("lengths"), "div", "", "bin");
    add(row, "span", `${time(edge(bin))} to ${time(edge(bin + 1))}`, "number");
    const bar = add(row, "div");
    for (const [cause, count] of [...(bins.get(bin) ?? [])].sort(([a], [b]) => a - b)) {
      Object.assign(add(bar, "span").style, { width: `${(100 * count) / most}%`, background: colour(cause) });
    }
    add(row, "span", count(bins.get(bin)));
  }
}

/** Innermost first. Folding keeps the call into the runtime and the innermost frame, and drops the rest of it. */
function framesOf(stack) {
  const frames = data.stacks[stack].frames.map((frame) => data.frames[frame]);
  if (frames.length === 0) return [{ name: "(no stack)", kind: "runtime" }];
  const first = frames.findIndex((frame) => frame.kind !== "runtime");
  if (!byId("fold").checked) return frames;
  if (first < 0) return frames.slice(0, (data.stacks[stack].culprit ?? 2) + 1);
  return frames.filter((frame, index) => frame.kind !== "runtime" || index === 0 || index === first - 1);
}

function drawFlame() {
  const totals = new Map();
  for (const poll of selected()) {
    for (const [stack, ns] of poll.stacks) {
      const key = JSON.stringify([stack, poll.labelled ? poll.site : null]);
      totals.set(key, (totals.get(key) ?? 0) + ns);
    }
  }
  const root = { name: "all", kind: "runtime", ns: 0, children: new Map() };
  for (const [key, ns] of totals) {
    const [stack, label] = JSON.parse(key);
    const top = label === null ? [] : [{ name: label, kind: "label" }];
    let node = root;
    root.ns += ns;
    for (const { name, kind } of [...top, ...framesOf(stack).reverse().slice(0, 400)]) {
      node = node.children.get(name) ?? node.children.set(name, { name, kind, ns: 0, children: new Map() }).get(name);
      node.ns += ns;
    }
  }
  const flame = byId("flame");
  flame.replaceChildren();
  let rows = 0;
  const place = (node, path, left, width) => {
    if (!(width >= 0.1)) return;
    rows = Math.max(rows, path.length + 1);
    const box = add(flame, "div", `${node.name} (${time(node.ns)})`, node.kind);
    Object.assign(box.style, { left: `${left}%`, width: `${width}%`, top: `${path.length * 21}px` });
    box.title = box.textContent;
    box.onclick = () => {
      state.zoom = path;
      drawFlame();
    };
    const zoomed = node.children.get(state.zoom[path.length]);
    if (zoomed) return place(zoomed, [...path, zoomed.name], 0, 100);
    for (const child of [...node.children.values()].sort((a, b) => b.ns - a.ns)) {
      place(child, [...path, child.name], left, (width * child.ns) / node.ns);
      left += (width * child.ns) / node.ns;
    }
  };
  place(root, [], 0, 100);
  flame.style.height = `${rows * 21}px`;
}

function drawPolls() {
  const polls = selected().slice(0, 200);
  const total = state.cause === null ? data.long_polls : data.causes[state.cause].count;
  byId("scope").textContent = `the longest ${polls.length} of ${total}` + (state.cause === null ? "" : ` in ${data.causes[state.cause].title}`);
  const columns = [
    ["length", "", (poll) => time(poll.ns)],
    ["start, UTC", "", (poll) => clock(poll.ms)],
    ["thread", "", (poll) => data.threads[poll.thread]],
    ["state", "", (poll) => poll.state],
    ["label or spawn location", "name", (poll) => poll.site ?? ""],
  ];
  table("polls", columns, polls, (poll) => poll === state.poll, pickPoll).forEach((row, index) => addDot(row, polls[index].cause));

  byId("stack").replaceChildren();
  byId("chosen").textContent = state.poll ? `of the ${time(state.poll.ns)} poll at ${clock(state.poll.ms)}, innermost first` : "";
  for (const [stack, ns] of state.poll?.stacks.slice(0, 20) ?? []) {
    add(byId("stack"), "p", `about ${time(ns)} in`);
    framesOf(stack).forEach(({ name, kind }) => add(byId("stack"), "div", name, kind));
  }
}

function draw() {
  [drawCauses, drawTimeline, drawLengths, drawFlame, drawPolls].forEach((part) => part());
}

byId("verdict").textContent = data.verdict ?? "No polls were seen.";
byId("period").textContent = `From ${data.period.start} to ${data.period.end} (UTC), ${time(data.period.recorded_ns)} recorded.`;
data.coverage.summary.forEach((line) => add(byId("notes"), "p", line));
data.warnings.forEach((line) => add(byId("notes"), "p", `Warning: ${line}`, "warning"));
if (data.polls.length < data.long_polls) add(byId("notes"), "p", `The charts show the longest ${data.polls.length} polls.`, "warning");
byId("main").hidden = data.causes.length === 0;
if (data.causes.length > 0) {
  byId("fold").onchange = () => {
    state.zoom = [];
    draw();
  };
  addEventListener("resize", drawTimeline);
  draw();
}
