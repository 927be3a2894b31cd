// The poll or the cause that is open, and its text for a ticket.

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
const summary = (poll) => `${poll.finished ? "" : "unfinished, at least "}${duration(poll.ns)} on ${data.threads[poll.thread]}, from ${utc(poll.start)} UTC`;

/** @type {(poll: Poll, fold: boolean) => Line[]} */
function pollLines(poll, fold) {
  const shares = poll.shares.flatMap(([rank, , stacks]) => [
    ...heading(report.causes[rank]),
    ["fix", `Fix: ${report.causes[rank].advice}`],
    ...stacks.flatMap(([stack, ns]) => [["dim", `${duration(ns)} in:`], ...stackLines(stack, fold)]),
  ]);
  return [["", summary(poll)], ...data.facts[poll.facts].split("\n").map((fact) => ["", fact]), ...shares];
}

/** @type {(rank: number, fold: boolean) => Line[]} */
function causeLines(rank, fold) {
  const cause = report.causes[rank];
  const shareOf = (poll) => poll.shares.find(([its]) => its === rank);
  const longest = inWindow().filter(shareOf).reduce((best, poll) => (best && shareOf(best)[1] >= shareOf(poll)[1] ? best : poll), null);
  const stack = longest && shareOf(longest)[2][0];
  return [
    ...heading(cause),
    ["", `${isZoomed() ? "In the whole period: " : ""}${cause.figures}`],
    ...cause.details.map((detail) => ["", detail]),
    ["fix", `Fix: ${cause.advice}`],
    ...(longest ? [["dim", `Longest: ${summary(longest)}`]] : []),
    ...(stack ? stackLines(stack[0], fold) : cause.folded_stack.map((line) => ["code", `  ${line}`])),
  ];
}

/** @type {(fold: boolean) => [title: string, lines: Line[]]} */
function detail(fold) {
  if (state.poll !== null) return ["This poll", pollLines(polls[state.poll], fold)];
  const rank = state.cause ?? ranking()[0]?.rank;
  if (rank === undefined) return ["No cause", [["dim", "No function is at fault in this window."]]];
  return [state.cause === null ? "The worst cause" : "This cause", causeLines(rank, fold)];
}

function showDetail() {
  const [title, lines] = detail(byId("fold").checked);
  byId("detail-title").textContent = title;
  byId("detail").replaceChildren(...lines.map(([className, text]) => make("p", className, ...(className.includes("code") ? [text] : withCode(text)))));
  ["copied", "by-hand"].forEach((id) => byId(id).replaceChildren());
}

/** Brings a poll's detail into sight, unless the window is so narrow that this would take the list out of it. */
function revealDetail() {
  const top = byId("detail-title").getBoundingClientRect().top;
  if (innerWidth > 860 && (top < 0 || top > innerHeight - 200)) scrollBy(0, top < 0 ? top - 20 : top - innerHeight + 300);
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
