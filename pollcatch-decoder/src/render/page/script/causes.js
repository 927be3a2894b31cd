// The ranking, the longest polls and their lengths, for the window.

const MAX_LISTED = 50;

/** Each cause's figures in the window, the most harm first. @type {() => {rank: number, total_ns: number, count: number, longest_poll_ns: number, unfinished: number}[]} */
function ranking() {
  // The report's own figures also count the polls that were cut from this page.
  const rows = isZoomed() ? figuresInWindow() : report.causes.map((cause, rank) => ({ ...cause, rank }));
  // As among the findings, a poll that has not ended comes first, and polls with no stack come last.
  const tier = (row) => (report.causes[row.rank].frames.length === 0 ? 2 : row.unfinished > 0 ? 0 : 1);
  const harm = (row) => row.total_ns * data.harm_rates[row.rank];
  return rows.sort((a, b) => tier(a) - tier(b) || harm(b) - harm(a));
}

function figuresInWindow() {
  const rows = report.causes.map((_, rank) => ({ rank, total_ns: 0, count: 0, longest_poll_ns: 0, unfinished: 0 }));
  for (const poll of inWindow()) {
    for (const [rank, ns] of poll.shares) {
      const row = rows[rank];
      row.total_ns += ns;
      row.count += 1;
      row.unfinished += poll.finished ? 0 : 1;
      row.longest_poll_ns = Math.max(row.longest_poll_ns, poll.ns);
    }
  }
  return rows.filter(({ count }) => count > 0);
}

function showCauses() {
  const rows = ranking();
  const whole = rows.reduce((sum, row) => sum + row.total_ns, 0) || 1;
  byId("causes").tBodies[0].replaceChildren(...rows.slice(0, 1000).map(({ rank, total_ns, count, longest_poll_ns, unfinished }) => {
    const [cause, dot] = [report.causes[rank], make("span", "dot")];
    dot.style.background = colour(rank);
    const atLeast = unfinished > 0 ? "at least " : "";
    const numbers = [atLeast + duration(total_ns), `${Math.round((total_ns * 100) / whole)}%`, `${count}`, atLeast + duration(longest_poll_ns)];
    const cells = [make("td", "name", dot, ...named(cause.title, cause.place)), ...numbers.map((text) => make("td", "number", text)), make("td", "state", cause.state)];
    const row = pickableRow(cells, () => select({ cause: state.cause === rank ? null : rank, finding: null, poll: null }));
    ["time", "share", "polls", "longest"].forEach((name, index) => (cells[index + 1].dataset.name = name));
    row.dataset.cause = rank;
    return row;
  }));
  const counted = isZoomed() ? "These figures count only those." : "These figures count them all.";
  byId("cut").textContent = [
    isZoomed() ? "Of the polls in the window." : "",
    rows.length > 1000 ? `The first 1000 of ${rows.length}.` : "",
    data.all_polls > polls.length ? `The page holds the longest ${polls.length} of ${data.all_polls} polls. ${counted}` : "",
  ].join(" ").trim();
}

function showPolls() {
  const chosen = chosenPolls().toSorted((a, b) => b.ns - a.ns);
  byId("polls").tBodies[0].replaceChildren(...chosen.slice(0, MAX_LISTED).map((poll) => {
    const cells = [make("td", "", utc(poll.start)), make("td", "number", (poll.finished ? "" : "at least ") + duration(poll.ns)), make("td", "", threadName(poll.thread))];
    const row = pickableRow(cells, () => select({ poll: state.poll === poll.index ? null : poll.index, finding: null }));
    row.dataset.poll = poll.index;
    return row;
  }));
  const bins = [...Map.groupBy(chosen, (poll) => Math.floor(Math.log2(poll.ns / 1e7)))].reverse();
  const most = Math.max(...bins.map(([, polls]) => polls.length));
  byId("lengths").replaceChildren(...bins.map(([power, { length }]) => (
    make("div", "bin", make("span", "", `${duration(1e7 * 2 ** power)} to ${duration(2e7 * 2 ** power)}`), meter(length / most), make("span", "number", `${length}`)))));
}

/** Marks rows without rebuilding them, so that focus and selected text stay. */
function markPicked() {
  for (const key of ["cause", "poll"]) {
    document.querySelectorAll(`tr[data-${key}]`).forEach((row) => (row.ariaSelected = row.dataset[key] === `${state[key]}`));
  }
  for (const button of document.querySelectorAll("#findings button")) {
    const { kind, index } = report.findings[button.dataset.finding];
    button.ariaPressed = kind === "cause" ? index === state.cause : button.dataset.finding === `${state.finding}`;
  }
}
