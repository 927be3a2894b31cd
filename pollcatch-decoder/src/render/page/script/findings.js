// What does not follow the timeline: the ranking of all findings, parked tasks, excused time and notes.

/** @type {(heading: string, children: HTMLElement[]) => HTMLElement[]} */
const section = (heading, children) => (children.length ? [make("section", "", make("h2", "", heading), ...children)] : []);

/** @type {(places: object[], figures: (place: object) => string) => HTMLElement[]} */
const placeList = (places, figures) => places.slice(0, 20).map((place) => make("p", "name", ...named(place.title, place.place), `  ${figures(place)}`));

/** One entry of the ranking, as the terminal has it. @type {(finding: object) => HTMLElement[]} */
function finding({ kind, index, alarm, headline, figures, details, advice }) {
  let title = make("p", alarm ? "own" : "", headline);
  if (kind === "cause") {
    const cause = report.causes[index];
    title = Object.assign(make("button", "name own", ...named(cause.title, cause.place)), { onclick: () => select({ cause: index, poll: null }) });
  }
  return [title, ...paragraphs(figures ? [figures] : []), ...paragraphs(details, "code"), ...paragraphs(advice ? [`Fix: ${advice}`] : [], "fix")];
}

function showFindings() {
  showVerdict(report);
  byId("lead").append(...paragraphs(report.lead));
  const stuck = report.stuck.flatMap(({ text: [headline, ...rest] }) => [make("p", "own", headline), ...paragraphs(rest, "code")]);
  // The table below has every cause, so this needs only the worst. Each entry keeps its number.
  const entries = report.findings.map((item, place) => ({ item, value: place + 1 })).filter(({ item, value }) => item.kind !== "cause" || value <= 3);
  const list = make("ol", "", ...entries.slice(0, 100).map(({ item, value }) => Object.assign(make("li", "", ...finding(item)), { value })));
  list.id = "findings";
  byId("findings-first").append(...section("Stuck when the recording ended", stuck), ...section("Findings, the worst first", entries.length ? [list] : []));
  byId("findings-last").append(
    ...section("Where most tasks were parked in the end", report.parked.flatMap(({ text: [headline, ...callers] }) => paragraphs([headline, ...callers.map((caller) => `    ${caller}`)], "code"))),
    ...section("Excused, by allow_blocking or block_in_place", placeList(report.excused_places, (place) => `${duration(place.total_ns)}, longest ${duration(place.max_ns)}`)),
    ...section("The hottest functions", paragraphs(report.hottest.slice(0, 30).map((hot) => `${hot.share.toFixed(1).padStart(5)}% ${hot.function}`), "code")),
    ...section("Notes", paragraphs(report.notes, "code")),
  );
}
