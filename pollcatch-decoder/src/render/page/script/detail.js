// The poll, the cause or the finding that is open, and its text for a ticket.

/** @typedef {[className: string, text: string]} Line */

/** With `fold`, each run of frames that are not the program's becomes a mark. @type {(stack: number, fold: boolean) => Line[]} */
function stackLines(stack, fold) {
  const [lines, { frames, culprit }] = [[], data.stacks[stack]];
  let hidden = 0;
  frames.forEach((frame, depth) => {
    const { name, place, kind } = data.frames[frame];
    // The innermost frames say what it was waiting in.
    const isShown = !fold || kind === "own" || depth === 0 || depth === culprit || depth === culprit - 1;
    if (isShown) lines.push([`code ${kind}`, `  ${name}${place ? `  ${place}` : ""}`]);
    else lines.splice(lines.length - Math.sign(hidden), 1, ["code hidden-frames", `  ⋯ ${hidden + 1} hidden`]);
    hidden = isShown ? 0 : hidden + 1;
  });
  return lines;
}

/** @type {(cause: object) => Line[]} */
function heading(cause) {
  const source = cause.source ? [["code source", cause.source]] : [];
  return [["name own", `${cause.title}  ${cause.place ?? ""}`.trim()], ...source];
}

/** @type {(poll: Poll) => string} */
const summary = (poll) => `${poll.finished ? "" : "unfinished, at least "}${duration(poll.ns)} on ${threadName(poll.thread)}, from ${utc(poll.start)} UTC`;

/** Times since the epoch lose a fraction of a microsecond in a script's numbers. */
const SAME_START_MS = 0.001;

/** What is known of why these polls never ended. @type {(stuck: object[]) => Line[]} */
const stuckLines = (stuck) => stuck.flatMap(({ text: [headline, ...rest] }) => [["own", `Stuck: ${headline}`], ...rest.map((line) => ["name", `  ${line}`])]);

/** @type {(poll: Poll, fold: boolean) => Line[]} */
function pollLines(poll, fold) {
  const shares = poll.shares.flatMap(([rank, share, stacks]) => [
    ...heading(report.causes[rank]),
    ["", `${duration(share)} of the poll is this cause's`],
    ["fix", `Fix: ${report.causes[rank].advice}`],
    ...stacks.flatMap(([stack, ns]) => [["dim", `${duration(ns)} in:`], ...stackLines(stack, fold)]),
  ]);
  const stuck = report.stuck.filter(({ start_unix_ns }) => !poll.finished && Math.abs(start_unix_ns / 1e6 - originMs - poll.start) < SAME_START_MS);
  return [["", summary(poll)], ...data.facts[poll.facts].split("\n").map((fact) => ["", fact]), ...stuckLines(stuck), ...shares];
}

/** @type {(rank: number, fold: boolean) => Line[]} */
function causeLines(rank, fold) {
  const cause = report.causes[rank];
  const shareOf = (poll) => poll.shares.find(([its]) => its === rank);
  const longest = inWindow().filter(shareOf).reduce((best, poll) => (best && best.ns >= poll.ns ? best : poll), null);
  const stack = longest && shareOf(longest)[2][0];
  return [
    ...heading(cause),
    ["", `${isZoomed() ? "In the whole period: " : ""}${cause.figures}`],
    ...cause.details.map((detail) => ["", detail]),
    ...stuckLines(report.stuck.filter((stuck) => stuck.cause === cause.id)),
    ["fix", `Fix: ${cause.advice}`],
    ...(longest ? [["dim", `Longest poll${isZoomed() ? " in the window" : ""}: ${summary(longest)}`]] : []),
    ...(stack ? stackLines(stack[0], fold) : cause.folded_stack.map((line) => ["code", `  ${line}`])),
  ];
}

/** Of a finding that is no cause. @type {(index: number) => Line[]} */
function findingLines(index) {
  const { headline, figures, details, advice, occurrences: [longest] } = report.findings[index];
  const when = longest && `${longest.duration_ns ? `${duration(longest.duration_ns)} from` : "At"} ${utc(longest.start_unix_ns / 1e6 - originMs)} UTC`;
  return [
    ["own", headline],
    ...(figures ? [["", figures]] : []),
    ...details.map((detail) => ["name", detail]),
    ...(advice ? [["fix", `Fix: ${advice}`]] : []),
    ...(when ? [["dim", `When: ${when}`]] : []),
  ];
}

/** With nothing picked, it is the worst finding in the window. @type {(fold: boolean) => [title: string, lines: Line[]]} */
function detail(fold) {
  if (state.poll !== null) return ["This poll", pollLines(polls[state.poll], fold)];
  if (state.cause !== null) return ["This cause", causeLines(state.cause, fold)];
  if (state.finding !== null) return ["This finding", findingLines(state.finding)];
  const others = new Set(occurrencesInWindow().map(({ finding }) => finding));
  const causes = ranking().map(({ rank }) => rank);
  const worst = report.findings.findIndex(({ kind, index }, number) => (kind === "cause" ? causes.includes(index) : others.has(number)));
  if (worst < 0) return ["No finding", [["dim", "Nothing was found in this window."]]];
  return report.findings[worst].kind === "cause" ? ["The worst cause", causeLines(causes[0], fold)] : ["The worst finding", findingLines(worst)];
}

function showDetail() {
  const [title, lines] = detail(state.fold);
  byId("detail-title").textContent = title;
  byId("detail").replaceChildren(...lines.map(([className, text]) => make("p", className, ...(className.includes("code") ? [text] : withCode(text)))));
  ["copied", "by-hand"].forEach((id) => byId(id).replaceChildren());
}

/** Brings the detail of what is picked into sight, and scrolls as little as that takes. */
function revealDetail() {
  if ((state.poll ?? state.cause ?? state.finding) === null) return;
  const top = byId("detail-title").getBoundingClientRect().top;
  if (top < 0 || top > innerHeight - 200) scrollBy(0, top < 0 ? top - 20 : top - innerHeight + 300);
}

async function copyDetail() {
  const text = [...detail(true)[1].map(([, text]) => text), "", ...report.alerts, ...report.warnings, ...report.header].join("\n");
  try {
    await navigator.clipboard.writeText(text);
    byId("copied").textContent = "Copied.";
  } catch {
    byId("by-hand").replaceChildren("This browser keeps pages from the clipboard. Copy the selected text:", make("pre", "code", text));
    getSelection().selectAllChildren(byId("by-hand").lastChild);
  }
}
